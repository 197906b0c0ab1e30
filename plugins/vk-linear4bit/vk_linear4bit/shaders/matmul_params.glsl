// The parameters and the store that the products of many rows share.
#ifndef SIZE_PARAMS
#define SIZE_PARAMS TILE_PARAMS
#endif
layout(push_constant) uniform Params {
    VK_HEADER; SIZE_PARAMS; EPILOGUE_PARAMS;
    uint64_t x; uint64_t packed; uint64_t scales; uint64_t table; uint64_t bias;
};
#include "epilogue.glsl"
#include "blocks.glsl"
#ifdef MatrixA
#include "halves.glsl"
#endif

CONSTANT int X_TYPE = F32;
CONSTANT int BIAS_TYPE = NONE;

void store_sums(uint batch, uint row, uint col, vec4 sums) {
#ifdef unscaled
    sums = unscaled(sums, row);
#endif
    if (BIAS_TYPE != NONE && WHOLE_QUADS) sums += read_float4(bias, BIAS_TYPE, col / 4u);
    else if (BIAS_TYPE != NONE) [[unroll]] for (uint i = 0u; i < 4u; i++) sums[i] += load_float(bias, BIAS_TYPE, min(col + i, cols - 1u));
    store_results(row, col, cols, sums);
}
