#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t a; uint64_t y; uint64_t tau; uint64_t walk; uint rows; uint cols;
};
#include "held_matrix.glsl"
CONSTANT int TAU_TYPE = F32;

// a, y: floats [batch, rows, cols], with any strides. tau: dense floats [batch, min(rows, cols)].
// y holds R on and above its diagonal. Below it lie the vectors v of the Householder reflections I - tau v v^T, without
// their leading 1. The signs are those of LAPACK's geqrf. One workgroup a matrix.
void main() {
    load_matrix();
    uint steps = min(rows, cols);
    for (uint k = 0u; k < steps; k++) {
        float first = M(k, k), largest = 0.0, squares = 0.0;
        for (uint row = k + 1u; row < rows; row++) largest = nan_max(largest, abs(M(row, k)));
        bool reflects = is_nan(largest) || largest > 0.0;
        float scale = nan_max(largest, abs(first));  // Dividing by it keeps the squares in range.
        for (uint row = k; row < rows; row++) {
            float part = safe_div(M(row, k), scale);
            squares += part * part;
        }
        float image = -with_sign_of(scale * safe_sqrt(squares), first);
        float weight = reflects ? safe_div(image - first, image) : 0.0;
        if (OWN == 0u) store_float(tau, TAU_TYPE, group_index() * steps + k, weight);
        barrier();
        if (reflects && OWN >= k && OWN < rows) M(OWN, k) = OWN == k ? image : safe_div(M(OWN, k), first - image);
        barrier();
        if (reflects && OWN > k && OWN < cols) {
            float along = M(k, OWN);
            for (uint row = k + 1u; row < rows; row++) along += M(row, k) * M(row, OWN);
            along *= weight;
            M(k, OWN) -= along;
            for (uint row = k + 1u; row < rows; row++) M(row, OWN) -= along * M(row, k);
        }
        barrier();
    }
    store_matrix(false);
}
