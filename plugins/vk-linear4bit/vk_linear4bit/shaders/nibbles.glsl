// Unpacks the 4-bit format that packing.py describes.

// Gives the eight weights of a word as numbers from -8 to 7, in element order. Each nibble is put into the mantissa of
// a power of two, which is then subtracted. That avoids an integer cast.
void unpack_levels(uint word, out vec4 low, out vec4 high) {
    const uvec4 MASKS = uvec4(0xFu, 0xF0u, 0xF00u, 0xF000u);
    const vec4 UNITS = vec4(8388608.0, 524288.0, 32768.0, 2048.0);
    const uvec4 UNIT_BITS = uvec4(0x4B000000u, 0x49000000u, 0x47000000u, 0x45000000u);
    precise vec4 even = uintBitsToFloat((uvec4(word) & MASKS) | UNIT_BITS) - (UNITS + 8.0);
    precise vec4 odd = uintBitsToFloat((uvec4(word >> 16) & MASKS) | UNIT_BITS) - (UNITS + 8.0);
    low = vec4(even.x, odd.x, even.y, odd.y);
    high = vec4(even.z, odd.z, even.w, odd.w);
}
