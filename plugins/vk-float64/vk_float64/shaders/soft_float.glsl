// IEEE 754 binary64 in integer arithmetic, rounded to nearest with ties to even. A number is its 64 bits.
#define Double uint64_t
const Double SIGN = 1ul << 63, D_INFINITY = 0x7FFul << 52, D_NAN = 0xFFFul << 51, D_ONE = 0x3FFul << 52;

// A finite number's size is digits * 2^exponent.
struct Unpacked { uint64_t digits; int exponent; };

int top_bit(uint64_t x) { return uint(x >> 32) != 0u ? findMSB(uint(x >> 32)) + 32 : findMSB(uint(x)); }
uint64_t sticky(bool is_inexact) { return is_inexact ? 1ul : 0ul; }

// The upper half of the 128-bit product.
uint64_t high_product(uint64_t a, uint64_t b) {
    const uint64_t LOW = 0xFFFFFFFFul;
    uint64_t one = (a >> 32) * (b & LOW) + ((a & LOW) * (b & LOW) >> 32), other = (a & LOW) * (b >> 32) + (one & LOW);
    return (a >> 32) * (b >> 32) + (one >> 32) + (other >> 32);
}

// The leading digit is bit 52, also for a subnormal number. x must not be zero.
Unpacked unpack(Double x) {
    int field = int(uint(x >> 52) & 0x7FFu);
    uint64_t digits = x & ((1ul << 52) - 1ul) | (field != 0 ? 1ul << 52 : 0ul);
    int shift = 52 - top_bit(digits);
    return Unpacked(digits << shift, max(field, 1) - 1075 - shift);
}

// The bits nearest to digits * 2^exponent in a format with `fraction` stored digits and this bias, without a sign.
// `digits` is at most 2^63. Where digits were dropped from it, its lowest bit must be set.
uint64_t round_to_format(uint64_t digits, int exponent, int fraction, int bias) {
    int lowest = 1 - bias - fraction, shift = max(top_bit(digits) - fraction, lowest - exponent), most = 2 * bias + 1;
    if (digits == 0ul || shift > 63) return 0ul;
    if (shift <= 0) digits <<= -shift;
    else digits = (digits + (1ul << (shift - 1)) - 1ul + ((digits >> shift) & 1ul)) >> shift;
    // The leading digit adds one to the exponent's field, and so does a carry out of the digits.
    uint64_t bits = (uint64_t(uint(min(exponent + shift - lowest, most))) << fraction) + digits;
    uint64_t infinity = uint64_t(uint(most)) << fraction;
    return bits < infinity ? bits : infinity;
}
Double pack(uint64_t digits, int exponent) { return round_to_format(digits, exponent, 52, 1023); }

Double from_integer(int64_t x) {
    uint64_t bits = uint64_t(x), negative = bits & SIGN;
    return negative | pack(negative != 0ul ? 0ul - bits : bits, 0);
}

Double from_float(uint bits) {
    uint field = (bits >> 23) & 0xFFu, digits = bits & 0x7FFFFFu;
    Double size = pack(uint64_t(field != 0u ? digits | 0x800000u : digits), int(max(field, 1u)) - 150);
    return uint64_t(bits >> 31) << 63 | (field != 0xFFu ? size : digits != 0u ? D_NAN : D_INFINITY);
}

uint to_float(Double x) {
    Double size = x & ~SIGN;
    uint negative = uint(x >> 63) << 31;
    if (size == 0ul || size > D_INFINITY) return size == 0ul ? negative : 0x7FC00000u;
    Unpacked parts = unpack(x);
    return negative | uint(round_to_format(parts.digits, parts.exponent, 23, 127));
}

Double add(Double a, Double b) {
    bool is_swapped = (a & ~SIGN) < (b & ~SIGN), is_difference = ((a ^ b) & SIGN) != 0ul;
    Double large = is_swapped ? b : a, small = is_swapped ? a : b;
    if ((large & ~SIGN) >= D_INFINITY) return large == (small ^ SIGN) ? D_NAN : large;
    if (large == (small ^ SIGN)) return 0ul;
    if ((small & ~SIGN) == 0ul) return large;
    Unpacked x = unpack(large), y = unpack(small);
    int gap = min(x.exponent - y.exponent, 63);
    uint64_t wide = y.digits << 9, aligned = wide >> gap | sticky(wide >> gap << gap != wide);
    return large & SIGN | pack(is_difference ? (x.digits << 9) - aligned : (x.digits << 9) + aligned, x.exponent - 9);
}

Double multiply(Double a, Double b) {
    Double negative = (a ^ b) & SIGN, one = a & ~SIGN, other = b & ~SIGN;
    bool has_zero = one == 0ul || other == 0ul, has_infinity = one == D_INFINITY || other == D_INFINITY;
    if (one > D_INFINITY || other > D_INFINITY || (has_zero && has_infinity)) return D_NAN;
    if (has_zero || has_infinity) return negative | (has_zero ? 0ul : D_INFINITY);
    Unpacked x = unpack(a), y = unpack(b);
    uint64_t p = x.digits << 10, q = y.digits << 11;
    return negative | pack(high_product(p, q) | sticky(p * q != 0ul), x.exponent + y.exponent + 43);
}

Double divide(Double a, Double b) {
    Double negative = (a ^ b) & SIGN, one = a & ~SIGN, other = b & ~SIGN;
    if (one > D_INFINITY || other > D_INFINITY || (one == other && (one == 0ul || one == D_INFINITY))) return D_NAN;
    if (one == D_INFINITY || other == 0ul) return negative | D_INFINITY;
    if (one == 0ul || other == D_INFINITY) return negative;
    Unpacked x = unpack(a), y = unpack(b);
    uint64_t quotient = 0ul, rest = x.digits;
    for (int i = 0; i < 57; i++) {
        bool fits = rest >= y.digits;
        quotient = quotient << 1 | sticky(fits);
        rest = (fits ? rest - y.digits : rest) << 1;
    }
    return negative | pack(quotient | sticky(rest != 0ul), x.exponent - y.exponent - 56);
}
