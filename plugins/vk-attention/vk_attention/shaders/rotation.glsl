// Reads a head of q, k or v, with the RMS norm and the rotary embedding that q and k may have.
// It needs math.glsl, the constant DIM, and the push constants `cosines`, `sines` and `gains`.
CONSTANT int COSINES_TYPE = NONE;
CONSTANT int SINES_TYPE = NONE;
CONSTANT int GAINS_TYPE = NONE;  // The norms' weights, [2, DIM]: those for q, then those for k.
CONSTANT float EPS = 0.0;
CONSTANT uint ROTATED = 0;  // Only this many leading elements of a head are rotated.
CONSTANT uint ANGLES = 1;  // The length of a row of the tables: either ROTATED, or one for each pair.
CONSTANT bool INTERLEAVED = false;
CONSTANT bool ALIGNED = false;  // Heads start at multiples of four elements, 4 divides DIM, and 8 divides ROTATED.
CONSTANT uint HEAD_LANES = 4;  // This many neighbouring lanes of a subgroup share a head.

// A quad is four neighbouring elements. Lane i holds the quads i, i + HEAD_LANES, and so on.
const uint OWN_QUADS = ((DIM + 3u) / 4u + HEAD_LANES - 1u) / HEAD_LANES;
const uint QUERY = 0u, KEY = 1u, VALUE = 2u;
vec4 own_quads[OWN_QUADS];

// Past the end of the head, the last elements repeat.
uvec4 places_of(uint quad) {
    return ALIGNED ? 4u * min(quad, DIM / 4u - 1u) + uvec4(0u, 1u, 2u, 3u) : min(4u * quad + uvec4(0u, 1u, 2u, 3u), DIM - 1u);
}

vec4 gather(uint64_t x, int type, uvec4 at, bool is_quad) {
    if (is_quad) return load_float4(x, type, at.x / 4u);
    return vec4(load_float(x, type, at.x), load_float(x, type, at.y), load_float(x, type, at.z), load_float(x, type, at.w));
}

vec4 gains_at(uint role, uvec4 at) { return GAINS_TYPE == NONE ? vec4(1.0) : gather(gains, GAINS_TYPE, role * DIM + at, ALIGNED); }

// `values` are the elements `at` of the head that starts at x[first], already multiplied by their gains.
vec4 rotate(vec4 values, uint64_t x, int type, uint first, uvec4 at, uint role, uint table_row) {
    const uint PAIRS = ROTATED / 2u;
    bvec4 turns = lessThan(at, uvec4(ROTATED));
    at = mix(uvec4(0u), at, turns);
    bvec4 is_second = INTERLEAVED ? equal(at % 2u, uvec4(1u)) : greaterThanEqual(at, uvec4(PAIRS));
    uvec4 other = INTERLEAVED ? at ^ 1u : mix(at + PAIRS, at - PAIRS, is_second);
    uvec4 angle = table_row * ANGLES + (ANGLES == ROTATED ? at : INTERLEAVED ? at / 2u : min(at, other));
    vec4 partners = INTERLEAVED ? values.yxwz : gather(x, type, first + other, ALIGNED) * gains_at(role, other);
    bool is_quad = ALIGNED && (ANGLES == ROTATED || !INTERLEAVED);
    vec4 turned = values * gather(cosines, COSINES_TYPE, angle, is_quad);
    return mix(values, turned + mix(-partners, partners, is_second) * gather(sines, SINES_TYPE, angle, is_quad), turns);
}

// Fills own_quads from the head that starts at x[first]. All the lanes of that head call it together.
// Rotating is linear, so the division by the root mean square can come last.
void load_head(uint64_t x, int type, uint first, uint role, uint table_row) {
    float squares = 0.0;
    [[unroll]] for (uint i = 0u; i < OWN_QUADS; i++) {
        uint quad = i * HEAD_LANES + gl_SubgroupInvocationID % HEAD_LANES;
        uvec4 at = places_of(quad);
        own_quads[i] = gather(x, type, first + at, ALIGNED);
        if (role == VALUE) continue;
        vec4 inside = mix(vec4(0.0), own_quads[i], lessThan(4u * quad + uvec4(0u, 1u, 2u, 3u), uvec4(DIM)));
        squares += dot(inside, inside);
        own_quads[i] *= gains_at(role, at);
        if (COSINES_TYPE != NONE) own_quads[i] = rotate(own_quads[i], x, type, first, at, role, table_row);
    }
    if (GAINS_TYPE == NONE || role == VALUE) return;
    [[unroll]] for (uint gap = 1u; gap < HEAD_LANES; gap *= 2u) squares += subgroupShuffleXor(squares, gap);
    [[unroll]] for (uint i = 0u; i < OWN_QUADS; i++) own_quads[i] *= safe_rsqrt(squares / float(DIM) + EPS);
}

uvec2 pack_quad(int type, vec4 x) {
    if (type == F16) return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
    return uvec2(bfloat_bits(x.x) | bfloat_bits(x.y) << 16, bfloat_bits(x.z) | bfloat_bits(x.w) << 16);
}

// As store_float4, but with the device's own conversion to halves where that rounds to nearest.
void store_quad(uint64_t y, int type, uint quad, vec4 x) {
    if (type == F32) store_float4(y, F32, quad, x);
    else AT_32x2(y, quad) = pack_quad(type, x);
}

// Stores own_quads as the head that starts at y[first].
void store_head(uint64_t y, int type, uint first) {
    [[unroll]] for (uint i = 0u; i < OWN_QUADS; i++) {
        uint at = 4u * (i * HEAD_LANES + gl_SubgroupInvocationID % HEAD_LANES);
        if (DIM % 4u == 0u && at < DIM) store_quad(y, type, (first + at) / 4u, own_quads[i]);
        if (DIM % 4u != 0u) [[unroll]] for (uint j = 0u; j < 4u; j++) if (at + j < DIM) store_float(y, type, first + at + j, own_quads[i][j]);
    }
}
