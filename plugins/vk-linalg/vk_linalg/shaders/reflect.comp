#version 460
#include "vkcore.glsl"
#include "own_column.glsl"
CONSTANT int LIST_TYPE = F32;

// At each step k, multiplies x by I - list[k] v v^T, where v is 1 in row k, and below that is column k of a.
// The tensors are those of own_column.glsl.
void main() {
    if (!find_column()) return;
    for (uint i = 0u; i < steps; i++) {
        uint k = step_at(i);
        float weight = load_float(list, LIST_TYPE, matrix * steps + k), along = X(k);
        if (weight == 0.0) continue;
        for (uint row = k + 1u; row < size; row++) along += A(row, k) * X(row);
        along *= weight;
        X(k) -= along;
        for (uint row = k + 1u; row < size; row++) X(row) -= along * A(row, k);
    }
}
