#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t a; uint64_t y; uint64_t atol; uint64_t rtol; uint64_t walk; uint rows; uint cols;
};
#include "held_matrix.glsl"
CONSTANT bool INVERTS = false;

const uint MOST_SWEEPS = 20u;
const float TOLERANCE = 5e-7;  // Two columns count as orthogonal if their cosine is below this.
const float NEGLIGIBLE = 1e-24;  // A column with a smaller square than this, in the scaled matrix, is not turned.

shared float turns[SIZE * (SIZE + 1u)], sizes[SIZE];
shared uint last_change;  // The last sweep that turned any columns, counted from 1.
#define V(row, col) turns[(row) * (SIZE + 1u) + (col)]

float largest_in_own_column() {
    float largest = 0.0;
    for (uint row = 0u; row < rows; row++) largest = nan_max(largest, abs(M(row, OWN)));
    return largest;
}

// Every thread must call it. Each gives its column's size, which stays in `sizes`.
float largest_of_all(float own) {
    barrier();
    if (OWN < cols) sizes[OWN] = own;
    barrier();
    float largest = 0.0;
    for (uint col = 0u; col < cols; col++) largest = nan_max(largest, sizes[col]);
    return largest;
}

// Rotates two columns of M, and of V likewise, so that M's are orthogonal. Returns false if they were already.
bool orthogonalize(uint p, uint q) {
    vec3 sums = vec3(0.0);
    for (uint row = 0u; row < rows; row++) sums += vec3(M(row, p), M(row, q), M(row, p)) * vec3(M(row, p), M(row, q), M(row, q));
    if (min(sums.x, sums.y) < NEGLIGIBLE || abs(sums.z) <= TOLERANCE * sqrt(sums.x) * sqrt(sums.y)) return false;
    float cotangent = (sums.y - sums.x) / (2.0 * sums.z), size = abs(cotangent);
    float tangent = with_sign_of(1.0 / (size + (size > 1e4 ? size : sqrt(1.0 + size * size))), cotangent);
    float secant = safe_sqrt(1.0 + tangent * tangent), sine = tangent / secant;
    // The cosine is written as 1 - sine * half_tangent, since a rounded one would lengthen the columns a little each time.
    float half_tangent = tangent / (1.0 + secant);
    for (uint row = 0u; row < rows; row++) {
        vec2 left = vec2(M(row, p), V(row, p)), right = vec2(M(row, q), V(row, q));
        vec2 new_left = left - sine * (right + half_tangent * left), new_right = right + sine * (left - half_tangent * right);
        M(row, p) = new_left.x, V(row, p) = new_left.y, M(row, q) = new_right.x, V(row, q) = new_right.y;
    }
    return true;
}

// One-sided Jacobi: M becomes M V = U S. In each round the columns pair off, as players do in a round-robin tournament.
bool converges() {
    uint rounds = (cols - 1u) | 1u, sweep = 0u;
    bool is_done = false;
    while (!is_done && sweep++ < MOST_SWEEPS) {
        for (uint round = 0u; round < rounds; round++) {
            uint p = (round + OWN) % rounds, q = OWN == 0u ? rounds : (round + rounds - OWN) % rounds;
            if (2u * OWN < rounds && q < cols && orthogonalize(p, q)) atomicMax(last_change, sweep);
            barrier();
        }
        is_done = last_change < sweep;
        barrier();
    }
    return is_done;
}

// a: floats [batch, rows, cols] with any strides, and rows >= cols > 0. One workgroup a matrix.
// y: dense floats [batch, cols], its singular values from the largest down. With INVERTS, y is instead the transpose of
// its pseudoinverse, with any strides, without the singular values up to max(atol, rtol * largest): dense float32 [batch].
void main() {
    load_matrix();
    bool has_column = OWN < cols;
    float peak = largest_of_all(has_column ? largest_in_own_column() : 0.0);
    // A power of two divides exactly, and keeps the squares in range.
    float scale = uintBitsToFloat(clamp(floatBitsToUint(peak) & 0x7F800000u, 0x00800000u, 0x7E800000u));
    if (OWN == 0u) last_change = 0u;
    if (has_column)
        for (uint row = 0u; row < rows; row++) {
            M(row, OWN) = is_finite(peak) ? M(row, OWN) / scale : 0.0;
            V(row, OWN) = float(row == OWN);
        }
    barrier();
    bool is_solved = converges() && is_finite(peak);
    float value = 0.0;
    if (has_column) {
        float largest = max(largest_in_own_column(), 1e-37), squares = 0.0;
        for (uint row = 0u; row < rows; row++) squares += (M(row, OWN) / largest) * (M(row, OWN) / largest);
        value = largest * safe_sqrt(squares);
    }
    float greatest = largest_of_all(value);
    if (INVERTS) {
        float cutoff = max(load_float(atol, F32, group_index()) / scale, load_float(rtol, F32, group_index()) * greatest);
        if (has_column)
            for (uint row = 0u; row < rows; row++) {
                float sum = 0.0;
                for (uint k = 0u; k < cols; k++)
                    if (sizes[k] > max(cutoff, 0.0)) sum += M(row, k) / sizes[k] * V(OWN, k) / sizes[k];
                store_float(y, Y_TYPE, walk_offset(1u, own_element(row)), sum / scale);
            }
    } else if (has_column) {
        uint rank = 0u;
        for (uint k = 0u; k < cols; k++) rank += uint(sizes[k] > value || (sizes[k] == value && k < OWN));
        store_float(y, Y_TYPE, group_index() * cols + rank, value * scale);
    }
    if (!is_solved || loops_were_cut()) raise_fault(group_index());
}
