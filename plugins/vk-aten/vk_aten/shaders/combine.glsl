// Combines two numbers for a reduction, scan or scatter. A number is an int64, or a float32's bits if IS_REAL.
#include "math.glsl"
#include "order.glsl"

CONSTANT int OP = 0;
CONSTANT bool IS_REAL = true;
const int SUM = 0, PRODUCT = 1, MAXIMUM = 2, MINIMUM = 3, ANY = 4, LOG_SUM_EXP = 5, REPLACE = 6;
const bool PICKS = OP == MAXIMUM || OP == MINIMUM;

int64_t from_real(float x) { return int64_t(floatBitsToUint(x)); }
float to_real(int64_t x) { return uintBitsToFloat(uint(x)); }

int64_t load_number(uint64_t base, int type, uint i) {
    if (IS_REAL) return from_real(load_float(base, type, i));
    // Only ANY reads floats as integers, and it asks only whether they are zero.
    return IS_FLOAT(type) ? int64_t((floatBitsToUint(load_float(base, type, i)) << 1) != 0u) : load_int(base, type, i);
}

void store_number(uint64_t base, int type, uint i, int64_t x) {
    if (IS_REAL) store_float(base, type, i, to_real(x));
    else store_int(base, type, i, x);
}

int64_t identity() {
    if (OP == PRODUCT) return IS_REAL ? from_real(1.0) : 1l;
    if (OP == MAXIMUM || OP == LOG_SUM_EXP) return IS_REAL ? from_real(-INFINITY) : ~HIGHEST;
    if (OP == MINIMUM) return IS_REAL ? from_real(INFINITY) : HIGHEST;
    return 0l;
}

// Returns more for a number that OP prefers. NaN is preferred to all others.
int64_t merit(int64_t x) {
    if (!IS_REAL) return OP == MAXIMUM ? x : ~x;
    return int64_t(order_key(OP == MAXIMUM ? uint(x) : uint(x) ^ 0x80000000u));
}

int64_t combine(int64_t a, int64_t b) {
    if (OP == REPLACE) return b;
    if (OP == ANY) return int64_t((a | b) != 0l);
    if (PICKS) return merit(b) > merit(a) ? b : a;
    if (!IS_REAL) return OP == SUM ? a + b : a * b;
    float p = to_real(a), q = to_real(b);
    precise float result = OP == SUM ? p + q : p * q;
    if (OP == LOG_SUM_EXP) result = nan_max(p, q) + (is_finite(p) && is_finite(q) ? safe_log1p(safe_exp(-abs(p - q))) : 0.0);
    return from_real(result);
}
