#version 460
#include "vkcore.glsl"
#include "attend_params.glsl"

CONSTANT bool IS_LONG = false;
// A quad is four neighbouring elements. Four lanes share a query, and each holds every fourth quad of it.
const uint Q_QUADS = (DIM + 15u) / 16u, V_QUADS = (V_DIM + 15u) / 16u;
shared vec4 k_tile[TILE * 4u * Q_QUADS], v_tile[TILE * 4u * V_QUADS];

// Loads a quad of the row that starts at x[first], with zeros past `width`.
// If the width is a multiple of four, the row must be aligned to four elements.
vec4 load_quad(uint64_t x, int type, uint first, uint quad, uint width) {
    vec4 value;
    if (width % 4u == 0u) value = load_float4(x, type, first / 4u + min(quad, width / 4u - 1u));
    else [[unroll]] for (uint i = 0u; i < 4u; i++) value[i] = load_float(x, type, first + min(4u * quad + i, width - 1u));
    return mix(vec4(0.0), value, lessThan(4u * quad + uvec4(0u, 1u, 2u, 3u), uvec4(width)));
}

// Attention for many queries, in float32, without matrix units.
// q: [batch, HEADS, queries, DIM]; k: [batch, KV_HEADS, keys, DIM]; v: the same with V_DIM; last axes contiguous.
// y: dense [batch, queries, HEADS, V_DIM].
// It reads only the keys that the mask lets some query see, and keeps a running maximum and total for the softmax.
void main() {
    find_queries(group_index());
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
        const uint K_LINE = 4u * Q_QUADS, V_LINE = 4u * V_QUADS;
        for (uint item = t; item < TILE * max(K_LINE, V_LINE); item += WORKGROUP) {
            uint k_key = min(start + item / K_LINE, end_key - 1u), v_key = min(start + item / V_LINE, end_key - 1u);
            if (item < TILE * K_LINE) k_tile[item] = load_quad(k, K_TYPE, k_base + k_key * k_row_step, item % K_LINE, DIM);
            if (item < TILE * V_LINE) v_tile[item] = load_quad(v, V_TYPE, v_base + v_key * v_row_step, item % V_LINE, V_DIM);
        }
        barrier();
        [[dont_unroll]] for (uint first = 0u; first < TILE; first += 4u) {
            vec4 products = vec4(0.0);
            [[unroll]] for (uint key = 0u; key < 4u; key++)
                [[unroll]] for (uint i = 0u; i < Q_QUADS; i++) products[key] += dot(own_q[i], k_tile[(first + key) * K_LINE + 4u * i + lane]);
            products += subgroupShuffleXor(products, 1u);
            products += subgroupShuffleXor(products, 2u);
            // Each lane scores one of the four keys.
            float score = score_of(products[lane], row, start + first + lane, span);
            vec4 scores;
            [[unroll]] for (uint key = 0u; key < 4u; key++) scores[key] = subgroupShuffle(score, gl_SubgroupInvocationID - lane + key);
            float new_top = max(max(top, scores.x), max(scores.y, max(scores.z, scores.w))), factor = weight_of(top, new_top);
            vec4 weights = exp(scores - new_top);
            top = new_top;
            total = total * factor + dot(weights, vec4(1.0));
            [[unroll]] for (uint i = 0u; i < V_QUADS; i++) {
                sums[i] *= factor;
                [[unroll]] for (uint key = 0u; key < 4u; key++) sums[i] += weights[key] * v_tile[(first + key) * V_LINE + 4u * i + lane];
            }
        }
    }
    if (IS_LONG && loops_were_cut()) raise_fault(keys);
    if (first_query + t / 4u >= queries) return;
    uint first = ((batch * queries + query) * HEADS + head) * V_DIM;
    [[unroll]] for (uint i = 0u; i < V_QUADS; i++) {
        uint at = 4u * (4u * i + lane);
        vec4 result = sums[i] * inverse_total(total);
        if (V_DIM % 4u == 0u && at < V_DIM) store_float4(y, Y_TYPE, (first + at) / 4u, result);
        if (V_DIM % 4u != 0u) [[dont_unroll]] for (uint j = 0u; j < 4u && at + j < V_DIM; j++) store_float(y, Y_TYPE, first + at + j, result[j]);
    }
}
