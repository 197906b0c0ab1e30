// Runs an elementwise program held in specialization constants, which drivers fold into straight code.
// kernel/formula.py encodes it, with the opcodes of kernel/abi.py. Its registers hold 6 inputs, 8 numbers, and then
// the result of each step.
#ifndef FORMULA_GLSL
#define FORMULA_GLSL
#include "math.glsl"

CONSTANT uint STEP_COUNT = 0;
CONSTANT uint STEP_0 = 0; CONSTANT uint STEP_1 = 0; CONSTANT uint STEP_2 = 0; CONSTANT uint STEP_3 = 0;
CONSTANT uint STEP_4 = 0; CONSTANT uint STEP_5 = 0; CONSTANT uint STEP_6 = 0; CONSTANT uint STEP_7 = 0;
CONSTANT uint STEP_8 = 0; CONSTANT uint STEP_9 = 0; CONSTANT uint STEP_10 = 0; CONSTANT uint STEP_11 = 0;
CONSTANT uint STEP_12 = 0; CONSTANT uint STEP_13 = 0; CONSTANT uint STEP_14 = 0; CONSTANT uint STEP_15 = 0;
VK_NUMBER(NUMBER_0); VK_NUMBER(NUMBER_1);
VK_NUMBER(NUMBER_2); VK_NUMBER(NUMBER_3);
VK_NUMBER(NUMBER_4); VK_NUMBER(NUMBER_5);
VK_NUMBER(NUMBER_6); VK_NUMBER(NUMBER_7);
// A bit for each opcode in the program. It lets the runtime drop the other functions before the driver sees them.
CONSTANT uint VK_OPCODES = 0xFFFFFFFFu;
#define VK_USES(opcode) ((VK_OPCODES & (1u << (opcode - 1))) != 0u)

float vk_step(uint word, float a, float b, float c) {
    bool ordered = !is_nan(a) && !is_nan(b);
    precise float y = 0.0;  // without `precise`, drivers would replace x * 0 with 0
    switch (int(word & 0xFFu)) {
        case 1: y = a; break;
        case 2: y = uintBitsToFloat(floatBitsToUint(a) ^ 0x80000000u); break;
        case 3: y = abs(a); break;
        case 4: y = floor(a); break;
        case 5: y = ceil(a); break;
        case 6: y = trunc(a); break;
        case 7: if (VK_USES(7)) y = round_even(a); break;
        case 8: if (VK_USES(8)) y = safe_sqrt(a); break;
        case 9: if (VK_USES(9)) y = safe_rsqrt(a); break;
        case 10: if (VK_USES(10)) y = safe_exp(a); break;
        case 11: if (VK_USES(11)) y = safe_expm1(a); break;
        case 12: if (VK_USES(12)) y = safe_log(a); break;
        case 13: if (VK_USES(13)) y = safe_log1p(a); break;
        case 14: if (VK_USES(14)) y = safe_sin(a); break;
        case 15: if (VK_USES(15)) y = safe_cos(a); break;
        case 16: if (VK_USES(16)) y = safe_tanh(a); break;
        case 17: if (VK_USES(17)) y = sigmoid(a); break;
        case 18: if (VK_USES(18)) y = erf(a); break;
        case 19: if (VK_USES(19)) y = gelu(a); break;
        case 20: y = a + b; break;
        case 21: y = a - b; break;
        case 22: y = a * b; break;
        case 23: if (VK_USES(23)) y = safe_div(a, b); break;
        case 24: if (VK_USES(24)) y = nan_min(a, b); break;
        case 25: if (VK_USES(25)) y = nan_max(a, b); break;
        case 26: if (VK_USES(26)) y = safe_pow(a, b); break;
        case 27: if (VK_USES(27)) y = safe_fmod(a, b); break;
        case 28: y = float(ordered && a == b); break;
        case 29: y = float(!ordered || a != b); break;
        case 30: y = float(ordered && a < b); break;
        case 31: y = float(ordered && a <= b); break;
        case 32: y = (floatBitsToUint(a) << 1) != 0u ? b : c; break;
    }
    return round_to(int(word >> 8) & 3, y);
}

// Lavapipe 22 folds NaN * 0 to 0 whatever it is told, so a zero is computed from the grid's depth, which is always 1.
#define VK_HIDDEN(name) (VK_SLOT_##name == 0u ? uintBitsToFloat(gl_NumWorkGroups.z - 1u) : vk_read_number(table, VK_SLOT_##name))

// Steps are expanded, not looped over: only then does every driver fold them.
#define VK_STEP(i, word) \
    if (i < STEP_COUNT) r[14 + i] = y = vk_step(word, r[(word >> 10) & 31u], r[(word >> 15) & 31u], r[(word >> 20) & 31u]);

// With no steps, the result is x0.
#define run_formula(x0, x1, x2, x3, x4, x5) vk_run_formula(vk_status, x0, x1, x2, x3, x4, x5)

float vk_run_formula(uint64_t table, float x0, float x1, float x2, float x3, float x4, float x5) {
    float r[32], y = x0;
    r[0] = x0; r[1] = x1; r[2] = x2; r[3] = x3; r[4] = x4; r[5] = x5;
    r[6] = VK_HIDDEN(NUMBER_0); r[7] = VK_HIDDEN(NUMBER_1); r[8] = VK_HIDDEN(NUMBER_2); r[9] = VK_HIDDEN(NUMBER_3);
    r[10] = VK_HIDDEN(NUMBER_4); r[11] = VK_HIDDEN(NUMBER_5); r[12] = VK_HIDDEN(NUMBER_6); r[13] = VK_HIDDEN(NUMBER_7);
    VK_STEP(0, STEP_0) VK_STEP(1, STEP_1) VK_STEP(2, STEP_2) VK_STEP(3, STEP_3)
    VK_STEP(4, STEP_4) VK_STEP(5, STEP_5) VK_STEP(6, STEP_6) VK_STEP(7, STEP_7)
    VK_STEP(8, STEP_8) VK_STEP(9, STEP_9) VK_STEP(10, STEP_10) VK_STEP(11, STEP_11)
    VK_STEP(12, STEP_12) VK_STEP(13, STEP_13) VK_STEP(14, STEP_14) VK_STEP(15, STEP_15)
    return y;
}
#endif
