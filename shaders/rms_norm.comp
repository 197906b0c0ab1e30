#version 460
#include "vkcore.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; EPILOGUE_PARAMS; uint64_t x; uint64_t weight; uint width; uint row_step; float eps;
};
#include "epilogue.glsl"
CONSTANT int X_TYPE = F32;
CONSTANT int WEIGHT_TYPE = NONE;
CONSTANT uint HELD = 1;  // A thread keeps this many groups of four elements in registers, and reads any others twice.
CONSTANT bool IS_LONG = false;

// Four elements from column `col` of the row that starts at base[first], and zeros past its end.
vec4 load_quad(uint64_t base, int type, uint first, uint col) {
    if (type == NONE) return vec4(1.0);
    vec4 values;
    if (WHOLE_QUADS) values = read_float4(base, type, (first + min(col, width - 4u)) / 4u);
    else [[unroll]] for (uint i = 0u; i < 4u; i++) values[i] = load_float(base, type, first + min(col + i, width - 1u));
    return mix(vec4(0.0), values, lessThan(col + uvec4(0u, 1u, 2u, 3u), uvec4(width)));
}

// x: floats [rows, width], whose rows lie `row_step` apart; weight: [width], or none.
// y = epilogue(x / sqrt(mean(x^2) + eps) * weight). One workgroup a row.
void main() {
    const uint STEP = 4u * WORKGROUP;
    uint row = group_index(), first = row * row_step, own = 4u * gl_LocalInvocationID.x;
    vec4 held[HELD], gains[HELD];
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        held[i] = load_quad(x, X_TYPE, first, own + i * STEP);
        gains[i] = load_quad(weight, WEIGHT_TYPE, 0u, own + i * STEP);
    }
    float squares = 0.0;
    [[unroll]] for (uint i = 0u; i < HELD; i++) squares += dot(held[i], held[i]);
    for (uint col = own + HELD * STEP; col < width; col += STEP) {
        vec4 values = load_quad(x, X_TYPE, first, col);
        squares += dot(values, values);
    }
    float scale = safe_rsqrt(group_sum(squares) / float(width) + eps);
    [[unroll]] for (uint i = 0u; i < HELD; i++)
        if (own + i * STEP < width) store_results(row, own + i * STEP, width, held[i] * scale * gains[i]);
    for (uint col = own + HELD * STEP; col < width; col += STEP)
        store_results(row, col, width, load_quad(x, X_TYPE, first, col) * scale * load_quad(weight, WEIGHT_TYPE, 0u, col));
    if (IS_LONG && loops_were_cut()) raise_fault(width);
}
