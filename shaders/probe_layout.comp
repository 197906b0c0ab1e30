#version 460
#include "matrix_units.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t y; };
shared uint halves[MATRIX * MATRIX / 2u];
shared float floats[MATRIX * MATRIX];

// y: int32 [4, SUBGROUP, 8], zeroed. For a left operand, a right one, and sums of halves and of floats, it receives
// where in the matrix each element of each lane lies, counting from 1. It runs as one subgroup.
void main() {
    uint lane = gl_SubgroupInvocationID;
    for (uint i = lane; i < MATRIX * MATRIX / 2u; i += SUBGROUP) halves[i] = packHalf2x16(vec2(2u * i) + vec2(1.0, 2.0));
    for (uint i = lane; i < MATRIX * MATRIX; i += SUBGROUP) floats[i] = float(i + 1u);
    barrier();
    MatrixA left;
    MatrixB right;
    HalfSum half_sum;
    MatrixSum sum;
    coopMatLoad(left, halves, 0u, MATRIX / 2u, ROW_MAJOR);
    coopMatLoad(right, halves, 0u, MATRIX / 2u, COLUMN_MAJOR);
    coopMatLoad(half_sum, halves, 0u, MATRIX / 2u, ROW_MAJOR);
    coopMatLoad(sum, floats, 0u, MATRIX, ROW_MAJOR);
    if (left.length() != 8 || right.length() != 8 || half_sum.length() != 8 || sum.length() != 8) return;
    [[unroll]] for (int i = 0; i < sum.length(); i++) {
        uvec4 places = uvec4(left[i], right[i], half_sum[i], sum[i]);
        [[unroll]] for (uint kind = 0u; kind < 4u; kind++) AT_32(y, (kind * SUBGROUP + lane) * 8u + i) = places[kind];
    }
}
