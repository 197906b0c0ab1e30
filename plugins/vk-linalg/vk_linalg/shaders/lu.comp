#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t a; uint64_t y; uint64_t pivots; uint64_t info; uint64_t walk; uint rows; uint cols;
};
#include "held_matrix.glsl"
CONSTANT int PIVOTS_TYPE = I32;
CONSTANT int INFO_TYPE = I32;

// a, y: floats [batch, rows, cols], with any strides. y holds L below its diagonal and U on and above it.
// pivots: dense [batch, min(rows, cols)], the row swapped in at each step. info: dense [batch], the first step whose
// pivot is zero, or 0. Both count from 1, as LAPACK's getrf does. One workgroup a matrix.
void main() {
    load_matrix();
    uint steps = min(rows, cols), first_zero = 0u;
    for (uint k = 0u; k < steps; k++) {
        // The bits of magnitudes are in the order of their values, with NaN the largest.
        uint best = k, largest = 0u;
        for (uint row = k; row < rows; row++) {
            uint size = floatBitsToUint(M(row, k)) & 0x7FFFFFFFu;
            if (size > largest) best = row, largest = size;
        }
        if (largest == 0u && first_zero == 0u) first_zero = k + 1u;
        if (OWN == 0u) store_int(pivots, PIVOTS_TYPE, group_index() * steps + k, int64_t(best + 1u));
        barrier();
        if (OWN < cols) {
            float displaced = M(k, OWN);
            M(k, OWN) = M(best, OWN);
            M(best, OWN) = displaced;
        }
        barrier();
        if (OWN > k && OWN < rows && largest != 0u) {
            float factor = M(OWN, k) = safe_div(M(OWN, k), M(k, k));
            for (uint col = k + 1u; col < cols; col++) M(OWN, col) -= factor * M(k, col);
        }
        barrier();
    }
    store_matrix(false);
    if (OWN == 0u) store_int(info, INFO_TYPE, group_index(), int64_t(first_zero));
}
