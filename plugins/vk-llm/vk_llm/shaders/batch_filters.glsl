// For sample_batch.comp: top-k, top-p and min-p. Each keeps the tokens from some key upward, which is its cutoff.
// The last workgroup searches for that key, and reads again only the blocks whose summaries say that they may matter.
#ifndef BATCH_FILTERS_GLSL
#define BATCH_FILTERS_GLSL
#include "batch_row.glsl"

const uint BIN_BITS = 10u, BINS = 4u * THREADS;
const uint LOWEST_KEY = 0x00800000u;  // that of the lowest finite float
const uint GUESSED_BLOCKS = 64u;  // top-p first looks for its tokens among this many of the best blocks
const float WHOLE_WEIGHT = 2147483648.0;

shared uint bins[BINS], subgroup_weights[THREADS / SUBGROUP], listed_blocks[4u * THREADS], listed;
shared uvec3 found;  // a bin, the weight above it, and its own weight

uvec4 own_peaks;  // the highest key of each of this thread's blocks
uint row_peak;

// A search for the highest key such that the tokens from it upward weigh `wanted` or more, or else for `least`.
// Weights are integers, so that their sums do not depend on the threads' order.
struct Search {
    float scale;  // a token weighs its mass times this, or 1 if this is 0
    float share;  // if not 0, the next step sets `wanted` to this share of all the weight that it sees
    uint wanted;
    uint least, high;  // the key lies between these, both included
    uint low;  // the next step looks from here to `high`; if it is above `least`, it is a guess
    uint above, reached;  // the weights of the tokens above `high`, and of those from `least` upward
    bool is_done;  // `least` keeps the same tokens as the key does
};

Search search_by_count(uint wanted, uint least) { return Search(0.0, 0.0, wanted, least, row_peak, least, 0u, 0u, false); }

uint weight_of(Search search, uint key) {
    return search.scale == 0.0 ? 1u : uint(mass(key, row_peak, temperature) * search.scale + 0.5);
}

uint bin_shift(Search search) { return uint(max(findMSB(search.high - search.low) + 1 - int(BIN_BITS), 0)); }

void add_to_bins(Search search, uvec4 keys) {
    [[unroll]] for (uint j = 0u; j < 4u; j++) {
        if (keys[j] < search.low || keys[j] > search.high) continue;
        atomicAdd(bins[(keys[j] - search.low) >> bin_shift(search)], weight_of(search, keys[j]));
    }
}

// Narrows the search to the bin in which the weight reaches `wanted`, and empties the bins.
void choose_bin(inout Search search) {
    uint top_bin = BINS - 1u - 4u * local_index();
    uvec4 own;
    barrier();
    [[unroll]] for (uint j = 0u; j < 4u; j++) own[j] = bins[top_bin - j], bins[top_bin - j] = 0u;
    uint sum = own.x + own.y + own.z + own.w, running = subgroupInclusiveAdd(sum);
    if (gl_SubgroupInvocationID == SUBGROUP - 1u) subgroup_weights[gl_SubgroupID] = running;
    barrier();
    uint above = search.above + running - sum, total = search.above;
    for (uint i = 0u; i < THREADS / SUBGROUP; i++) {
        above += i < gl_SubgroupID ? subgroup_weights[i] : 0u;
        total += subgroup_weights[i];
    }
    if (search.share != 0.0) search.wanted = clamp(uint(ceil(search.share * float(total))), 1u, total);
    search.share = 0.0;
    [[unroll]] for (uint j = 0u; j < 4u; above += own[j++]) {
        if (above < search.wanted && search.wanted <= above + own[j]) found = uvec3(top_bin - j, above, own[j]);
    }
    barrier();
    if (total < search.wanted) {
        search.is_done = search.low == search.least;
        search.high = search.low - 1u, search.low = search.least, search.above = search.reached = total;
        return;
    }
    uint shift = bin_shift(search);
    search.least = search.low += found.x << shift;
    search.high = search.low + min(search.high - search.low, (1u << shift) - 1u);
    search.above = found.y, search.reached = found.y + found.z;
    // If the bin cannot spare even the lightest token that it could hold, then all of its tokens are kept.
    search.is_done = shift == 0u || search.reached < search.wanted + weight_of(search, search.low);
}

// The highest key of the block of this rank. At least `rank` tokens reach it, unless it is LOWEST_KEY.
uint ranked_peak(uint rank) {
    Search search = search_by_count(rank, LOWEST_KEY);
    while (!search.is_done) {
        add_to_bins(search, own_peaks);
        choose_bin(search);
    }
    return search.least;
}

// Lists those of all threads' blocks that are wanted, in any order, and returns how many quads they have.
uint list_blocks(bvec4 is_wanted) {
    barrier();
    if (gl_LocalInvocationID.x == 0u) listed = 0u;
    barrier();
    [[unroll]] for (uint j = 0u; j < 4u; j++) {
        if (is_wanted[j]) listed_blocks[atomicAdd(listed, 1u)] = OWN_BLOCK(j);
    }
    barrier();
    return listed * BLOCK_QUADS;
}

uint listed_quad(uint i, uint length) { return i < length ? listed_blocks[i / BLOCK_QUADS] * BLOCK_QUADS + i % BLOCK_QUADS : QUADS; }

void narrow(inout Search search) {
    uint length = list_blocks(greaterThanEqual(own_peaks, uvec4(search.low)));
    for (uint i = gl_LocalInvocationID.x; i < length; i += 4u * THREADS) {
        uvec4 quads;
        mat4 x;
        [[unroll]] for (uint j = 0u; j < 4u; j++) quads[j] = listed_quad(i + j * THREADS, length), x[j] = load_logits(quads[j]);
        [[unroll]] for (uint j = 0u; j < 4u; j++) add_to_bins(search, adjusted_keys(x[j], quads[j]));
    }
    choose_bin(search);
}

// The leader of the tokens from the key `least` upward.
uvec4 redraw(uint least) {
    // A block whose own leader is kept sets a score to beat. Blocks whose leaders fall short of it need not be read.
    uvec4 scores, bar = uvec4(0u);
    [[unroll]] for (uint j = 0u; j < 4u; j++) {
        uvec4 summary = SUMMARY(min(OWN_BLOCK(j), BLOCKS - 1u));
        scores[j] = own_peaks[j] >= least ? summary.x : 0u;
        bar.x = max(bar.x, summary.y >= least ? summary.x : 0u);
    }
    uint length = list_blocks(greaterThanEqual(scores, uvec4(max(group_leader(bar).x, 1u))));
    uvec4 leader = uvec4(0u);
    for (uint i = gl_LocalInvocationID.x; i < length; i += THREADS) {
        uint quad = listed_quad(i, length);
        uvec4 keys = adjusted_keys(load_logits(quad), quad);
        leader = better(leader, leader_of(mix(keys, uvec4(0u), lessThan(keys, uvec4(least))), 4u * quad));
    }
    return group_leader(leader);
}

// The key of a token that has this mass.
uint key_of_mass(float share) {
    if (share <= 0.0) return LOWEST_KEY;
    return clamp(key_of(float_of(row_peak) + temperature * safe_log(share)), LOWEST_KEY, row_peak);
}

#define BY_COUNT (top_k > 0u && top_k < count)
#define BY_MASS (top_p < 1.0)
#define IS_FILTERED (temperature > 0.0 && (BY_COUNT || BY_MASS || min_p > 0.0))

// The leader of the tokens that the filters keep, from the leader of all.
uvec4 filtered(uvec4 leader) {
    vec4 sums;
    load_masses(false, own_peaks, sums);
    row_peak = leader.w;
    [[unroll]] for (uint j = 0u; j < 4u; j++) bins[j * THREADS + gl_LocalInvocationID.x] = 0u;
    float total = row_mass(own_peaks, sums, row_peak, temperature);

    uint least = key_of_mass(min_p);
    uint guess = BY_COUNT || BY_MASS ? ranked_peak(BY_COUNT ? top_k : GUESSED_BLOCKS) : LOWEST_KEY;
    Search search = search_by_count(top_k, guess);
    search.is_done = !BY_COUNT;
    if (BY_MASS && !BY_COUNT) {
        // Tokens of less mass than this are dropped for sure: even all of them together are within the tail.
        least = max(least, key_of_mass(0.5 * (1.0 - top_p) * total / float(count)));
        uint wanted = max(uint(top_p * WHOLE_WEIGHT), 1u);
        search = Search(WHOLE_WEIGHT / total, 0.0, wanted, least, row_peak, max(least, guess), 0u, 0u, false);
    } else if (!BY_COUNT) {
        search.least = least;
    }
    // Top-p takes its share of what top-k has kept, so that search must then be finished first.
    bool is_last_search = !(BY_COUNT && BY_MASS);
    for (;;) {
        if (search.is_done && !is_last_search) {
            float scale = WHOLE_WEIGHT / min(total, float(search.reached));
            search = Search(scale, max(top_p, 1e-30), 0u, search.least, row_peak, search.least, 0u, 0u, false);
            is_last_search = true;
        }
        least = max(least, search.least);
        if (is_last_search) {
            if (leader.z < least) leader = redraw(least);
            // The exact cutoff does not matter once the leader is known to reach it.
            if (search.is_done || leader.z >= search.high) return leader;
        }
        narrow(search);
    }
}
#endif
