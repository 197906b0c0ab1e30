#version 460
#include "matrix_units.glsl"
#extension GL_KHR_shader_subgroup_vote : require
#include "attend_params.glsl"

CONSTANT uint STRIPS = 1;  // Each subgroup takes one or two strips of MATRIX queries, and at most eight matrices of scores.
CONSTANT uint V_PARTS = 1;  // This many workgroups share the columns of a wide head's result.
CONSTANT float RESCALE_MARGIN = 4.0;
CONSTANT bool KNOWN_LAYOUT = false;

// An octet is eight halves, or one 16-byte load. Pitches count octets, and are odd to avoid bank conflicts.
const uint OWN_ROWS = STRIPS * MATRIX, SUBGROUPS = ROWS / OWN_ROWS, THREADS = SUBGROUPS * SUBGROUP, LINE = MATRIX / 8u;
const uint KEY_STEPS = TILE / MATRIX, K_STEPS = (DIM + MATRIX - 1u) / MATRIX;
const uint V_STEPS = (V_DIM + V_PARTS * MATRIX - 1u) / (V_PARTS * MATRIX);
const uint K_OCTETS = DIM / 8u, K_PITCH = K_STEPS * LINE | 1u, K_LOADS = (TILE * K_OCTETS + THREADS - 1u) / THREADS;
const uint V_OCTETS = V_STEPS * LINE, V_PITCH = V_OCTETS | 1u, V_LOADS = (TILE * V_OCTETS + THREADS - 1u) / THREADS;
const uint PIECE_PITCH = LINE | 1u, OUT_PITCH = 2u * LINE + 1u;
const uint TILES = TILE * (K_PITCH + V_PITCH), OUTS = KNOWN_LAYOUT ? 1u : SUBGROUPS * MATRIX * OUT_PITCH;
const float LOG2_E = 1.4426950408889634;
#define EACH_ELEMENT(i) [[unroll]] for (int i = 0; i < MatrixSum(0.0).length(); i++)
#define EACH_PAIR(i) [[unroll]] for (int i = 0; i + 1 < MatrixSum(0.0).length(); i += 2)

shared uvec4 tiles[TILES > OUTS ? TILES : OUTS];  // Holds keys and then values, and at the end a matrix of results.
shared uvec4 pieces[KNOWN_LAYOUT ? 1u : SUBGROUPS * MATRIX * PIECE_PITCH];  // A matrix of halves for each subgroup, on its way to an operand.
shared float numbering[KNOWN_LAYOUT ? 1u : MATRIX * MATRIX];  // A matrix that counts from 0, row by row.
shared uvec4 row_spans[ROWS];  // For each query: its span, and its row of the mask.

uvec4 next_k[K_LOADS], next_v[V_LOADS];
MatrixA own_q[STRIPS * K_STEPS];
// Scores are in units of log 2. An element of `tops` or `totals` holds the figure of its row.
MatrixSum scores[STRIPS * KEY_STEPS], sums[STRIPS * V_STEPS], tops[STRIPS], totals[STRIPS];
float scales[STRIPS];  // What each strip's scores must still be multiplied by.
uint first_v_octet;

// Where each of this lane's elements lies in a matrix, counting row by row.
MatrixSum element_places() {
    MatrixSum places;
    if (!KNOWN_LAYOUT) coopMatLoad(places, numbering, 0u, MATRIX, ROW_MAJOR);
    return places;
}

uvec2 place_of(MatrixSum places, int i) { return KNOWN_LAYOUT ? known_place(i) : uvec2(uint(places[i]) / MATRIX, uint(places[i]) % MATRIX); }

// Elements of one row share a top, which saves registers where it is known which those are.
#define TOP_OF(i) (KNOWN_LAYOUT ? (i) / 4 * 4 : (i))

MatrixA as_operand(HalfSum weights) {
    MatrixA operand;
    if (KNOWN_LAYOUT) {
        EACH_ELEMENT(i) operand[i] = weights[i];
    } else {
        subgroupBarrier();
        coopMatStore(weights, pieces, gl_SubgroupID * MATRIX * PIECE_PITCH, PIECE_PITCH, ROW_MAJOR);
        subgroupBarrier();
        coopMatLoad(operand, pieces, gl_SubgroupID * MATRIX * PIECE_PITCH, PIECE_PITCH, ROW_MAJOR);
    }
    return operand;
}

// Reads one matrix of queries straight into the lanes. A head that is no multiple of MATRIX wide is padded with zeros.
MatrixA known_queries(uint first_row, uint first_column) {
    MatrixA queries_part;
    EACH_PAIR(i) {
        uvec2 place = known_place(i) + uvec2(first_row, first_column);
        uint at = q_base + min(place.x, queries - 1u) * q_row_step + min(place.y, DIM - 2u);
        uint bits = Q_TYPE == F16 ? AT_32(q, at / 2u) : packHalf2x16(vec2(load_float(q, Q_TYPE, at), load_float(q, Q_TYPE, at + 1u)));
        f16vec2 pair = unpackFloat2x16(DIM % MATRIX == 0u || place.y < DIM ? bits : 0u);
        queries_part[i] = pair.x;
        queries_part[i + 1] = pair.y;
    }
    return queries_part;
}

// The same for all of a subgroup's queries and any layout, by way of shared memory.
void load_queries(uint own_row) {
    const uint LOADS = (MATRIX * LINE + SUBGROUP - 1u) / SUBGROUP;
    uvec4 octets[STRIPS * K_STEPS * LOADS];
    EACH(piece, STRIPS * K_STEPS) EACH(i, LOADS) {
        uint item = gl_SubgroupInvocationID + i * SUBGROUP, octet = piece % K_STEPS * LINE + item % LINE;
        uint query = min(first_query + own_row + piece / K_STEPS * MATRIX + item / LINE, queries - 1u);
        uvec4 halves = load_half8(q, Q_TYPE, (q_base + query * q_row_step) / 8u + min(octet, K_OCTETS - 1u));
        octets[piece * LOADS + i] = octet < K_OCTETS ? halves : uvec4(0u);
    }
    EACH(piece, STRIPS * K_STEPS) {
        subgroupBarrier();
        EACH(i, LOADS) {
            uint item = gl_SubgroupInvocationID + i * SUBGROUP;
            if (item < MATRIX * LINE) pieces[(gl_SubgroupID * MATRIX + item / LINE) * PIECE_PITCH + item % LINE] = octets[piece * LOADS + i];
        }
        subgroupBarrier();
        coopMatLoad(own_q[piece], pieces, gl_SubgroupID * MATRIX * PIECE_PITCH, PIECE_PITCH, ROW_MAJOR);
    }
}

void fetch_tile(uint start, uint last) {
    EACH(i, K_LOADS) {
        uint item = local_index() + i * THREADS;
        next_k[i] = load_half8(k, K_TYPE, k_start(min(start + item / K_OCTETS, last)) / 8u + item % K_OCTETS);
    }
    EACH(i, V_LOADS) {
        uint item = local_index() + i * THREADS, octet = min(first_v_octet + item % V_OCTETS, V_DIM / 8u - 1u);
        next_v[i] = load_half8(v, V_TYPE, v_start(min(start + item / V_OCTETS, last)) / 8u + octet);
    }
}

void stage_tile() {
    EACH(i, K_LOADS) {
        uint item = local_index() + i * THREADS;
        if (TILE * K_OCTETS % THREADS == 0u || item < TILE * K_OCTETS) tiles[item / K_OCTETS * K_PITCH + item % K_OCTETS] = next_k[i];
    }
    EACH(i, V_LOADS) {
        uint item = local_index() + i * THREADS;
        if (TILE * V_OCTETS % THREADS == 0u || item < TILE * V_OCTETS) tiles[TILE * K_PITCH + item / V_OCTETS * V_PITCH + item % V_OCTETS] = next_v[i];
    }
}

// Adds the products of the queries and the staged keys over the i-th matrix of a head's elements to the scores.
void add_products(uint i) {
    EACH(j, KEY_STEPS) {
        MatrixB keys_part;
        coopMatLoad(keys_part, tiles, j * MATRIX * K_PITCH + i * LINE, K_PITCH, COLUMN_MAJOR);
        EACH(s, STRIPS) scores[s * KEY_STEPS + j] = coopMatMulAdd(own_q[s * K_STEPS + i], keys_part, scores[s * KEY_STEPS + j]);
    }
}

// Hides the keys that lie outside each row's span. The matrix starts at this row of the workgroup and at this key.
MatrixSum within_spans(MatrixSum products, uint first_row, uint start) {
    MatrixSum places = element_places();
    EACH_ELEMENT(i) {
        uvec2 place = place_of(places, i), span = row_spans[first_row + place.x].xy;
        products[i] = start + place.y - span.x < span.y - span.x ? products[i] : -INFINITY;
    }
    return products;
}

// Turns products into scores, where a mask's entries or a soft cap change them.
MatrixSum with_mask(MatrixSum products, uint first_row, uint start) {
    MatrixSum places = element_places();
    EACH_ELEMENT(i) {
        uvec2 place = place_of(places, i);
        uvec4 facts = row_spans[first_row + place.x];
        float score = score_of(products[i], facts.w, start + place.y, Span(facts.x, facts.y, facts.z != 0u));
        // Masks use the lowest finite score, which must not overflow.
        products[i] = score < LOWEST / 1.5 ? min(score, LOWEST) : score * LOG2_E;
    }
    return products;
}

MatrixSum larger_of(MatrixSum a, MatrixSum b) {
    EACH_ELEMENT(i) a[i] = max(a[i], b[i]);
    return a;
}

// Each element replaced by the largest of its row.
MatrixSum row_maxima(MatrixSum x) {
    MatrixSum places = element_places(), maxima = x;
    if (KNOWN_LAYOUT) {
        vec2 found = max(max(vec2(x[0], x[4]), vec2(x[1], x[5])), max(vec2(x[2], x[6]), vec2(x[3], x[7])));
        found = max(found, subgroupShuffleXor(found, 1u));
        found = max(found, subgroupShuffleXor(found, 2u));
        EACH_ELEMENT(i) maxima[i] = i < 4 ? found.x : found.y;
    } else {
        [[dont_unroll]] for (uint row = 0u; row < MATRIX; row++) {
            float found = LOWEST;
            EACH_ELEMENT(i) found = place_of(places, i).x == row ? max(found, x[i]) : found;
            found = subgroupMax(found);
            EACH_ELEMENT(i) maxima[i] = place_of(places, i).x == row ? found : maxima[i];
        }
    }
    return maxima;
}

// Makes sure that no score of a strip is far above its row's top. A score is `scale` times an element of `scores`.
void follow_scores(uint s, float scale) {
    MatrixSum largest = scores[s * KEY_STEPS], top = tops[s], factors;
    [[unroll]] for (uint j = 1u; j < KEY_STEPS; j++) largest = larger_of(largest, scores[s * KEY_STEPS + j]);
    float lead = 0.0;
    if (KNOWN_LAYOUT) EACH_ELEMENT(i) largest[TOP_OF(i)] = max(largest[TOP_OF(i)], largest[i]);
    EACH_ELEMENT(i) if (i == TOP_OF(i)) lead = max(lead, fma(largest[i], scale, -top[i]));
    scales[s] = scale;
    // Rescaling the sums is slow, so it is put off until a top is far behind.
    if (!subgroupAny(lead > RESCALE_MARGIN * LOG2_E)) return;
    EACH(j, KEY_STEPS) scores[s * KEY_STEPS + j] = scores[s * KEY_STEPS + j] * scale;
    scales[s] = 1.0;
    MatrixSum raised = larger_of(top, row_maxima(largest * scale));
    EACH_ELEMENT(i) factors[i] = exp2(top[TOP_OF(i)] - raised[TOP_OF(i)]);
    tops[s] = raised;
    totals[s] = totals[s] * factors;
    EACH(i, V_STEPS) sums[s * V_STEPS + i] = sums[s * V_STEPS + i] * factors;
}

MatrixA weights_of(MatrixSum products, float scale, MatrixSum top) {
    EACH_ELEMENT(i) products[i] = exp2(fma(products[i], scale, -top[TOP_OF(i)]));
    return as_operand(HalfSum(products));
}

// Adds the values of the staged tile's j-th matrix of keys to the sums.
void add_values(uint j) {
    MatrixA weights[STRIPS];
#define WEIGH(s) weights[s] = weights_of(scores[(s) * KEY_STEPS + j], scales[s], tops[s])
    TWO_OF(0u, STRIPS, WEIGH)
    EACH(s, STRIPS) totals[s] = coopMatMulAdd(weights[s], MatrixB(1.0), totals[s]);
    EACH(i, V_STEPS) {
        MatrixB values;
        coopMatLoad(values, tiles, TILE * K_PITCH + j * MATRIX * V_PITCH + i * LINE, V_PITCH, ROW_MAJOR);
        EACH(s, STRIPS) sums[s * V_STEPS + i] = coopMatMulAdd(weights[s], values, sums[s * V_STEPS + i]);
    }
}

MatrixSum inverse_totals(MatrixSum total, MatrixSum top) {
    EACH_ELEMENT(i) total[i] = i == TOP_OF(i) ? inverse_total(total[i], top[i] / LOG2_E, head) : total[TOP_OF(i)];
    return total;
}

// Writes one matrix of results straight from the lanes.
void store_known(MatrixSum results, uint first_row, uint first_column) {
    EACH_PAIR(i) {
        uvec2 place = known_place(i) + uvec2(first_row, first_column);
        uint at = ((batch * queries + place.x) * HEADS + head) * (V_DIM / 2u) + place.y / 2u;
        vec2 pair = vec2(results[i], results[i + 1]);
        if (place.x >= queries || place.y >= V_DIM) continue;
        if (Y_TYPE == F32) AT_32x2(y, at) = floatBitsToUint(pair);
        else AT_32(y, at) = Y_TYPE == F16 ? packHalf2x16(pair) : bfloat_bits(pair.x) | bfloat_bits(pair.y) << 16;
    }
}

void store_strip(uint s, uint own_row) {
    uint own = gl_SubgroupID * MATRIX * OUT_PITCH;
    MatrixSum inverses = inverse_totals(totals[s], tops[s]);
    if (KNOWN_LAYOUT) {
#define STORE_KNOWN(i) store_known(sums[s * V_STEPS + (i)] * inverses, first_query + own_row + s * MATRIX, 8u * first_v_octet + (i) * MATRIX)
        UP_TO_32(V_STEPS, STORE_KNOWN)
        return;
    }
    [[dont_unroll]] for (uint turn = 0u; turn < V_STEPS; turn++) {
        subgroupBarrier();
        EACH(i, V_STEPS) if (i == turn) coopMatStore(sums[s * V_STEPS + i] * inverses, tiles, own, OUT_PITCH, ROW_MAJOR);
        subgroupBarrier();
        [[unroll]] for (uint first = 0u; first < 2u * LINE * MATRIX; first += SUBGROUP) {
            uint item = first + gl_SubgroupInvocationID, line = item / (2u * LINE), quad = item % (2u * LINE);
            uint query = first_query + own_row + s * MATRIX + line, column = 2u * (first_v_octet + turn * LINE) + quad;
            if (line < MATRIX && query < queries && column < V_DIM / 4u)
                store_float4(y, Y_TYPE, ((batch * queries + query) * HEADS + head) * (V_DIM / 4u) + column, uintBitsToFloat(tiles[own + line * OUT_PITCH + quad]));
        }
    }
}

// Attention for many queries on matrix units, with the operands rounded to float16. The scores stay in registers.
// q: [batch, HEADS, queries, DIM]; k: [batch, KV_HEADS, keys, DIM]; v: [batch, KV_HEADS, keys, V_DIM], or both paged;
// y: dense [batch, queries, HEADS, V_DIM]. 8 divides DIM and V_DIM, and rows are aligned to 8 elements.
void main() {
    find_queries(group_index() / V_PARTS);
    first_v_octet = group_index() % V_PARTS * V_OCTETS;
    uint own_row = gl_SubgroupID * OWN_ROWS;
    // Some query of this subgroup sees each key of `some`, and all of them see each key of `every`.
    Span some = Span(keys, 0u, true), every = Span(0u, keys, true);
    for (uint line = own_row + gl_SubgroupInvocationID; line < own_row + OWN_ROWS; line += SUBGROUP) {
        uint query = min(first_query + line, queries - 1u), row = mask_row(batch, head, query, queries);
        Span span = span_of(row, query);
        row_spans[line] = uvec4(span.first, span.end, span.is_plain, row);
        if (span.first < span.end && first_query + line < queries) some = Span(min(some.first, span.first), max(some.end, span.end), true);
        every = Span(max(every.first, span.first), min(every.end, span.end), every.is_plain && span.is_plain);
    }
    some = Span(subgroupMin(some.first), subgroupMax(some.end), true);
    every = Span(subgroupMax(every.first), subgroupMin(every.end), subgroupMin(uint(every.is_plain)) != 0u);
    if (!KNOWN_LAYOUT) for (uint i = local_index(); i < MATRIX * MATRIX; i += THREADS) numbering[i] = float(i);
    if (K_OCTETS < K_STEPS * LINE) for (uint i = local_index(); i < TILE; i += THREADS) tiles[i * K_PITCH + K_OCTETS] = uvec4(0u);
    join_spans(some);
    uint begin = first_key, end = end_key;
    if (begin < end) fetch_tile(begin, end - 1u);
#define LOAD_KNOWN(i) own_q[i] = known_queries(first_query + own_row + (i) / K_STEPS * MATRIX, (i) % K_STEPS * MATRIX)
    if (KNOWN_LAYOUT) { UP_TO_32(STRIPS * K_STEPS, LOAD_KNOWN) }
    else load_queries(own_row);
    EACH(i, STRIPS * V_STEPS) sums[i] = MatrixSum(0.0);
    EACH(s, STRIPS) {
        tops[s] = MatrixSum(LOWEST);
        totals[s] = MatrixSum(0.0);
    }

    for (uint start = begin; start < end; start += TILE) {
        stage_tile();
        barrier();
        if (start + TILE < end) fetch_tile(start + TILE, end - 1u);
        // Lavapipe needs the whole workgroup to reach a subgroup's barrier, so a tile is skipped only where none is.
        if (!KNOWN_LAYOUT || (start < some.end && start + TILE > some.first)) {
            EACH(i, STRIPS * KEY_STEPS) scores[i] = MatrixSum(0.0);
            UP_TO_32(K_STEPS, add_products)
            bool is_plain = SOFTCAP == 0.0 && SCALE > 0.0 && (MASK_TYPE == NONE || every.is_plain);
#define APPLY(change, i) scores[i] = change(scores[i], own_row + (i) / KEY_STEPS * MATRIX, start + (i) % KEY_STEPS * MATRIX)
#define MASK(i) APPLY(with_mask, i)
#define LIMIT(i) APPLY(within_spans, i)
#define FOLLOW(s) follow_scores(s, is_plain ? SCALE * LOG2_E : 1.0)
            if (!is_plain) { UP_TO_EIGHT(STRIPS * KEY_STEPS, MASK) }
            else if (start < every.first || start + TILE > every.end) { UP_TO_EIGHT(STRIPS * KEY_STEPS, LIMIT) }
            TWO_OF(0u, STRIPS, FOLLOW)
            UP_TO_EIGHT(KEY_STEPS, add_values)
        }
        barrier();
    }
#define STORE(s) store_strip(s, own_row)
    TWO_OF(0u, STRIPS, STORE)
}
