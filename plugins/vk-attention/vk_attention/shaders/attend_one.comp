#version 460
#include "vkcore.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t q; uint64_t k; uint64_t v; uint64_t logits; uint64_t spans; uint64_t y;
    uint64_t new_k; uint64_t new_v; uint64_t cosines; uint64_t sines; uint64_t gains; uint64_t slots;
    uint64_t scratch;  // If there are splits, a table of two addresses: their records, and the counters.
    uint keys; uint head_step;
};
#include "scores.glsl"
#include "rotation.glsl"
#include "pages.glsl"
CONSTANT int NEW_K_TYPE = NONE;
CONSTANT int NEW_V_TYPE = NONE;
CONSTANT uint KEY_STEP = 8;
// The steps from one batch to the next.
CONSTANT uint Q_STEP = 0; CONSTANT uint NEW_K_STEP = 0; CONSTANT uint NEW_V_STEP = 0; CONSTANT uint TABLE_STEP = 0;
CONSTANT uint OWN_HEADS = 1;  // A workgroup takes this many query heads, at most 4, which share one KV head's loads.
CONSTANT uint PASSES = 2;  // A tile is PASSES * 64 keys.
CONSTANT uint SPLITS = 1;  // At most this many workgroups share the keys.
CONSTANT uint UNITS = 1;  // If there are splits, each has this many workgroups.

const bool APPENDS = NEW_K_TYPE != NONE;
const uint THREADS = 256u, TILE = PASSES * 64u, QUADS = DIM / 4u, OCTETS = DIM / 8u;
const uint K_LOADS = (OCTETS + 3u) / 4u;  // Four lanes share a key.
const uint V_LANES = THREADS / QUADS < TILE ? THREADS / QUADS : TILE, V_LOADS = (TILE + V_LANES - 1u) / V_LANES;
// Each split leaves a record of this many vec4s: every head's sums, then every head's largest score and total weight.
const uint RECORD = OWN_HEADS * (QUADS + 1u);

shared vec4 fresh[(OWN_HEADS + 2u) * QUADS];  // Holds the queries, then the new key, then the new value.
shared vec4 tops_of_subgroup[THREADS / SUBGROUP];
shared vec4 weights[TILE];  // Each component belongs to one head.
shared vec4 lane_sums[V_LANES * OWN_HEADS * QUADS];
shared vec4 lane_totals[V_LANES];

vec4 fresh_quad(uint line, uint quad) { return fresh[line * QUADS + quad]; }

// Where a key of this head starts in k, and its value in v.
uint key_start(uint batch, uint kv_head, uint key) {
    if (IS_PAGED) return paged_row(page_of_key(slots, batch, 1u, key), kv_head, key) * DIM;
    return batch * KV_HEADS * keys * DIM + kv_head * head_step + key * KEY_STEP;
}

vec4 unpack_quad(int type, uvec2 bits) { return vec4(unpack_pair(type, bits.x), unpack_pair(type, bits.y)); }

// Rounds own_quads as the cache does, and writes them to it if this is the workgroup to do so.
void append_head(uint64_t cache, int type, uint target, bool writes) {
    [[unroll]] for (uint i = 0u; i < OWN_QUADS; i++) {
        uint quad = i * SUBGROUP + gl_SubgroupInvocationID;
        if (writes && quad < QUADS) store_quad(cache, type, target / 4u + quad, own_quads[i]);
        if (type != F32) own_quads[i] = unpack_quad(type, pack_quad(type, own_quads[i]));
    }
}

// Fills `fresh`. Each line is the work of one subgroup. `target` is where the new rows go in the caches.
void load_fresh(uint batch, uint first_head, uint target, bool writes) {
    uint kv_head = first_head / GROUP, table_row = batch * TABLE_STEP;
    const uint LINES = OWN_HEADS + (APPENDS ? 2u : 0u);
    [[unroll]] for (uint first = 0u; first < LINES; first += THREADS / SUBGROUP) {
        uint line = first + gl_SubgroupID;
        if (line >= LINES) break;
        if (line < OWN_HEADS || !APPENDS) {
            load_head(q, Q_TYPE, batch * Q_STEP + (first_head + line) * DIM, QUERY, table_row);
        } else if (line == OWN_HEADS) {
            load_head(new_k, NEW_K_TYPE, batch * NEW_K_STEP + kv_head * DIM, KEY, table_row);
            append_head(k, K_TYPE, target, writes);
        } else {
            load_head(new_v, NEW_V_TYPE, batch * NEW_V_STEP + kv_head * DIM, VALUE, 0u);
            append_head(v, V_TYPE, target, writes);
        }
        [[unroll]] for (uint i = 0u; i < OWN_QUADS; i++) {
            uint quad = i * SUBGROUP + gl_SubgroupInvocationID;
            if (quad < QUADS) fresh[line * QUADS + quad] = own_quads[i];
        }
    }
}

// Adds the splits' records for one quad of one head. Four neighbouring lanes call it together.
vec4 combine(uint64_t partials, uint first_record, uint first_head, uint head, uint quad, uint used, uint lane) {
    const uint EACH = (SPLITS + 3u) / 4u;
    vec4 sums[EACH];
    vec2 stats[EACH];
    float top = LOWEST;
    [[unroll]] for (uint i = 0u; i < EACH; i++) {
        uint record = (first_record + min(lane + 4u * i, used - 1u)) * RECORD;
        sums[i] = PARTIAL4(partials, record + head * QUADS + quad);
        stats[i] = PARTIAL4(partials, record + OWN_HEADS * QUADS + head).xy;
    }
    [[unroll]] for (uint i = 0u; i < EACH; i++) top = max(top, stats[i].x);
    top = max(top, subgroupShuffleXor(top, 1u));
    top = max(top, subgroupShuffleXor(top, 2u));
    vec4 sum = vec4(0.0);
    float total = 0.0;
    [[unroll]] for (uint i = 0u; i < EACH; i++) {
        if (lane + 4u * i >= used) continue;
        float factor = weight_of(stats[i].x, top);
        sum += sums[i] * factor;
        total += stats[i].y * factor;
    }
    [[unroll]] for (uint gap = 1u; gap < 4u; gap *= 2u) {
        sum += subgroupShuffleXor(sum, gap);
        total += subgroupShuffleXor(total, gap);
    }
    return sum * inverse_total(total, top, first_head + head);
}

// Attention for one query in each head, as in decoding.
// q: [batch, HEADS, DIM]; k, v: [batch, KV_HEADS, keys, DIM], by `head_step` and KEY_STEP;
// y: dense [batch, HEADS, DIM]; 8 divides DIM. If there are new_k and new_v, [batch, KV_HEADS, DIM], then q and new_k
// are normalized and rotated, and row slots[0] of k and v is written first.
// If k and v are paged, `slots` holds the places of pages.glsl, and there are new rows only for a batch of one.
// The number of workgroups is fixed, but only the keys that the mask lets through are read.
void main() {
    // The splits that have keys start first.
    uint t = local_index(), split = SPLITS > 1u ? group_index() / UNITS : 0u, unit = group_index() - split * UNITS;
    uint batch = unit / (HEADS / OWN_HEADS), first_head = unit % (HEADS / OWN_HEADS) * OWN_HEADS, kv_head = first_head / GROUP;
    uint row = mask_row(batch, first_head, 0u, 1u);
    Span span = span_of(row, 0u);
    uint slot = !APPENDS ? ~0u : IS_PAGED ? min(slot_of_query(slots, 0u, 1u, 0u), PAGES * PAGE_KEYS - 1u) : min(AT_32(slots, 0u), keys - 1u);
    uint target = IS_PAGED ? paged_row(slot / PAGE_KEYS, kv_head, slot) * DIM : key_start(batch, kv_head, slot);
    bool writes = APPENDS && split == 0u && first_head % GROUP == 0u && !has_fault();

    uint tiles = (span.end - span.first + TILE - 1u) / TILE, tiles_each = max((tiles + SPLITS - 1u) / SPLITS, 1u);
    uint used = max((tiles + tiles_each - 1u) / tiles_each, 1u);
    if (split >= used) return;
    uint begin = span.first + split * tiles_each * TILE, end = min(span.end, begin + tiles_each * TILE);
    uint v_lane = t / QUADS, v_quad = t % QUADS;

    vec4 top = vec4(LOWEST), total = vec4(0.0), sums[OWN_HEADS];
    [[unroll]] for (uint h = 0u; h < OWN_HEADS; h++) sums[h] = vec4(0.0);
    uint64_t partials = SPLITS > 1u ? AT_64(scratch, 0) : 0ul, counters = SPLITS > 1u ? AT_64(scratch, 1) : 0ul;
    uint start = begin, last = max(end, 1u) - 1u;
    do {
        // Issue all of the tile's loads before waiting for any. The old contents of the row at `slot` are never used.
        uvec4 raw_k[PASSES * K_LOADS * (K_TYPE == F32 ? 2u : 1u)], raw_v[V_LOADS];
        uint k_starts[PASSES], v_starts[V_LOADS];
        [[unroll]] for (uint pass = 0u; pass < PASSES; pass++) k_starts[pass] = key_start(batch, kv_head, min(start + pass * 64u + t / 4u, last));
        [[unroll]] for (uint i = 0u; i < V_LOADS; i++) v_starts[i] = key_start(batch, kv_head, min(start + v_lane + i * V_LANES, last));
        [[unroll]] for (uint i = 0u; i < PASSES * K_LOADS; i++) {
            uint at = k_starts[i / K_LOADS] / 8u + min(i % K_LOADS * 4u + t % 4u, OCTETS - 1u);
            if (K_TYPE != F32) raw_k[i] = AT_32x4(k, at);
            else [[unroll]] for (uint part = 0u; part < 2u; part++) raw_k[2u * i + part] = AT_32x4(k, 2u * at + part);
        }
        [[unroll]] for (uint i = 0u; i < V_LOADS; i++) {
            uint at = v_starts[i] / 4u + v_quad;
            raw_v[i] = V_TYPE == F32 ? AT_32x4(v, at) : uvec4(AT_32x2(v, at), 0u, 0u);
        }
        if (start == begin) {
            load_fresh(batch, first_head, target, writes);
            barrier();
        }

        vec4 scores[PASSES], tile_top = top;
        [[unroll]] for (uint pass = 0u; pass < PASSES; pass++) scores[pass] = vec4(0.0);
        [[unroll]] for (uint i = 0u; i < 2u * K_LOADS; i++) {
            uint quad = (i / 2u * 4u + t % 4u) * 2u + i % 2u;
            if (OCTETS % 4u != 0u && quad >= QUADS) continue;
            vec4 queries[OWN_HEADS], new_key = APPENDS ? fresh_quad(OWN_HEADS, quad) : vec4(0.0);
            [[unroll]] for (uint h = 0u; h < OWN_HEADS; h++) queries[h] = fresh_quad(h, quad);
            [[unroll]] for (uint pass = 0u; pass < PASSES; pass++) {
                uvec4 raw = raw_k[K_TYPE == F32 ? 2u * pass * K_LOADS + i : pass * K_LOADS + i / 2u];
                vec4 key = K_TYPE == F32 ? uintBitsToFloat(raw) : unpack_quad(K_TYPE, i % 2u == 0u ? raw.xy : raw.zw);
                if (APPENDS) key = mix(key, new_key, bvec4(IS_PAGED ? k_starts[pass] == target : start + pass * 64u + t / 4u == slot));
                [[unroll]] for (uint h = 0u; h < OWN_HEADS; h++) scores[pass][h] += dot(queries[h], key);
            }
        }
        [[unroll]] for (uint pass = 0u; pass < PASSES; pass++) {
            [[unroll]] for (uint h = 0u; h < OWN_HEADS; h++) {
                float product = scores[pass][h] + subgroupShuffleXor(scores[pass][h], 1u);
                scores[pass][h] = score_of(product + subgroupShuffleXor(product, 2u), row, start + pass * 64u + t / 4u, span);
                tile_top[h] = max(tile_top[h], scores[pass][h]);
            }
        }
        [[unroll]] for (uint h = 0u; h < OWN_HEADS; h++)
            [[unroll]] for (uint gap = 4u; gap < SUBGROUP; gap *= 2u) tile_top[h] = max(tile_top[h], subgroupShuffleXor(tile_top[h], gap));
        if (gl_SubgroupInvocationID == 0u) tops_of_subgroup[gl_SubgroupID] = tile_top;
        barrier();
        [[unroll]] for (uint h = 0u; h < OWN_HEADS; h++)
            [[unroll]] for (uint i = 0u; i < THREADS / SUBGROUP; i++) tile_top[h] = max(tile_top[h], tops_of_subgroup[i][h]);
        if (t % 4u == 0u) [[unroll]] for (uint pass = 0u; pass < PASSES; pass++) weights[pass * 64u + t / 4u] = exp(scores[pass] - tile_top);
        barrier();

        vec4 factor = exp(top - tile_top);
        top = tile_top;
        total *= factor;
        [[unroll]] for (uint h = 0u; h < OWN_HEADS; h++) sums[h] *= factor[h];
        vec4 new_value = APPENDS ? fresh_quad(OWN_HEADS + 1u, v_quad) : vec4(0.0);
        [[unroll]] for (uint i = 0u; i < V_LOADS; i++) {
            uint key = v_lane + i * V_LANES;
            if (TILE % V_LANES != 0u && key >= TILE) continue;
            vec4 value = V_TYPE == F32 ? uintBitsToFloat(raw_v[i]) : unpack_quad(V_TYPE, raw_v[i].xy);
            vec4 weight = weights[min(key, TILE - 1u)];
            if (APPENDS) value = mix(value, new_value, bvec4(IS_PAGED ? v_starts[i] == target : min(start + key, last) == slot));
            total += weight;
            [[unroll]] for (uint h = 0u; h < OWN_HEADS; h++) sums[h] += weight[h] * value;
        }
        start += TILE;
    } while (start < end);

    if (v_lane < V_LANES) {
        [[unroll]] for (uint h = 0u; h < OWN_HEADS; h++) lane_sums[(v_lane * OWN_HEADS + h) * QUADS + v_quad] = sums[h];
        if (v_quad == 0u) lane_totals[v_lane] = total;
    }
    barrier();
    uint first_quad = (batch * HEADS + first_head) * QUADS;
    if (t < OWN_HEADS * QUADS) {
        uint head = t / QUADS;
        vec4 sum = vec4(0.0);
        float head_total = 0.0;
        [[unroll]] for (uint lane = 0u; lane < V_LANES; lane++) {
            sum += lane_sums[lane * OWN_HEADS * QUADS + t];
            head_total += lane_totals[lane][head];
        }
        float head_top = head == 0u ? top.x : head == 1u ? top.y : head == 2u ? top.z : top.w;
        if (SPLITS == 1u || used == 1u) {
            store_quad(y, Y_TYPE, first_quad + t, sum * inverse_total(head_total, head_top, first_head + head));
        } else {
            PARTIAL4(partials, (unit * SPLITS + split) * RECORD + t) = sum;
            if (t % QUADS == 0u) PARTIAL4(partials, (unit * SPLITS + split) * RECORD + OWN_HEADS * QUADS + head) = vec4(head_top, head_total, 0.0, 0.0);
        }
    }
    if (SPLITS == 1u || used == 1u || !is_last_group(counters, unit, used)) return;
    for (uint item = t / 4u; item < OWN_HEADS * QUADS; item += THREADS / 4u) {
        vec4 result = combine(partials, unit * SPLITS, first_head, item / QUADS, item % QUADS, used, t % 4u);
        if (t % 4u == 0u) store_quad(y, Y_TYPE, first_quad + item, result);
    }
}
