#version 460
#include "vkcore.glsl"
#include "attend_params.glsl"

// Four lanes share a query, each with every fourth quad of it.
const uint Q_QUADS = (DIM + 15u) / 16u, V_QUADS = (V_DIM + 15u) / 16u;
shared vec4 k_tile[TILE * 4u * Q_QUADS], v_tile[TILE * 4u * V_QUADS];

vec4 load_quad(uint64_t x, int type, uint first, uint quad, uint width) {
    vec4 value = vec4(0.0);
    [[unroll]] for (uint i = 0u; i < 4u; i++) if (4u * quad + i < width) value[i] = load_float(x, type, first + 4u * quad + i);
    return value;
}

// q: [batch, HEADS, queries, DIM]; k: [batch, KV_HEADS, keys, DIM]; v: the same with V_DIM; last axes contiguous.
// y: dense [batch, queries, HEADS, V_DIM]. Online softmax in float32, over the keys that the queries' spans cover.
void main() {
    find_queries();
    uint t = local_index(), lane = t % 4u, query = min(first_query + t / 4u, queries - 1u);
    uint row = mask_row(batch, head, query, queries);
    Span span = span_of(row, query);
    vec4 own_q[Q_QUADS], sums[V_QUADS];
    [[unroll]] for (uint i = 0u; i < Q_QUADS; i++) own_q[i] = load_quad(q, Q_TYPE, q_base + query * q_row_step, 4u * i + lane, DIM);
    [[unroll]] for (uint i = 0u; i < V_QUADS; i++) sums[i] = vec4(0.0);
    join_spans(span);

    float top = LOWEST, total = 0.0;
    for (uint start = first_key; start < end_key; start += TILE) {
        barrier();
        [[unroll]] for (uint turn = 0u; turn < TILE * 4u * Q_QUADS; turn += WORKGROUP) {
            uint item = turn + t, key = min(start + item / (4u * Q_QUADS), end_key - 1u);
            if (item < TILE * 4u * Q_QUADS) k_tile[item] = load_quad(k, K_TYPE, k_base + key * k_row_step, item % (4u * Q_QUADS), DIM);
        }
        [[unroll]] for (uint turn = 0u; turn < TILE * 4u * V_QUADS; turn += WORKGROUP) {
            uint item = turn + t, key = min(start + item / (4u * V_QUADS), end_key - 1u);
            if (item < TILE * 4u * V_QUADS) v_tile[item] = load_quad(v, V_TYPE, v_base + key * v_row_step, item % (4u * V_QUADS), V_DIM);
        }
        barrier();
        float scores[TILE], tile_top = top;
        [[unroll]] for (uint key = 0u; key < TILE; key++) {
            vec4 products = vec4(0.0);
            [[unroll]] for (uint i = 0u; i < Q_QUADS; i++) products += own_q[i] * k_tile[(key * Q_QUADS + i) * 4u + lane];
            float product = dot(products, vec4(1.0));
            product += subgroupShuffleXor(product, 1u);
            scores[key] = score_of(product + subgroupShuffleXor(product, 2u), row, start + key, span);
            tile_top = max(tile_top, scores[key]);
        }
        float factor = weight_of(top, tile_top);
        top = tile_top;
        total *= factor;
        [[unroll]] for (uint i = 0u; i < V_QUADS; i++) sums[i] *= factor;
        [[unroll]] for (uint key = 0u; key < TILE; key++) {
            float weight = weight_of(scores[key], top);
            total += weight;
            [[unroll]] for (uint i = 0u; i < V_QUADS; i++) sums[i] += weight * v_tile[(key * V_QUADS + i) * 4u + lane];
        }
    }
    if (first_query + t / 4u >= queries) return;
    uint first = ((batch * queries + query) * HEADS + head) * V_DIM;
    [[unroll]] for (uint i = 0u; i < 4u * V_QUADS; i++) {
        uint at = 4u * (i / 4u * 4u + lane) + i % 4u;
        if (at < V_DIM) store_float(y, Y_TYPE, first + at, sums[i / 4u][i % 4u] * inverse_total(total));
    }
}
