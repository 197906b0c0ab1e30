// The parameters of both 4-bit mat-vecs. A block is 32 weights: one 16-byte load.
layout(push_constant) uniform Params {
    VK_HEADER; EPILOGUE_PARAMS;
    uint64_t x; uint64_t packed; uint64_t scales; uint64_t bias; uint64_t norm_weight;
    uint tokens; uint cols; uint turns; float eps;
};
#include "epilogue.glsl"

CONSTANT int X_TYPE = F32;
CONSTANT int BIAS_TYPE = NONE;
CONSTANT int NORM_WEIGHT_TYPE = NONE;
CONSTANT bool NORM = false;
CONSTANT uint BLOCKS = 1;  // in a row
CONSTANT uint GROUP_BLOCKS = 1;
CONSTANT uint LANES = 4;  // that share a row
CONSTANT uint ROWS = 1;  // of each lane
CONSTANT uint UNROLL = 1;  // blocks of each row that a lane has in flight
CONSTANT uint STAGED = 4;  // blocks of x in shared memory at once: a multiple of LANES * UNROLL
const uint PITCH = STAGED + 2u;  // padded against bank conflicts
