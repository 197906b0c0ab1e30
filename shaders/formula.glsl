// Runs an elementwise program held in specialization constants, which drivers fold into straight code.
// kernel/formula.py encodes it. Registers: 6 inputs, 8 numbers, then one for each step.
#ifndef FORMULA_GLSL
#define FORMULA_GLSL
#include "math.glsl"

CONSTANT uint STEP_COUNT = 0;
CONSTANT uint STEP_0 = 0; CONSTANT uint STEP_1 = 0; CONSTANT uint STEP_2 = 0; CONSTANT uint STEP_3 = 0;
CONSTANT uint STEP_4 = 0; CONSTANT uint STEP_5 = 0; CONSTANT uint STEP_6 = 0; CONSTANT uint STEP_7 = 0;
CONSTANT uint STEP_8 = 0; CONSTANT uint STEP_9 = 0; CONSTANT uint STEP_10 = 0; CONSTANT uint STEP_11 = 0;
CONSTANT uint STEP_12 = 0; CONSTANT uint STEP_13 = 0; CONSTANT uint STEP_14 = 0; CONSTANT uint STEP_15 = 0;
CONSTANT float NUMBER_0 = 0.0; CONSTANT float NUMBER_1 = 0.0;
CONSTANT float NUMBER_2 = 0.0; CONSTANT float NUMBER_3 = 0.0;
CONSTANT float NUMBER_4 = 0.0; CONSTANT float NUMBER_5 = 0.0;
CONSTANT float NUMBER_6 = 0.0; CONSTANT float NUMBER_7 = 0.0;

float vk_step(uint word, float a, float b, float c) {
    bool ordered = !is_nan(a) && !is_nan(b);
    precise float y = 0.0;  // or drivers would take x * 0 for 0
    switch (int(word & 0xFFu)) {
        case 1: y = a; break;
        case 2: y = uintBitsToFloat(floatBitsToUint(a) ^ 0x80000000u); break;
        case 3: y = abs(a); break;
        case 4: y = floor(a); break;
        case 5: y = ceil(a); break;
        case 6: y = trunc(a); break;
        case 7: y = round_even(a); break;
        case 8: y = safe_sqrt(a); break;
        case 9: y = safe_rsqrt(a); break;
        case 10: y = safe_exp(a); break;
        case 11: y = safe_expm1(a); break;
        case 12: y = safe_log(a); break;
        case 13: y = safe_log1p(a); break;
        case 14: y = safe_sin(a); break;
        case 15: y = safe_cos(a); break;
        case 16: y = safe_tanh(a); break;
        case 17: y = sigmoid(a); break;
        case 18: y = erf(a); break;
        case 19: y = gelu(a); break;
        case 20: y = a + b; break;
        case 21: y = a - b; break;
        case 22: y = a * b; break;
        case 23: y = safe_div(a, b); break;
        case 24: y = nan_min(a, b); break;
        case 25: y = nan_max(a, b); break;
        case 26: y = safe_pow(a, b); break;
        case 27: y = safe_fmod(a, b); break;
        case 28: y = float(ordered && a == b); break;
        case 29: y = float(!ordered || a != b); break;
        case 30: y = float(ordered && a < b); break;
        case 31: y = float(ordered && a <= b); break;
        case 32: y = (floatBitsToUint(a) << 1) != 0u ? b : c; break;
    }
    return round_to(int(word >> 8) & 3, y);
}

// A zero is hidden from the compiler, since lavapipe 22 folds NaN * 0 to 0 whatever it is told. Grids have one layer.
float vk_number(float x) { return x == 0.0 ? uintBitsToFloat(floatBitsToUint(x) | (gl_NumWorkGroups.z - 1u)) : x; }

// Steps are expanded, not looped over: only then does every driver fold them.
#define VK_STEP(i, word) \
    if (i < STEP_COUNT) r[14 + i] = y = vk_step(word, r[(word >> 10) & 31u], r[(word >> 15) & 31u], r[(word >> 20) & 31u]);

// With no steps, the result is x0.
float run_formula(float x0, float x1, float x2, float x3, float x4, float x5) {
    float r[32], y = x0;
    r[0] = x0; r[1] = x1; r[2] = x2; r[3] = x3; r[4] = x4; r[5] = x5;
    r[6] = vk_number(NUMBER_0); r[7] = vk_number(NUMBER_1); r[8] = vk_number(NUMBER_2); r[9] = vk_number(NUMBER_3);
    r[10] = vk_number(NUMBER_4); r[11] = vk_number(NUMBER_5); r[12] = vk_number(NUMBER_6); r[13] = vk_number(NUMBER_7);
    VK_STEP(0, STEP_0) VK_STEP(1, STEP_1) VK_STEP(2, STEP_2) VK_STEP(3, STEP_3)
    VK_STEP(4, STEP_4) VK_STEP(5, STEP_5) VK_STEP(6, STEP_6) VK_STEP(7, STEP_7)
    VK_STEP(8, STEP_8) VK_STEP(9, STEP_9) VK_STEP(10, STEP_10) VK_STEP(11, STEP_11)
    VK_STEP(12, STEP_12) VK_STEP(13, STEP_13) VK_STEP(14, STEP_14) VK_STEP(15, STEP_15)
    return y;
}
#endif
