// Spatial axes and sliding windows. There are always three axes, of which the last AXES are real and the rest of size 1.
// The push constants are in_0 to in_2 and out_0 to out_2. Python's side is geometry.py.
#define INPUT_SIZE uvec3(AXES > 2u ? in_0 : 1u, AXES > 1u ? in_1 : 1u, in_2)
#define RESULT_SIZE uvec3(AXES > 2u ? out_0 : 1u, AXES > 1u ? out_1 : 1u, out_2)

CONSTANT uint AXES = 2;
CONSTANT uint KERNEL_0 = 1; CONSTANT uint KERNEL_1 = 1; CONSTANT uint KERNEL_2 = 1;
CONSTANT uint STRIDE_0 = 1; CONSTANT uint STRIDE_1 = 1; CONSTANT uint STRIDE_2 = 1;
CONSTANT uint PADDING_0 = 0; CONSTANT uint PADDING_1 = 0; CONSTANT uint PADDING_2 = 0;
CONSTANT uint DILATION_0 = 1; CONSTANT uint DILATION_1 = 1; CONSTANT uint DILATION_2 = 1;
#define KERNEL uvec3(KERNEL_0, KERNEL_1, KERNEL_2)
#define STRIDE uvec3(STRIDE_0, STRIDE_1, STRIDE_2)
#define PADDING uvec3(PADDING_0, PADDING_1, PADDING_2)
#define DILATION uvec3(DILATION_0, DILATION_1, DILATION_2)

uint volume(uvec3 size) { return size.x * size.y * size.z; }
// This divides axis by axis, because NVIDIA's driver gives wrong results when whole vectors of specialization
// constants are divided.
uvec3 quotients(uvec3 a, uvec3 b) { return uvec3(a.x / b.x, a.y / b.y, a.z / b.z); }
uvec3 remainders(uvec3 a, uvec3 b) { return uvec3(a.x % b.x, a.y % b.y, a.z % b.z); }
uvec3 quotients_up(uvec3 a, uvec3 b) { return quotients(a + b - 1u, b); }
uint flat_index(uvec3 at, uvec3 size) { return (at.x * size.y + at.y) * size.z + at.z; }

// Dividing by a size costs a few multiplications, once its reciprocal is known.
#define reciprocal(divisor) (0xFFFFFFFFu / max(divisor, 1u))
uvec2 divide(uint n, uint divisor, uint inverse) {  // Returns the quotient and the remainder.
    uint quotient, low;
    umulExtended(n, inverse, quotient, low);
    uint rest = n - quotient * divisor;
    return rest >= divisor ? uvec2(quotient + 1u, rest - divisor) : uvec2(quotient, rest);
}

// Undoes flat_index. It returns the position in xyz, and in w the number of whole volumes that come before it.
uvec4 unflatten(uint i, uvec3 size, uvec3 inverse) {
    uvec2 z = divide(i, size.z, inverse.z);
    uvec2 y = AXES > 1u ? divide(z.x, size.y, inverse.y) : uvec2(z.x, 0u);
    uvec2 x = AXES > 2u ? divide(y.x, size.x, inverse.x) : uvec2(y.x, 0u);
    return uvec4(x.y, y.y, z.y, x.x);
}

// The same for a size that is a constant, by which the driver divides cheaply.
uvec3 unflatten_fixed(uint i, uvec3 size) { return uvec3(i / (size.y * size.z), i / size.z % size.y, i % size.z); }

// An interpolation reads `taps` inputs along each axis. This returns the offset of input number `tap` from the last
// input position that is not past the sample.
ivec3 neighbour(uint tap, uint taps) {
    uvec3 at = unflatten_fixed(tap, uvec3(taps));
    int back = int(taps - 1u) / 2;
    return ivec3(AXES > 2u ? int(at.x) - back : 0, AXES > 1u ? int(at.y) - back : 0, int(at.z) - back);
}
uint neighbour_count(uint taps) { return taps * (AXES > 1u ? taps : 1u) * (AXES > 2u ? taps : 1u); }

// The input position that kernel position `tap` brings to output position `at`, and whether there is one.
// Positions before the start wrap round to past the end.
bool find_source(bool transposed, uvec3 at, uvec3 tap, uvec3 size, out uvec3 source) {
    uvec3 spread = at + PADDING - tap * DILATION;
    source = transposed ? quotients(spread, STRIDE) : at * STRIDE + tap * DILATION - PADDING;
    bool is_hit = !transposed || (source * STRIDE == spread && all(greaterThanEqual(at + PADDING, tap * DILATION)));
    return is_hit && all(lessThan(source, size));
}
