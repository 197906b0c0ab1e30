#version 460
#include "vkcore.glsl"
#include "own_column.glsl"
CONSTANT int LIST_TYPE = I32;

// At each step k, swaps row k of x with row list[k], which counts from 1. The tensors are those of own_column.glsl.
void main() {
    if (!find_column()) return;
    for (uint i = 0u; i < steps; i++) {
        uint row = step_at(i);
        int64_t pivot = load_int(list, LIST_TYPE, matrix * steps + row);
        if (uint64_t(pivot - 1l) >= uint64_t(size)) {
            raise_fault(pivot);
            return;
        }
        float displaced = X(row);
        X(row) = X(uint(pivot) - 1u);
        X(uint(pivot) - 1u) = displaced;
    }
}
