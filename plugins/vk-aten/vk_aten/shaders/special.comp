#version 460
#include "vkcore.glsl"
#include "math.glsl"
#include "operands.glsl"

layout(push_constant) uniform Params { VK_HEADER; OPERAND_PARAMS(float); };

const int ASIN = 0, ACOS = 1, ATAN = 2, SINH = 3, COSH = 4, ASINH = 5, ACOSH = 6, ATANH = 7, ERFC = 8, ERFINV = 9,
    LGAMMA = 10, DIGAMMA = 11, ERFCX = 12, NDTRI = 13, I0 = 14, I0E = 15, I1 = 16, I1E = 17,
    SIGNBIT = 18, ATAN2 = 19, COPYSIGN = 20, HYPOT = 21, ZETA = 22;
const float PI = 3.14159265, LN2 = 0.693147181;

bool is_negative(float x) { return floatBitsToInt(x) < 0; }

// This is atan2. It is written out because Vulkan allows the built-in one an error of 4096 ulps.
float angle(float rise, float run) {
    if (is_nan(rise) || is_nan(run)) return NAN;
    float low = min(abs(rise), abs(run)), high = max(abs(rise), abs(run));
    float ratio = low == 0.0 ? 0.0 : low == high ? 1.0 : safe_div(low, high);
    bool shifted = ratio > 0.41421356;
    float t = shifted ? (ratio - 1.0) / (ratio + 1.0) : ratio, series = 0.0;
    [[unroll]] for (int n = 17; n > 0; n -= 2) series = 1.0 / float(n) - t * t * series;
    float result = t * series + (shifted ? PI / 4 : 0.0);
    if (abs(rise) > abs(run)) result = PI / 2 - result;
    return with_sign_of(is_negative(run) ? PI - result : result, rise);
}

// Returns exp(x) / 2, which stays finite for slightly larger x than exp(x) does.
float half_exp(float x) {
    float root = safe_exp(0.5 * x);
    precise float result = (0.5 * root) * root;
    return result;
}

float erfc(float x) { return x < 0.5 ? 1.0 - erf(x) : vk_erfc_positive(x); }

// Returns exp(x^2) * erfc(x). For large x it uses the asymptotic series.
float erfcx(float x) {
    float w = 0.5 / (x * x), series = 1.0 - w * (1.0 - 3.0 * w * (1.0 - 5.0 * w * (1.0 - 7.0 * w * (1.0 - 9.0 * w))));
    return x > 5.0 ? safe_div(0.564189584 * series, x) : safe_exp(x * x) * erfc(x);
}

// Solves erf(root) = size, given tail = 1 - size. It uses Newton's method, on erf near zero and on log(erfc) elsewhere.
float inverse_erf(float size, float tail) {
    if (tail <= 0.0) return tail == 0.0 ? INFINITY : NAN;
    float target = safe_log(tail), root = size < 0.5 ? size * 0.886226925 : sqrt(-target);
    for (int i = 0; i < 6; i++) {
        float scaled = erfcx(root);
        float near = (size - erf(root)) * safe_exp(root * root), far = (safe_log(scaled) - root * root - target) * scaled;
        root += 0.886226925 * (size < 0.5 ? near : far);
    }
    return root;
}

float ndtri(float p) {
    precise float centred = 2.0 * p - 1.0, tail = 2.0 * min(p, 1.0 - p);
    return with_sign_of(1.41421356 * inverse_erf(abs(centred), tail), centred);
}

// exp(-x) times the modified Bessel function I of order 0 or 1, for x >= 0: its power series or its asymptotic one.
float scaled_bessel(float order, float x) {
    bool is_near = x < 10.0;
    float term = is_near && order > 0.0 ? 0.5 * x : 1.0, sum = term;
    for (float k = 1.0; k < (is_near ? 22.0 : 10.0); k += 1.0) {
        term *= is_near ? 0.25 * x * x / (k * (k + order)) : ((k - 0.5) * (k - 0.5) - order) * 0.5 / k / x;
        sum += term;
    }
    return sum * (is_near ? safe_exp(-x) : 0.398942280 * safe_rsqrt(x));
}

// Both gamma functions reflect negative arguments, step small ones up past 4, and then use Stirling's series.
float lgamma(float x) {
    if (!is_finite(x) || (x <= 0.0 && x == floor(x))) return INFINITY;
    if (x == 1.0 || x == 2.0) return 0.0;
    float z = abs(x), product = 1.0;
    for (; z < 4.0; z += 1.0) product *= z;
    float w = 1.0 / (z * z), series = (1.0 / 12 - w * (1.0 / 360 - w * (1.0 / 1260 - w / 1680))) / z;
    float result = (z - 0.5) * (safe_log(z) - 1.0) + 0.418938533 + series - safe_log(product);
    return x > 0.0 ? result : safe_log(PI / abs(safe_sin(PI * (x - roundEven(x))))) - safe_log(-x) - result;
}

float digamma(float x) {
    if (x <= 0.0 && x == floor(x)) return x == 0.0 ? -with_sign_of(INFINITY, x) : NAN;
    float z = x < 0.0 ? 1.0 - x : x, sum = 0.0, turn = PI * (x - roundEven(x));
    for (; z < 4.0; z += 1.0) sum += 1.0 / z;
    float w = 1.0 / (z * z), series = w * (1.0 / 12 - w * (1.0 / 120 - w * (1.0 / 252 - w / 240)));
    return safe_log(z) - 0.5 / z - series - sum - (x < 0.0 ? PI * safe_cos(turn) / safe_sin(turn) : 0.0);
}

// The Hurwitz zeta function, the sum of (q + k)^-s over k. It adds terms until eight past zero, and estimates the rest
// by the Euler-Maclaurin formula.
float zeta(float s, float q) {
    if (s == 1.0) return INFINITY;
    if (!(s > 1.0) || is_nan(q)) return NAN;
    if (q <= 0.0 && (q == floor(q) || s != floor(s))) return q == floor(q) ? INFINITY : NAN;
    // For a negative q the sum is split into three short ones: upwards and downwards from q's fractional part, minus
    // the terms that lie below q.
    float fraction = q - floor(q), sign = mod(s, 2.0) == 0.0 ? 1.0 : -1.0, result = 0.0;
    vec3 starts = vec3(q < 0.0 ? fraction : q, 1.0 - fraction, 1.0 - q), weights = vec3(1.0, sign, -sign);
    for (int part = 0; part < (q < 0.0 ? 3 : 1); part++) {
        float z = starts[part], sum = 0.0, term = 0.0;
        for (int k = 0; k <= 8; k++, z += float(k <= 8)) {
            sum += term;
            term = safe_pow(z, -s);
        }
        float w = 1.0 / (z * z), series = 1.0 / 12 - (s + 1.0) * (s + 2.0) * w * (1.0 / 720 - (s + 3.0) * (s + 4.0) * w / 30240);
        result += weights[part] * (sum + safe_pow(z, 1.0 - s) / (s - 1.0) + (term == 0.0 ? 0.0 : term * (0.5 + s / z * series)));
    }
    return result;
}

float hypot(float p, float q) {
    if (abs(p) == INFINITY || abs(q) == INFINITY) return INFINITY;
    float high = nan_max(abs(p), abs(q)), ratio = safe_div(min(abs(p), abs(q)), high);
    return high == 0.0 ? 0.0 : high * sqrt(1.0 + ratio * ratio);
}

float compute(float p, float q) {
    if (OP < SIGNBIT && is_nan(p)) return NAN;
    precise float size = abs(p), below = 1.0 - size, above = 1.0 + size, excess = p - 1.0;
    switch (OP) {
        case ASIN: return angle(p, safe_sqrt(below * above));
        case ACOS: return angle(safe_sqrt(below * above), p);
        case ATAN: return angle(p, 1.0);
        case SINH: return with_sign_of(size > 10.0 ? half_exp(size) : 0.5 * (safe_expm1(size) - safe_expm1(-size)), p);
        case COSH: return half_exp(size) + half_exp(-size);
        case ASINH: return with_sign_of(size > 1e4 ? safe_log(size) + LN2 : safe_log1p(size + p * p / (1.0 + sqrt(1.0 + p * p))), p);
        case ACOSH: return p < 1.0 ? NAN : p > 1e4 ? safe_log(p) + LN2 : safe_log1p(excess + sqrt(excess * above));
        case ATANH: return size > 1.0 ? NAN : with_sign_of(0.5 * safe_log1p(2.0 * size / below), p);
        case ERFC: return erfc(p);
        case ERFINV: return with_sign_of(inverse_erf(size, below), p);
        case LGAMMA: return lgamma(p);
        case DIGAMMA: return digamma(p);
        case ERFCX: return erfcx(p);
        case NDTRI: return ndtri(p);
        case I0: return safe_exp(size) * scaled_bessel(0.0, size);
        case I0E: return scaled_bessel(0.0, size);
        case I1: return with_sign_of(safe_exp(size) * scaled_bessel(1.0, size), p);
        case I1E: return with_sign_of(scaled_bessel(1.0, size), p);
        case SIGNBIT: return float(is_negative(p));
        case ATAN2: return angle(p, q);
        case ZETA: return zeta(p, q);
        case COPYSIGN: return with_sign_of(p, q);
    }
    return hypot(p, q);
}

// y, a, b: `count` elements of one shape, with any strides and types. y = OP(a, b), in float32.
void main() {
    uint i = thread_index();
    if (i < count) store_float(y, Y_TYPE, walk_offset(0, i), compute(LOAD_A(load_float, i), LOAD_B(load_float, i)));
}
