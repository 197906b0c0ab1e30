// Float functions that agree with PyTorch on every driver, at NaN, the infinities and far out in the tails.
#ifndef MATH_GLSL
#define MATH_GLSL
#extension GL_EXT_spirv_intrinsics : require

// SignedZeroInfNanPreserve for float32. Without it drivers fold x * 0 and x - x to 0, even where they are `precise`.
spirv_execution_mode(capabilities = [4466], 4461, 32);

float nan_min(float a, float b) { return is_nan(a) || is_nan(b) ? NAN : min(a, b); }
float nan_max(float a, float b) { return is_nan(a) || is_nan(b) ? NAN : max(a, b); }
float safe_rsqrt(float x) { return x == 0.0 ? with_sign_of(INFINITY, x) : x < 0.0 ? NAN : x == INFINITY ? 0.0 : inversesqrt(x); }

// Vulkan lets quotients and roots be a few ulps off, so 6 / 3 might round down to 1. This moves q, an estimate of
// a / b, to the nearest float by the exact remainder of the significands. `weight` is 2 for a root, where b is q.
float vk_nearest(float q, float a, float b, int weight) {
    uvec3 bits = floatBitsToUint(vec3(q, a, b)), exponents = (bits >> 23) & 0xFFu, digits = (bits & 0x7FFFFFu) | 0x800000u;
    int twice_rest = 2 * int((digits.y << ((exponents.y + 150u - exponents.x - exponents.z) & 31u)) - digits.x * digits.z);
    int ulp = weight * int(digits.z), size = abs(twice_rest);
    int steps = sign(twice_rest) * (int(size > ulp) + int(size > 3 * ulp) + int(size > 5 * ulp));
    return all(lessThan(exponents - 2u, uvec3(252u))) ? uintBitsToFloat(bits.x + uint(steps)) : q;
}

float safe_sqrt(float x) { return x < 0.0 ? NAN : vk_nearest(sqrt(x), x, sqrt(x), 2); }

// Vulkan promises a quotient only for divisors up to 2^126.
float safe_div(float a, float b) {
    precise float scale = abs(b) > 8e37 ? 0.25 : 1.0, q = (a * scale) / (b * scale);
    return b == 0.0 ? a * with_sign_of(INFINITY, b) : vk_nearest(q, a, b, 1);  // lavapipe folds a / 0 to NaN
}

float safe_exp(float x) {
    // Reducing the argument first keeps the relative error flat; the two factors reach the ends of the range.
    float bounded = clamp(x, -104.0, 89.0), n = roundEven(bounded * 1.44269504);
    precise float rest = (bounded - n * 0.693145752) - n * 1.42860677e-6;
    int low = int(n) >> 1, high = int(n) - low;
    precise float y = exp2(rest * 1.44269504) * intBitsToFloat((low + 127) << 23) * intBitsToFloat((high + 127) << 23);
    return is_nan(x) ? x : y;
}

float safe_expm1(float x) {
    float series = 1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040 + x / 40320));
    return abs(x) < 0.4 ? x + x * x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24 + x * series))) : safe_exp(x) - 1.0;
}

// log(1 + f) for f in [-0.3, 0.42], by the series of 2 atanh(f / (2 + f)).
float vk_log_near_one(float f) {
    float s = f / (2.0 + f), z = s * s;
    return 2.0 * s * (1.0 + z * (1.0 / 3 + z * (0.2 + z * (1.0 / 7 + z / 9))));
}

float safe_log(float x) {
    uint bits = floatBitsToUint(x);
    bool tiny = bits < 0x00800000u;
    if (tiny) bits = floatBitsToUint(float(bits));
    int exponent = int(bits - 0x3F3504F3u) >> 23;
    float near_one = uintBitsToFloat(bits - uint(exponent << 23));
    float y = float(exponent - (tiny ? 149 : 0)) * 0.693147181 + vk_log_near_one(near_one - 1.0);
    return (floatBitsToUint(x) << 1) == 0u ? -INFINITY : bits > 0x7F800000u ? NAN : x == INFINITY ? x : y;
}

float safe_log1p(float x) { return x > -0.29 && x < 0.41 ? vk_log_near_one(x) : safe_log(1.0 + x); }

float safe_tanh(float x) {
    float e = safe_expm1(-2.0 * abs(x));
    return with_sign_of(e / (e + 2.0), x);
}

float sigmoid(float x) {
    float e = safe_exp(-abs(x));
    return (x < 0.0 ? e : 1.0) / (1.0 + e);
}

// erfc(x) over exp(-x^2) for x >= 0, to a relative error near 1e-6: a fitted polynomial in 1 / (1 + x / 2).
float vk_scaled_erfc(float x) {
    float t = 1.0 / (1.0 + 0.5 * min(x, 11.0));
    float p = 0.282069407 + t * (0.282755818 + t * (0.239524027 + t * (0.221309347 + t * (-0.0858296127
        + t * (0.397766206 + t * (-0.641680067 + t * (0.407746749 + t * (-0.114320083 + t * 0.010658191))))))));
    return t * p;
}

float vk_erfc_positive(float x) { return vk_scaled_erfc(x) * safe_exp(-x * x); }

float erf(float x) {
    float z = x * x;
    float series = 1.0 + z * (-1.0 / 3 + z * (0.1 + z * (-1.0 / 42 + z * (1.0 / 216 - z / 1320))));
    return abs(x) < 0.5 ? 1.12837917 * x * series : with_sign_of(1.0 - vk_erfc_positive(abs(x)), x);
}

float gelu(float x) {
    // Squaring x already costs as much accuracy as safe_exp would save, and this is a large part of a product's epilogue.
    float tail = 0.5 * vk_scaled_erfc(abs(x) * 0.707106781) * exp2(x * x * -0.721347520);
    return x * (x < 0.0 ? tail : 1.0 - tail);
}

float safe_pow(float x, float y) {
    if (y == 0.0 || x == 1.0) return 1.0;
    if (is_nan(x) || is_nan(y)) return NAN;
    bool whole = y == floor(y), odd = whole && abs(y) < 16777216.0 && (int(y) & 1) != 0;
    if (x < 0.0 && is_finite(x) && !whole) return NAN;
    float size = abs(x) == 1.0 ? 1.0 : safe_exp(y * safe_log(abs(x)));
    if (whole && y > 0.0 && y < 64.0) {  // multiplying keeps whole results exact
        float base = abs(x);
        size = 1.0;
        [[unroll]] for (int bit = 0; bit < 6; bit++, base *= base) size *= ((int(y) >> bit) & 1) != 0 ? base : 1.0;
    }
    return odd ? with_sign_of(size, x) : size;
}

// C's fmod, exact: long division of the significands.
float safe_fmod(float a, float b) {
    uint x = floatBitsToUint(a) & 0x7FFFFFFFu, y = floatBitsToUint(b) & 0x7FFFFFFFu;
    if (!is_finite(a) || is_nan(b) || y == 0u) return NAN;
    if (x < y) return a;
    int exponent = max(int(y >> 23), 1), gap = max(int(x >> 23), 1) - exponent;
    uint divisor = (y & 0x7FFFFFu) | (y >= 0x800000u ? 0x800000u : 0u);
    uint rest = ((x & 0x7FFFFFu) | (x >= 0x800000u ? 0x800000u : 0u)) % divisor;
    for (; gap > 0; gap -= 8) rest = (rest << min(gap, 8)) % divisor;
    precise float size = float(rest) * (1.0 / 8388608.0) * intBitsToFloat(exponent << 23);
    return with_sign_of(size, a);
}

// Word i of the binary fraction of 1 / (2 pi), after 64 zero bits.
uint vk_turn_bits(uint i) {
    return i < 2u ? 0u : i == 2u ? 0x28BE60DBu : i == 3u ? 0x9391054Au : i == 4u ? 0x7F09D5F4u
        : i == 5u ? 0x7D4D3770u : i == 6u ? 0x36D8A566u : 0x4F10E410u;
}

// sin(|x| + quarters * pi / 2). The angle is reduced in integers, so it stays exact however large it is.
float vk_sine(float x, uint quarters) {
    uint bits = floatBitsToUint(x) & 0x7FFFFFFFu;
    float r = abs(x);
    if (r > 0.785) {
        uint first = (bits >> 23) - 86u, word = first >> 5, shift = first & 31u;
        uint64_t window = vk_join_words(vk_turn_bits(word + 1u), vk_turn_bits(word)) << shift;
        window |= uint64_t(vk_turn_bits(word + 2u)) >> (32u - shift);
        uint64_t turns = window * uint64_t((bits & 0x7FFFFFu) | 0x800000u);
        quarters += uint((turns + (1ul << 61)) >> 62);
        uvec2 rest = unpackUint2x32(turns << 2);
        r = (float(int(rest.y)) + float(rest.x) / 4294967296.0) * (1.57079633 / 4294967296.0);
    }
    float z = r * r;
    float sine = r + r * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z / 362880)));
    float cosine = 1.0 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z * (1.0 / 40320 - z / 3628800))));
    float y = (quarters & 1u) != 0u ? cosine : sine;
    return !is_finite(x) ? NAN : (quarters & 2u) != 0u ? -y : y;
}

float safe_sin(float x) { return vk_sine(x, (floatBitsToUint(x) >> 31) * 2u); }
float safe_cos(float x) { return vk_sine(x, 1u); }
#endif
