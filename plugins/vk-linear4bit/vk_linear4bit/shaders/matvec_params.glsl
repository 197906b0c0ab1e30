// The parameters of matvec.comp and matvec_dot.comp. A block is 32 weights.
layout(push_constant) uniform Params {
    VK_HEADER; EPILOGUE_PARAMS;
    uint64_t x; uint64_t packed; uint64_t scales; uint64_t table; uint64_t bias;
    uint64_t gains; uint64_t residual; uint64_t total;
    uint tokens; uint cols; uint turns; float eps;
};
#include "epilogue.glsl"
#include "blocks.glsl"

CONSTANT int X_TYPE = F32;
CONSTANT int BIAS_TYPE = NONE;
CONSTANT bool NORM = false;
CONSTANT int GAINS_TYPE = NONE;  // The weight of the norm. With a residual, that of the branch's norm comes before it.
// With a residual, x is a branch, and the row that is multiplied is total = residual + norm(x) * gains[0].
CONSTANT int RESIDUAL_TYPE = NONE;
CONSTANT int TOTAL_TYPE = NONE;
CONSTANT uint LANES = 4;  // This many lanes share a row.
CONSTANT uint ROWS = 1;  // Each lane works on this many rows at once.
CONSTANT uint UNROLL = 1;  // A lane loads this many blocks of each row before it waits for one.
CONSTANT uint STAGED = 4;  // Shared memory holds this many blocks of x. It is a multiple of LANES * UNROLL.
CONSTANT uint STAGING_LOADS = 4;  // While copying x, a thread issues this many loads before it waits for one.
// Knowing that `turns` or `tokens` is 1 shortens the code, and most of a small product's time goes to running it once.
CONSTANT bool TAKES_TURNS = false;
CONSTANT bool ONE_TOKEN = false;
const uint PITCH = STAGED + 2u;  // The padding avoids bank conflicts in shared memory.
