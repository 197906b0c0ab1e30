// A tiled float32 product for any device: sums[row, col] = sum over k of a[row, k] * b[col, k].
// Python's side is `tile(call, ...)`. Put TILE_PARAMS among the push constants, define these, include this file,
// and call multiply_tile() from main:
//   vec4 load_a(uint batch, uint row, uint k)   a[row, k : k + 4], zero past `depth`; row < rows, k < depth, 4 | k
//   vec4 load_b(uint batch, uint col, uint k)   likewise
//   void store_sums(uint batch, uint row, uint col, vec4 sums)   4 | col < cols; the rest may lie past `cols`
const uint TILE_ROWS = 64u, TILE_COLS = 64u, TILE_DEPTH = 16u;
#include "tiles_common.glsl"

shared vec4 a_tile[TILE_DEPTH / 4u][TILE_ROWS + 1u], b_tile[TILE_DEPTH / 4u][TILE_COLS + 1u];

void multiply_tile() {
    find_tile();
    uint t = gl_LocalInvocationID.x, line = t / 4u, quad = t % 4u, down = t / 16u, across = t % 16u;
    mat4 sums = mat4(0.0);
    for (uint start = depth_begin; start < depth_end; start += TILE_DEPTH) {
        uint k = start + 4u * quad;
        vec4 a = vec4(0.0), b = vec4(0.0);
        if (k < depth && tile_row + line < rows) a = load_a(tile_batch, tile_row + line, k);
        if (k < depth && tile_col + line < cols) b = load_b(tile_batch, tile_col + line, k);
        barrier();
        a_tile[quad][line] = a;
        b_tile[quad][line % 4u * 16u + line / 4u] = b;  // so that neighbouring threads read neighbouring banks
        barrier();
        if (tile_row + 4u * down >= rows) continue;
        [[unroll]] for (uint q = 0u; q < TILE_DEPTH / 4u; q++) {
            mat4 columns = mat4(b_tile[q][across], b_tile[q][across + 16u], b_tile[q][across + 32u], b_tile[q][across + 48u]);
            [[unroll]] for (uint i = 0u; i < 4u; i++) sums[i] += a_tile[q][4u * down + i] * columns;
        }
    }
    for (uint i = 0u; i < 4u; i++) {
        emit(4u * down + i, 4u * across, i == 0u ? sums[0] : i == 1u ? sums[1] : i == 2u ? sums[2] : sums[3]);
    }
    finish_tile();
}
