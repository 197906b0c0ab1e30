// Turns on cooperative matrices. Include it first, and dispatch the shader only where `features.matrix_size` is set.
#pragma use_vulkan_memory_model
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "vkcore.glsl"

CONSTANT uint MATRIX = 16;
#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, MATRIX, MATRIX, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, MATRIX, MATRIX, gl_MatrixUseB>
#define MatrixSum coopmat<float, gl_ScopeSubgroup, MATRIX, MATRIX, gl_MatrixUseAccumulator>
#define HalfSum coopmat<float16_t, gl_ScopeSubgroup, MATRIX, MATRIX, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor

// Runs `statement` for each i below `count`. NVIDIA's compiler may decline to unroll a long loop, and then keeps the
// arrays that it indexes in memory, so the first eight turns are written out. Let the statement be a call.
#define VK_TURN(i, turn, count, statement) if (turn < (count)) { uint i = turn; statement; }
#define VK_UNROLLED(i, count, statement) { \
    VK_TURN(i, 0u, count, statement) VK_TURN(i, 1u, count, statement) VK_TURN(i, 2u, count, statement) \
    VK_TURN(i, 3u, count, statement) VK_TURN(i, 4u, count, statement) VK_TURN(i, 5u, count, statement) \
    VK_TURN(i, 6u, count, statement) VK_TURN(i, 7u, count, statement) \
    if ((count) > 8u) [[unroll]] for (uint i = 8u; i < (count); i++) { statement; } \
}

// The same value, which a compiler must now keep in a register. NVIDIA's would compute it again in every turn of a loop.
uint vk_pinned(uint x) { return subgroupShuffle(x, gl_SubgroupInvocationID); }

// The row and column of element i of this lane's eight, where `features.known_layout` is set. For a MatrixB they are
// the column and the row. Four neighbouring lanes share two rows.
uvec2 known_place(uint i) {
    uint lane = gl_SubgroupInvocationID;
    return uvec2(lane / 4u + i / 4u * 8u, lane % 4u * 2u + i % 2u + i / 2u % 2u * 8u);
}

// What to multiply a row's sums by, if the rows came from `call.scaled_halves` and lie `pitch` halves apart.
float row_scale(uint64_t base, uint pitch, uint row) { return uintBitsToFloat(AT_32(base, (row + 1u) * (pitch / 2u) - 1u)); }

// Elements 8i to 8i + 7 of a float tensor aligned to eight elements, as packed halves.
uvec4 load_half8(uint64_t base, int type, uint i) {
    if (type == F16) return AT_32x4(base, i);
    vec4 low = load_float4(base, type, 2u * i), high = load_float4(base, type, 2u * i + 1u);
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
}
