// The parameters of the products that take each pair alone. A block is 32 weights.
layout(push_constant) uniform Params {
    VK_HEADER; EPILOGUE_PARAMS;
    uint64_t x; uint64_t packed; uint64_t scales; uint64_t table; uint64_t bias;
    uint64_t gains; uint64_t chosen; uint64_t shares;
    uint cols; float eps;
};
#include "epilogue.glsl"
#include "choices.glsl"
#include "rows.glsl"

CONSTANT bool NORM = false;  // It is never set if SUMMED is above 1.
CONSTANT int GAINS_TYPE = NONE;
CONSTANT int SHARES_TYPE = NONE;
CONSTANT uint SUMMED = 1;  // This many neighbouring pairs make one row of y.
CONSTANT uint LANES = 4;  // This many lanes share a result.
CONSTANT uint UNROLL = 1;  // A lane loads this many blocks of each row before it waits for one.
CONSTANT uint STAGED = 4;  // Shared memory holds this many blocks of x. It is a multiple of LANES * UNROLL.
const uint PITCH = STAGED + 2u;  // The padding avoids bank conflicts in shared memory.
