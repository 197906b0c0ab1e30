// Reads rows of complex numbers, and makes roots of unity. Python's side is `_Signal.part`. The push constants are
// `real`, `imag`, `walk`, `size`, `real_step` and `imag_step`. The walk covers the rows.
CONSTANT int REAL_TYPE = F32;
CONSTANT int IMAG_TYPE = F32;  // NONE for a real signal
CONSTANT bool IS_HALF = false;  // If true, a row is stored up to its middle, and the rest mirrors that, conjugated.

vec2 load_signal(uint row, uint i) {
    bool is_mirrored = IS_HALF && 2u * i > size, is_real = IS_HALF && (i == 0u || 2u * i == size);
    uint at = is_mirrored ? size - i : i;
    vec2 z = vec2(load_float(real, REAL_TYPE, walk_offset(0u, row) + at * real_step), 0.0);
    if (IMAG_TYPE != NONE && !is_real) z.y = load_float(imag, IMAG_TYPE, walk_offset(1u, row) + at * imag_step);
    return is_mirrored ? vec2(z.x, -z.y) : z;
}

vec2 times(vec2 a, vec2 b) { return vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }

// exp(direction * 2 pi i k / n), for k < n. Whole quarter turns come off in integers, so a large n costs no accuracy.
vec2 root_of_unity(uint k, uint n, float direction) {
    uint quarters = uint(4.0 * float(k) / float(n) + 0.5);
    float angle = 1.57079633 * safe_div(float(int(4u * k - quarters * n)), float(n));
    vec2 z = vec2(safe_cos(angle), safe_sin(angle));
    if ((quarters & 1u) != 0u) z = vec2(-z.y, z.x);
    if ((quarters & 2u) != 0u) z = -z;
    return vec2(z.x, direction * z.y);
}
