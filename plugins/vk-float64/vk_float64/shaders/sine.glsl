// Sines of soft_float.glsl's numbers, at any size.

// The binary fraction of 1 / (2 pi), after 64 zero bits.
const uint64_t TURN_BITS[20] = {
    0x0000000000000000ul, 0x28BE60DB9391054Aul, 0x7F09D5F47D4D3770ul, 0x36D8A5664F10E410ul, 0x7F9458EAF7AEF158ul,
    0x6DC91B8E909374B8ul, 0x01924BBA82746487ul, 0x3F877AC72C4A69CFul, 0xBA208D7D4BAED121ul, 0x3A671C09AD17DF90ul,
    0x4E64758E60D4CE7Dul, 0x272117E2EF7E4A0Eul, 0xC7FE25FFF7816603ul, 0xFBCBC462D6829B47ul, 0xDB4D9FB3C9F2C26Dul,
    0xD3D18FD9A797FA8Bul, 0x5D49EEB1FAF97C5Eul, 0xCF41CE7DE294A4BAul, 0x9AFED7EC47E35742ul, 0x1580CC11BF1EDAEAul
};
// Taylor's coefficients of the cosine and the sine in turn: (-1)^(k / 2) / k!, for k from 2 to 19.
const Double TAYLOR[18] = {
    0xBFE0000000000000ul, 0xBFC5555555555555ul, 0x3FA5555555555555ul, 0x3F81111111111111ul, 0xBF56C16C16C16C17ul,
    0xBF2A01A01A01A01Aul, 0x3EFA01A01A01A01Aul, 0x3EC71DE3A556C734ul, 0xBE927E4FB7789F5Cul, 0xBE5AE64567F544E4ul,
    0x3E21EED8EFF8D898ul, 0x3DE6124613A86D09ul, 0xBDA93974A8C07C9Dul, 0xBD6AE7F3E733B81Ful, 0x3D2AE7F3E733B81Ful,
    0x3CE952C77030AD4Aul, 0xBCA6827863B97D97ul, 0xBC62F49B46814157ul
};
const uint64_t HALF_PI = 0x6487ED5110B4611Aul;  // times 2^62
const Double QUARTER_PI = 0x3FE921FB54442D18ul;

uint64_t turn_word(int first) {
    int word = first >> 6, shift = first & 63;
    return TURN_BITS[word] << shift | TURN_BITS[word + 1] >> 1 >> (63 - shift);
}

// What is left of a positive x beside the nearest multiple of pi / 2, which is added to `quarters`.
// The fraction of a turn is found to 128 bits, since a double can lie within 2^-61 of such a multiple.
Double reduce(Double x, inout uint quarters) {
    Unpacked parts = unpack(x);
    uint64_t first = turn_word(parts.exponent + 64), second = turn_word(parts.exponent + 128);
    uint64_t carried = high_product(parts.digits, turn_word(parts.exponent + 192)), low = parts.digits * second + carried;
    uint64_t high = parts.digits * first + high_product(parts.digits, second) + sticky(low < carried);
    quarters += uint((high + (1ul << 61)) >> 62);
    high = high << 2 | low >> 62;
    low <<= 2;
    Double negative = high & SIGN;
    if (negative != 0ul) {
        high = ~high;
        low = ~low;
    }
    int shift = min(63 - top_bit(high), 63);
    return negative | pack(high_product(high << shift | low >> 1 >> (63 - shift), HALF_PI), -62 - shift);
}

// sin(|x| + quarters * pi / 2)
Double sine(Double x, uint quarters) {
    Double angle = x & ~SIGN;
    if (angle >= D_INFINITY) return D_NAN;
    if (angle > QUARTER_PI) angle = reduce(angle, quarters);
    bool is_cosine = (quarters & 1u) != 0u;
    Double square = multiply(angle, angle), sum = 0ul, leading = is_cosine ? D_ONE : angle;
    [[dont_unroll]] for (int k = is_cosine ? 16 : 17; k >= 0; k -= 2) sum = multiply(add(sum, TAYLOR[k]), square);
    return add(leading, multiply(leading, sum)) ^ ((quarters & 2u) != 0u ? SIGN : 0ul);
}
