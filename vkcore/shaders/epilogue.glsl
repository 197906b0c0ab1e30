// Stores a kernel's result as a matrix y, through the formula fused into it.
// Python's side is `call.store_with_epilogue()`. Put EPILOGUE_PARAMS among the push constants, and include this
// file after them.
#include "formula.glsl"

CONSTANT int Y_TYPE = F32;
CONSTANT bool PAIRED = false;  // two neighbouring results make one element of y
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

// Four results from column `col`, a multiple of 4, of a product with `cols` columns before any pairing.
void store_results(uint row, uint col, uint cols, vec4 results) {
    const uint COUNT = PAIRED ? 2u : 4u;
    uint width = PAIRED ? cols / 2u : cols, first = PAIRED ? col / 2u : col;
    vec4 finished = vec4(0.0);
    [[unroll]] for (uint i = 0u; i < COUNT; i++) {
        vec3 operands = load_operands(row, min(first + i, width - 1u), width);
        finished[i] = apply_epilogue(results[PAIRED ? 2u * i : i], results[(2u * i + 1u) & 3u], operands);
    }
    if (!PAIRED && cols % 4u == 0u) {
        store_float4(y, Y_TYPE, (row * width + first) / 4u, finished);
    } else if (Y_TYPE == F16 && cols % 4u == 0u) {
        AT_32(y, (row * width + first) / 2u) = half_bits(finished.x) | half_bits(finished.y) << 16;
    } else {
        [[unroll]] for (uint i = 0u; i < COUNT; i++)
            if (first + i < width) store_float(y, Y_TYPE, row * width + first + i, finished[i]);
    }
}
