// Stores a kernel's result as a matrix y, through the formula fused into it.
// Python's side is `call.store_with_epilogue()`. Put EPILOGUE_PARAMS among the push constants, and include this
// file after them.
#include "formula.glsl"
#include "readonly.glsl"

CONSTANT int Y_TYPE = F32;
CONSTANT bool PAIRED = false;  // two neighbouring results make one element of y
CONSTANT bool WHOLE_QUADS = false;  // y's width is a multiple of four
CONSTANT int OPERAND0_TYPE = NONE; CONSTANT int OPERAND1_TYPE = NONE; CONSTANT int OPERAND2_TYPE = NONE;
// Along which axes of y an operand varies: 2 for rows, plus 1 for columns.
CONSTANT uint OPERAND0_AXES = 0; CONSTANT uint OPERAND1_AXES = 0; CONSTANT uint OPERAND2_AXES = 0;

float vk_operand(uint64_t base, int type, uint axes, uint row, uint col, uint width) {
    if (type == NONE) return 0.0;
    return load_float(base, type, axes == 3u ? row * width + col : axes == 2u ? row : axes == 1u ? col : 0u);
}

// The formula's other inputs at y[row, col], where y is `width` wide. Loading them early hides their latency.
vec3 load_operands(uint row, uint col, uint width) {
    return vec3(
        vk_operand(operand0, OPERAND0_TYPE, OPERAND0_AXES, row, col, width),
        vk_operand(operand1, OPERAND1_TYPE, OPERAND1_AXES, row, col, width),
        vk_operand(operand2, OPERAND2_TYPE, OPERAND2_AXES, row, col, width));
}

// `second` counts only if PAIRED.
float apply_epilogue(float first, float second, vec3 operands) {
    return run_formula(first, second, operands.x, operands.y, operands.z, 0.0);
}

void store_result(uint row, uint col, uint width, float first, float second) {
    store_float(y, Y_TYPE, row * width + col, apply_epilogue(first, second, load_operands(row, col, width)));
}

// An operand at up to four columns from `col`. With whole quads and no pairing, `col` is a multiple of four.
vec4 vk_operands(uint64_t base, int type, uint axes, uint row, uint col, uint width) {
    if (type == NONE || (axes & 1u) == 0u) return vec4(vk_operand(base, type, axes, row, col, width));
    if (WHOLE_QUADS && !PAIRED && IS_FLOAT(type)) return read_float4(base, type, ((axes == 3u ? row * width : 0u) + col) / 4u);
    vec4 values = vec4(0.0);
    [[unroll]] for (uint i = 0u; i < (PAIRED ? 2u : 4u); i++) values[i] = vk_operand(base, type, axes, row, min(col + i, width - 1u), width);
    return values;
}

// Four results from column `col`, a multiple of 4, of a product with `cols` columns before any pairing.
void store_results(uint row, uint col, uint cols, vec4 results) {
    const uint COUNT = PAIRED ? 2u : 4u;
    uint width = PAIRED ? cols / 2u : cols, first = PAIRED ? col / 2u : col, at = row * width + first;
    vec4 a = vk_operands(operand0, OPERAND0_TYPE, OPERAND0_AXES, row, first, width);
    vec4 b = vk_operands(operand1, OPERAND1_TYPE, OPERAND1_AXES, row, first, width);
    vec4 c = vk_operands(operand2, OPERAND2_TYPE, OPERAND2_AXES, row, first, width);
    vec4 finished = vec4(0.0);
    [[unroll]] for (uint i = 0u; i < COUNT; i++)
        finished[i] = apply_epilogue(results[PAIRED ? 2u * i : i], results[(2u * i + 1u) & 3u], vec3(a[i], b[i], c[i]));
    if (WHOLE_QUADS && Y_TYPE == F16 && PAIRED) AT_32(y, at / 2u) = packHalf2x16(finished.xy);
    else if (WHOLE_QUADS && Y_TYPE == F16) AT_32x2(y, at / 4u) = uvec2(packHalf2x16(finished.xy), packHalf2x16(finished.zw));
    else if (WHOLE_QUADS && !PAIRED) store_float4(y, Y_TYPE, at / 4u, finished);
    else [[dont_unroll]] for (uint i = 0u; i < COUNT && first + i < width; i++) store_float(y, Y_TYPE, at + i, finished[i]);
}
