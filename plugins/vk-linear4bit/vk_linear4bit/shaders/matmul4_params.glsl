// The parameters and the store that matmul4.comp and matmul4_matrix.comp share.
layout(push_constant) uniform Params {
    VK_HEADER; TILE_PARAMS; EPILOGUE_PARAMS;
    uint64_t x; uint64_t packed; uint64_t scales; uint64_t bias;
};
#include "epilogue.glsl"

CONSTANT int X_TYPE = F32;
CONSTANT int BIAS_TYPE = NONE;
CONSTANT uint BLOCKS = 1;  // A row of the weight has this many blocks of 32.
CONSTANT uint GROUP_BLOCKS = 1;  // This many blocks share a scale.

void store_sums(uint batch, uint row, uint col, vec4 sums) {
    if (BIAS_TYPE != NONE) [[unroll]] for (uint i = 0u; i < 4u; i++) sums[i] += load_float(bias, BIAS_TYPE, min(col + i, cols - 1u));
    store_results(row, col, cols, sums);
}
