#version 460
#include "vkcore.glsl"
#include "attend_params.glsl"

CONSTANT bool IS_LONG = false;
CONSTANT uint OWN_ROWS = 4;  // Each thread works on this many queries.
CONSTANT uint SLICE = 4;  // The queries and keys pass through shared memory this many quads of a head at a time.
CONSTANT uint STAGED_LANES = 4;  // The values of this many lanes' keys are in shared memory at a time.

// A quad is four neighbouring elements. LANES neighbouring lanes share their queries. Each scores every LANES-th key,
// four in all, and then sums every LANES-th quad of the values. Pitches are odd to avoid bank conflicts.
const uint LANES = TILE / 4u, THREADS = ROWS / OWN_ROWS * LANES, QUADS = (DIM + 3u) / 4u, PITCH = SLICE | 1u;
const uint OWN_QUADS = (V_DIM + 4u * LANES - 1u) / (4u * LANES), V_PITCH = OWN_QUADS * LANES;
const uint OPERANDS = (ROWS + TILE) * PITCH, VALUES = 4u * STAGED_LANES * V_PITCH;
// The items that this thread copies. Those past the end repeat the last, so that no load waits behind a branch.
#define EACH_ITEM(i, count) EACH(i, ((count) + THREADS - 1u) / THREADS)
#define ITEM(i, count) min(local_index() + (i) * THREADS, (count) - 1u)

shared vec4 staged[OPERANDS > VALUES ? OPERANDS : VALUES];  // Holds a slice of the queries and keys, or else values.
shared vec4 weights[ROWS * (LANES + 1u)];  // For each query, the weights of each lane's four keys.

// The thread's r-th query is row `line + r * LINES` of the workgroup.
const uint LINES = ROWS / OWN_ROWS;
uint lane, line, last_key;
vec4 scores[OWN_ROWS], sums[OWN_ROWS * OWN_QUADS];
float tops[OWN_ROWS], totals[OWN_ROWS];  // A total counts only this lane's keys.

// Loads a quad of the row that starts at x[first], with zeros past `width`.
// If the width is a multiple of four, the row must be aligned to four elements.
vec4 load_quad(uint64_t x, int type, uint first, uint quad, uint width) {
    vec4 value;
    if (width % 4u == 0u) value = load_float4(x, type, first / 4u + min(quad, width / 4u - 1u));
    else EACH(i, 4u) value[i] = load_float(x, type, first + min(4u * quad + i, width - 1u));
    return mix(vec4(0.0), value, lessThan(4u * quad + uvec4(0u, 1u, 2u, 3u), uvec4(width)));
}

// Adds the products over SLICE quads of the head, from `first_quad`, to the scores of the tile at `start`.
void add_products(uint start, uint first_quad, bool has_queries) {
    vec4 of_q[(ROWS * SLICE + THREADS - 1u) / THREADS], of_k[(TILE * SLICE + THREADS - 1u) / THREADS];
    EACH_ITEM(i, ROWS * SLICE) {
        uint item = ITEM(i, ROWS * SLICE), query = min(first_query + item / SLICE, queries - 1u);
        of_q[i] = load_quad(q, Q_TYPE, q_base + query * q_row_step, first_quad + item % SLICE, DIM);
    }
    EACH_ITEM(i, TILE * SLICE) {
        uint item = ITEM(i, TILE * SLICE), key = min(start + item / SLICE, last_key);
        of_k[i] = load_quad(k, K_TYPE, k_start(key), first_quad + item % SLICE, DIM);
    }
    barrier();
    EACH_ITEM(i, ROWS * SLICE) {
        uint item = local_index() + i * THREADS;
        if (item < ROWS * SLICE) staged[item / SLICE * PITCH + item % SLICE] = of_q[i];
    }
    EACH_ITEM(i, TILE * SLICE) {
        uint item = local_index() + i * THREADS;
        if (item < TILE * SLICE) staged[(ROWS + item / SLICE) * PITCH + item % SLICE] = of_k[i];
    }
    barrier();
    if (has_queries) EACH(i, SLICE) {
        vec4 of_keys[4];
        EACH(j, 4u) of_keys[j] = staged[(ROWS + lane + j * LANES) * PITCH + i];
        EACH(r, OWN_ROWS) {
            vec4 of_query = staged[(line + r * LINES) * PITCH + i];
            EACH(c, 4u) scores[r] = fma(vec4(of_query[c]), vec4(of_keys[0][c], of_keys[1][c], of_keys[2][c], of_keys[3][c]), scores[r]);
        }
    }
}

// Turns the r-th query's products into weights, and rescales what it has summed so far to its new top.
void weigh(uint r, uint start, Span span) {
    uint row = mask_row(batch, head, min(first_query + line + r * LINES, queries - 1u), queries);
    vec4 own;
    EACH(j, 4u) own[j] = score_of(scores[r][j], row, start + lane + j * LANES, span);
    float top = max(max(tops[r], own.x), max(own.y, max(own.z, own.w)));
    [[unroll]] for (uint gap = 1u; gap < LANES; gap *= 2u) top = max(top, subgroupShuffleXor(top, gap));
    float factor = weight_of(tops[r], top);
    own = exp(own - top);
    weights[(line + r * LINES) * (LANES + 1u) + lane] = own;
    tops[r] = top;
    totals[r] = totals[r] * factor + ((own.x + own.y) + (own.z + own.w));
    EACH(i, OWN_QUADS) sums[r * OWN_QUADS + i] *= factor;
}

// Adds the values of the keys that STAGED_LANES lanes scored, from `first_lane`, to the sums.
void add_values(uint start, uint first_lane, bool has_queries) {
    vec4 of_v[(VALUES + THREADS - 1u) / THREADS];
    EACH_ITEM(i, VALUES) {
        uint item = ITEM(i, VALUES), key = min(start + first_lane + item / V_PITCH / 4u + item / V_PITCH % 4u * LANES, last_key);
        of_v[i] = load_quad(v, V_TYPE, v_start(key), item % V_PITCH, V_DIM);
    }
    barrier();
    EACH_ITEM(i, VALUES) if (local_index() + i * THREADS < VALUES) staged[local_index() + i * THREADS] = of_v[i];
    barrier();
    if (has_queries) [[dont_unroll]] for (uint other = 0u; other < STAGED_LANES; other++) {
        vec4 weight[OWN_ROWS];
        EACH(r, OWN_ROWS) weight[r] = weights[(line + r * LINES) * (LANES + 1u) + first_lane + other];
        EACH(j, 4u) EACH(i, OWN_QUADS) {
            vec4 value = staged[(4u * other + j) * V_PITCH + i * LANES + lane];
            EACH(r, OWN_ROWS) sums[r * OWN_QUADS + i] = fma(vec4(weight[r][j]), value, sums[r * OWN_QUADS + i]);
        }
    }
}

void store_row(uint r) {
    float total = totals[r];
    [[unroll]] for (uint gap = 1u; gap < LANES; gap *= 2u) total += subgroupShuffleXor(total, gap);
    uint query = first_query + line + r * LINES, first = ((batch * queries + query) * HEADS + head) * V_DIM;
    if (query >= queries) return;
    float inverse = inverse_total(total, tops[r], head);
    EACH(i, OWN_QUADS) {
        uint at = 4u * (i * LANES + lane);
        vec4 result = sums[r * OWN_QUADS + i] * inverse;
        if (V_DIM % 4u == 0u && at < V_DIM) store_float4(y, Y_TYPE, (first + at) / 4u, result);
        if (V_DIM % 4u != 0u) [[dont_unroll]] for (uint j = 0u; j < 4u && at + j < V_DIM; j++) store_float(y, Y_TYPE, first + at + j, result[j]);
    }
}

// Attention for many queries, in float32, without matrix units. Both products are tiled in registers.
// q: [batch, HEADS, queries, DIM]; k: [batch, KV_HEADS, keys, DIM]; v: the same with V_DIM; last axes contiguous.
// k and v may instead be paged. y: dense [batch, queries, HEADS, V_DIM].
// It reads only the keys that the mask lets some query see, and keeps a running maximum and total for the softmax.
void main() {
    find_queries(group_index());
    lane = local_index() % LANES;
    line = local_index() / LANES;
    Span own_spans[OWN_ROWS], some = Span(keys, 0u, true);
    EACH(r, OWN_ROWS) {
        uint query = min(first_query + line + r * LINES, queries - 1u);
        Span span = own_spans[r] = span_of(mask_row(batch, head, query, queries), query);
        if (span.first < span.end) some = Span(min(some.first, span.first), max(some.end, span.end), true);
        tops[r] = LOWEST;
        totals[r] = 0.0;
    }
    EACH(i, OWN_ROWS * OWN_QUADS) sums[i] = vec4(0.0);
    join_spans(some);
    last_key = end_key - 1u;
    bool has_queries = first_query + line < queries;
    for (uint start = first_key; start < end_key; start += TILE) {
        EACH(r, OWN_ROWS) scores[r] = vec4(0.0);
        [[dont_unroll]] for (uint first_quad = 0u; first_quad < QUADS; first_quad += SLICE) add_products(start, first_quad, has_queries);
#define WEIGH(r) weigh(r, start, own_spans[r])
        UP_TO_EIGHT(OWN_ROWS, WEIGH)
        [[dont_unroll]] for (uint first_lane = 0u; first_lane < LANES; first_lane += STAGED_LANES) add_values(start, first_lane, has_queries);
    }
    if (IS_LONG && loops_were_cut()) raise_fault(keys);
    UP_TO_EIGHT(OWN_ROWS, store_row)
}
