#version 460
#include "vkcore.glsl"
#include "own_column.glsl"
CONSTANT bool UNIT_DIAGONAL = false;

// x becomes inverse(a) x, for a's lower triangle, or with BACKWARDS its upper one. steps = size.
// The tensors are those of own_column.glsl.
void main() {
    if (!find_column()) return;
    for (uint i = 0u; i < steps; i++) {
        uint row = step_at(i);
        float rest = X(row);
        for (uint j = 0u; j < i; j++) rest -= A(row, step_at(j)) * X(step_at(j));
        X(row) = UNIT_DIAGONAL ? rest : safe_div(rest, A(row, row));
    }
}
