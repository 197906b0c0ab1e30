#version 460
#include "matrix_units.glsl"
#define SIZE_PARAMS uint rows; uint cols
#include "halves.glsl"

CONSTANT uint BANDS = 1;  // x has at most this many bands of MATRIX / 2 rows: 1, 2 or 4.
CONSTANT uint ACROSS = 1;  // A workgroup computes this many matrices of columns: 1 or 2.
CONSTANT bool KNOWN_LAYOUT = false;

// A lane holds eight elements of an operand, as four pairs: two in each of two lines that lie BAND apart. The order of
// a sum is free, so they may as well be weights of one block. Then LINE_LANES lanes load the blocks of a line, and
// eight products use them up.
const uint BAND = MATRIX / 2u, LINE_LANES = MATRIX / 4u, DOWN = (BANDS + 1u) / 2u, SUBGROUPS = WORKGROUP / SUBGROUP;
const uint STEP = SUBGROUPS * LINE_LANES, AREA = MATRIX * MATRIX;
#define EACH(i, count) [[unroll]] for (uint i = 0u; i < (count); i++)

shared uint pieces[KNOWN_LAYOUT ? 1u : SUBGROUPS * AREA / 2u];  // A matrix of halves for each subgroup, on its way to an operand.
shared vec4 partial_sums[SUBGROUPS * ACROSS * AREA / 4u];
MatrixSum sums[DOWN * ACROSS];
uint own_line, own_lane;

// The pairs are those of the upper line, and then those of the lower line.
void store_piece(uvec4 pairs) {
    subgroupBarrier();
    EACH(i, 4u) pieces[gl_SubgroupID * (AREA / 2u) + (own_line + i / 2u * BAND) * BAND + i % 2u * LINE_LANES + own_lane] = pairs[i];
    subgroupBarrier();
}

#define FILL(operand, pairs, order) \
    if (KNOWN_LAYOUT) { \
        [[unroll]] for (int i = 0; i < operand.length(); i++) operand[i] = unpackFloat2x16(pairs[i / 2 % 4])[i % 2]; \
    } else { \
        store_piece(pairs); \
        coopMatLoad(operand, pieces, gl_SubgroupID * (AREA / 2u), BAND, order); \
    }

MatrixA as_left(uvec4 pairs) {
    MatrixA operand;
    FILL(operand, pairs, ROW_MAJOR)
    return operand;
}

MatrixB as_right(uvec4 pairs) {
    MatrixB operand;
    FILL(operand, pairs, COLUMN_MAJOR)
    return operand;
}

Block next_blocks[2u * ACROSS], blocks[2u * ACROSS];
uvec4 inputs[4u * BANDS];
MatrixA left[2u * DOWN];

// NVIDIA's compiler may decline to unroll a long loop, and then keeps the arrays that it indexes in memory. So the
// functions below are called once for each index.
void fetch_line(uint i, uint block) {
    next_blocks[i] = fetch_block(min((group_index() * 2u * ACROSS + i) * BAND + own_line, cols - 1u), min(block, BLOCKS - 1u));
}

void fetch_weights(uint block) {
    fetch_line(0u, block);
    fetch_line(1u, block);
    if (ACROSS == 1u) return;
    fetch_line(2u * ACROSS - 2u, block);
    fetch_line(2u * ACROSS - 1u, block);
}

void prepare_left(uint i, uint eighth) {
    uvec4 upper = inputs[8u * i + eighth], lower = inputs[4u * min(2u * i + 1u, BANDS - 1u) + eighth];
    left[2u * i] = as_left(uvec4(upper.xy, lower.xy));
    left[2u * i + 1u] = as_left(uvec4(upper.zw, lower.zw));
}

void multiply_columns(uint j, uint eighth) {
    uvec4 upper = unpack_b(blocks[2u * j], eighth), lower = unpack_b(blocks[2u * j + 1u], eighth);
    MatrixB first = as_right(uvec4(upper.xy, lower.xy)), second = as_right(uvec4(upper.zw, lower.zw));
    EACH(i, DOWN) sums[i * ACROSS + j] = coopMatMulAdd(left[2u * i + 1u], second, coopMatMulAdd(left[2u * i], first, sums[i * ACROSS + j]));
}

void multiply_eighth(uint eighth) {
    prepare_left(0u, eighth);
    if (DOWN > 1u) prepare_left(DOWN - 1u, eighth);
    multiply_columns(0u, eighth);
    if (ACROSS > 1u) multiply_columns(ACROSS - 1u, eighth);
}

void multiply() {
    [[dont_unroll]] for (uint start = 0u; start < BLOCKS; start += STEP) {
        uint block = start + gl_SubgroupID * LINE_LANES + own_lane;
        EACH(i, 4u * BANDS) {
            uvec4 halves = fetch_a(0u, min(i / 4u * BAND + own_line, rows - 1u), 32u * min(block, BLOCKS - 1u) + i % 4u * 8u);
            inputs[i] = BLOCKS % STEP == 0u || block < BLOCKS ? halves : uvec4(0u);
        }
        EACH(i, 2u * ACROSS) blocks[i] = next_blocks[i];
        if (start + STEP < BLOCKS) fetch_weights(block + STEP);
        multiply_eighth(0u);
        multiply_eighth(1u);
        multiply_eighth(2u);
        multiply_eighth(3u);
    }
}

// x: dense halves [rows, depth], with few rows; packed, scales and table: w, of [cols, depth]; bias: [cols] or none.
// y = epilogue(x @ w.T + bias). Each weight is read once. A workgroup's subgroups share the depth, and a matrix must
// have eight elements for each lane of a subgroup.
void main() {
    own_line = gl_SubgroupInvocationID / LINE_LANES;
    own_lane = gl_SubgroupInvocationID % LINE_LANES;
    fetch_weights(gl_SubgroupID * LINE_LANES + own_lane);
    EACH(i, DOWN * ACROSS) sums[i] = MatrixSum(0.0);
    multiply();

    const uint QUADS = ACROSS * MATRIX / 4u;
    [[dont_unroll]] for (uint turn = 0u; turn < DOWN; turn++) {
        if (turn > 0u) barrier();
        EACH(i, DOWN) if (i == turn)
            EACH(j, ACROSS) coopMatStore(sums[i * ACROSS + j], partial_sums, gl_SubgroupID * MATRIX * QUADS + j * (MATRIX / 4u), QUADS, ROW_MAJOR);
        barrier();
        for (uint item = local_index(); item < MATRIX * QUADS; item += WORKGROUP) {
            uint row = turn * MATRIX + item / QUADS, col = 4u * (group_index() * QUADS + item % QUADS);
            if (row >= rows || col >= cols) continue;
            vec4 total = vec4(0.0);
            EACH(i, SUBGROUPS) total += partial_sums[i * MATRIX * QUADS + item];
            store_sums(0u, row, col, total);
        }
    }
}
