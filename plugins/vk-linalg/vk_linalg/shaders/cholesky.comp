#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t a; uint64_t y; uint64_t info; uint64_t walk; uint rows; uint cols;
};
#include "held_matrix.glsl"
CONSTANT int INFO_TYPE = I32;

// a, y: square floats [batch, rows, cols], with any strides. Only a's lower triangle counts. y is lower, and y y^T = a.
// info: dense [batch], the order of the first leading minor that is not positive, or 0. One workgroup a matrix.
void main() {
    load_matrix();
    uint failed = 0u;
    for (uint k = 0u; k < rows; k++) {
        float square = M(k, k), root = safe_sqrt(square);
        if (failed == 0u && (square <= 0.0 || is_nan(square))) failed = k + 1u;
        bool takes_part = failed == 0u && OWN >= k && OWN < rows;
        barrier();
        if (takes_part) M(OWN, k) = OWN == k ? root : safe_div(M(OWN, k), root);
        barrier();
        if (takes_part)
            for (uint col = k + 1u; col <= OWN; col++) M(OWN, col) -= M(OWN, k) * M(col, k);
        barrier();
    }
    store_matrix(true);
    if (OWN == 0u) store_int(info, INFO_TYPE, group_index(), int64_t(failed));
}
