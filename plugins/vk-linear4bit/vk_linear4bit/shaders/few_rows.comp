#version 460
#include "matrix_units.glsl"
#define SIZE_PARAMS uint rows; uint cols
#include "matmul_params.glsl"
#include "lanes.glsl"

CONSTANT uint BANDS = 1;  // x has at most this many bands of MATRIX / 2 rows: 1, 2 or 4.
CONSTANT uint ACROSS = 1;  // A workgroup computes this many matrices of columns: 1 or 2.

const uint DOWN = (BANDS + 1u) / 2u, SUBGROUPS = WORKGROUP / SUBGROUP, STEP = SUBGROUPS * LINE_LANES;
#define EACH(i, count) [[unroll]] for (uint i = 0u; i < (count); i++)

shared vec4 partial_sums[SUBGROUPS * ACROSS * MATRIX * MATRIX / 4u];
MatrixSum sums[DOWN * ACROSS];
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
// y = epilogue(x @ w.T + bias). Each weight is read once. A workgroup's subgroups share the depth.
void main() {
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
