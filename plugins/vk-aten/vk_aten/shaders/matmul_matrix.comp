#version 460
#include "matrix_units.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t a; uint64_t b; uint64_t bias; EPILOGUE_PARAMS; TILE_PARAMS;
    uint a_batch; uint a_line; uint a_step; uint b_batch; uint b_line; uint b_step;
};
#include "epilogue.glsl"
CONSTANT bool SCALED_ROWS = false;  // The rows of a were divided by powers of two, to fit halves.
#define unscaled(sums, row) (SCALED_ROWS ? (sums) * row_scale(a, a_line, row) : (sums))
#include "matmul_operands.glsl"

// A line is the index of its first element, or of its first eight if it is read in vectors.
#define TILE_LINE uint
uint locate_a(uint batch, uint row) { return vk_pinned((batch * a_batch + row * a_line) / (A_VECTORS ? 8u : 1u)); }
uint locate_b(uint batch, uint col) { return vk_pinned((batch * b_batch + col * b_line) / (B_VECTORS ? 8u : 1u)); }

uvec4 fetch_line(uint64_t base, int type, bool vectors, uint line, uint step, uint k) {
    if (vectors) return load_half8(base, type, line + k / 8u);
    vec4 low = load_line(base, type, false, line, step, k), high = load_line(base, type, false, line, step, k + 4u);
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
}

uvec4 fetch_a(uint batch, uint line, uint k) { return fetch_line(a, A_TYPE, A_VECTORS, line, a_step, k); }
uvec4 fetch_b(uint batch, uint line, uint k) { return fetch_line(b, B_TYPE, B_VECTORS, line, b_step, k); }
#include "tiles_matrix.glsl"

// The product of matmul.comp, on matrix units, with the operands rounded to float16.
void main() { multiply_tile(); }
