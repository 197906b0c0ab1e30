#version 460
#include "matrix_units.glsl"
#include "attend_params.glsl"

CONSTANT float RESCALE_MARGIN = 4.0;

// Each subgroup takes MATRIX queries. A shader cannot tell which lane holds which element of a matrix, so the scores
// pass through shared memory, where ROW_LANES lanes share a query's row. An octet is eight halves, or one 16-byte load.
const uint SUBGROUPS = ROWS / MATRIX, THREADS = SUBGROUPS * SUBGROUP, ROW_LANES = SUBGROUP / MATRIX;
const uint OCTETS = DIM / 8u, PITCH = OCTETS + 1u, LOADS = (TILE * OCTETS + THREADS - 1u) / THREADS;
const uint SCORE_PITCH = TILE / 4u + 1u, WEIGHT_PITCH = TILE / 8u + 1u, OWN_OCTETS = TILE / 8u / ROW_LANES;
const uint STEPS = DIM / MATRIX, KEY_STEPS = TILE / MATRIX;

shared uvec4 tiles[(2u * TILE > ROWS ? 2u * TILE : ROWS) * PITCH];  // Holds the queries at first, then keys and values.
shared uvec4 score_tile[ROWS * SCORE_PITCH];
shared uvec4 weight_tile[ROWS * WEIGHT_PITCH];
uvec4 next_k[LOADS], next_v[LOADS];

void fetch_tile(uint start) {
    [[unroll]] for (uint i = 0u; i < LOADS; i++) {
        uint item = local_index() + i * THREADS, key = min(start + item / OCTETS, end_key - 1u);
        next_k[i] = load_half8(k, K_TYPE, (k_base + key * k_row_step) / 8u + item % OCTETS);
        next_v[i] = load_half8(v, V_TYPE, (v_base + key * v_row_step) / 8u + item % OCTETS);
    }
}

// Attention for many queries on matrix units, with the operands rounded to float16.
// q: [batch, HEADS, queries, DIM]; k, v: [batch, KV_HEADS, keys, DIM]; y: dense [batch, queries, HEADS, DIM].
// DIM must be a multiple of MATRIX, and rows must be aligned to 8 elements.
void main() {
    find_queries();
    uint t = local_index(), strip = gl_SubgroupID * MATRIX;
    uint line = strip + gl_SubgroupInvocationID % MATRIX, lane = gl_SubgroupInvocationID / MATRIX;
    uint query = min(first_query + line, queries - 1u), row = mask_row(batch, head, query, queries);
    Span span = span_of(row, query);
    [[unroll]] for (uint turn = 0u; turn < ROWS * OCTETS; turn += THREADS) {
        uint item = turn + t, first = q_base + min(first_query + item / OCTETS, queries - 1u) * q_row_step;
        if (item < ROWS * OCTETS) tiles[item / OCTETS * PITCH + item % OCTETS] = load_half8(q, Q_TYPE, first / 8u + item % OCTETS);
    }
    join_spans(span);
    if (first_key < end_key) fetch_tile(first_key);
    MatrixA own_q[STEPS];
    MatrixSum sums[STEPS];
    [[unroll]] for (uint i = 0u; i < STEPS; i++) {
        coopMatLoad(own_q[i], tiles, strip * PITCH + i * (MATRIX / 8u), PITCH, ROW_MAJOR);
        sums[i] = MatrixSum(0.0);
    }

    float top = LOWEST, total = 0.0;
    for (uint start = first_key; start < end_key; start += TILE) {
        barrier();
        [[unroll]] for (uint i = 0u; i < LOADS; i++) {
            uint item = t + i * THREADS, at = item / OCTETS * PITCH + item % OCTETS;
            if (TILE * OCTETS % THREADS != 0u && item >= TILE * OCTETS) continue;
            tiles[at] = next_k[i];
            tiles[TILE * PITCH + at] = next_v[i];
        }
        barrier();
        if (start + TILE < end_key) fetch_tile(start + TILE);
        [[unroll]] for (uint j = 0u; j < KEY_STEPS; j++) {
            MatrixSum products = MatrixSum(0.0);
            [[unroll]] for (uint i = 0u; i < STEPS; i++) {
                MatrixB keys_part;
                coopMatLoad(keys_part, tiles, j * MATRIX * PITCH + i * (MATRIX / 8u), PITCH, COLUMN_MAJOR);
                products = coopMatMulAdd(own_q[i], keys_part, products);
            }
            coopMatStore(products, score_tile, strip * SCORE_PITCH + j * (MATRIX / 4u), SCORE_PITCH, ROW_MAJOR);
        }
        subgroupBarrier();

        uint own = line * SCORE_PITCH + lane * 2u * OWN_OCTETS, own_key = start + lane * 8u * OWN_OCTETS;
        bool is_plain = SOFTCAP == 0.0 && span.is_plain;
        if (!is_plain) {
            [[dont_unroll]] for (uint i = 0u; i < 2u * OWN_OCTETS; i++) {
                vec4 quad = uintBitsToFloat(score_tile[own + i]);
                [[unroll]] for (uint j = 0u; j < 4u; j++) quad[j] = score_of(quad[j], row, own_key + 4u * i + j, span);
                score_tile[own + i] = floatBitsToUint(quad);
            }
        }
        vec4 scores[2u * OWN_OCTETS];
        float tile_top = top;
        [[unroll]] for (uint i = 0u; i < 2u * OWN_OCTETS; i++) {
            bvec4 is_seen = lessThan(own_key - span.first + 4u * i + uvec4(0u, 1u, 2u, 3u), uvec4(span.end - span.first));
            scores[i] = mix(vec4(-INFINITY), uintBitsToFloat(score_tile[own + i]) * (is_plain ? SCALE : 1.0), is_seen);
        }
        [[unroll]] for (uint i = 0u; i < 2u * OWN_OCTETS; i++) tile_top = max(tile_top, max(max(scores[i].x, scores[i].y), max(scores[i].z, scores[i].w)));
        [[unroll]] for (uint gap = MATRIX; gap < SUBGROUP; gap *= 2u) tile_top = max(tile_top, subgroupShuffleXor(tile_top, gap));
        // Rescaling the sums is slow, so the running maximum `top` is raised only when it is far enough behind.
        if (tile_top - top < RESCALE_MARGIN) tile_top = top;
        float factor = weight_of(top, tile_top);
        top = tile_top;
        total *= factor;
        [[unroll]] for (uint i = 0u; i < OWN_OCTETS; i++) {
            vec4 low = exp(scores[2u * i] - top), high = exp(scores[2u * i + 1u] - top);
            total += dot(low + high, vec4(1.0));
            weight_tile[line * WEIGHT_PITCH + lane * OWN_OCTETS + i] =
                uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
        }
        subgroupBarrier();
        // This belongs to the branch below, but lavapipe needs the whole workgroup to reach a subgroup's barrier.
        [[unroll]] for (uint i = 0u; i < MATRIX / 4u; i += ROW_LANES)
            score_tile[line * SCORE_PITCH + min(i + lane, MATRIX / 4u - 1u)] = uvec4(floatBitsToUint(factor));
        subgroupBarrier();
        if (start > first_key && subgroupMin(factor) < 1.0) {
            MatrixSum factors;
            coopMatLoad(factors, score_tile, strip * SCORE_PITCH, SCORE_PITCH, ROW_MAJOR);
            [[unroll]] for (uint i = 0u; i < STEPS; i++) sums[i] = sums[i] * factors;
        }
        [[unroll]] for (uint j = 0u; j < KEY_STEPS; j++) {
            MatrixA weights;
            coopMatLoad(weights, weight_tile, strip * WEIGHT_PITCH + j * (MATRIX / 8u), WEIGHT_PITCH, ROW_MAJOR);
            [[unroll]] for (uint i = 0u; i < STEPS; i++) {
                MatrixB values;
                coopMatLoad(values, tiles, (TILE + j * MATRIX) * PITCH + i * (MATRIX / 8u), PITCH, ROW_MAJOR);
                sums[i] = coopMatMulAdd(weights, values, sums[i]);
            }
        }
    }

    [[unroll]] for (uint gap = MATRIX; gap < SUBGROUP; gap *= 2u) total += subgroupShuffleXor(total, gap);
    float inverse = inverse_total(total);
    uint first_quad = ((batch * queries + query) * HEADS + head) * (DIM / 4u);
    [[unroll]] for (uint i = 0u; i < STEPS; i++) {
        subgroupBarrier();
        coopMatStore(sums[i], score_tile, strip * SCORE_PITCH, SCORE_PITCH, ROW_MAJOR);
        subgroupBarrier();
        if (first_query + line >= queries) continue;
        for (uint quad = lane; quad < MATRIX / 4u; quad += ROW_LANES)
            store_float4(y, Y_TYPE, first_quad + i * (MATRIX / 4u) + quad, uintBitsToFloat(score_tile[line * SCORE_PITCH + quad]) * inverse);
    }
}
