#version 460
#include "vkcore.glsl"
#include "combine.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t x; uint64_t carries; uint64_t y; uint64_t totals; uint64_t walk; uint rows; uint width; uint chunks;
};
CONSTANT int X_TYPE = F32;
CONSTANT int CARRIES_TYPE = NONE;
CONSTANT int Y_TYPE = F32;
CONSTANT int TOTALS_TYPE = NONE;
CONSTANT uint LANES = 1;  // This many threads share a chunk. It is a power of two.
CONSTANT uint ITEMS = 4;  // Each thread takes this many neighbouring elements.

shared int64_t prefixes[WORKGROUP];

// Computes the running OP along each row of x. x, y: [rows, width], with any strides.
// A row is cut into chunks of LANES * ITEMS elements, and a row of several chunks takes two runs of this shader.
// The first has no y, and writes the OP of each chunk to `totals`. The second writes y, and is given the running OP of
// those totals as `carries`. Both of these are dense [rows, chunks].
void main() {
    uint t = gl_LocalInvocationID.x, lane = t % LANES, task = thread_index() / LANES;
    uint row = task / chunks, part = task % chunks, first = (part * LANES + lane) * ITEMS, end = row < rows ? width : 0u;
    int64_t held[ITEMS], total = identity();
    [[unroll]] for (uint k = 0u; k < ITEMS; k++) {
        if (first + k < end) total = combine(total, load_number(x, X_TYPE, walk_offset(0, row * width + first + k)));
        held[k] = total;
    }
    int64_t before = identity();
    [[unroll]] for (uint gap = 1u; gap < LANES; gap *= 2u) {
        prefixes[t] = total;
        barrier();
        if (lane >= gap) {
            before = combine(prefixes[t - gap], before);
            total = combine(prefixes[t - gap], total);
        }
        barrier();
    }
    if (row >= rows) return;
    if (TOTALS_TYPE != NONE && lane == LANES - 1u) store_number(totals, TOTALS_TYPE, task, total);
    if (Y_TYPE == NONE) return;
    if (CARRIES_TYPE != NONE && part > 0u) before = combine(load_number(carries, CARRIES_TYPE, task - 1u), before);
    [[unroll]] for (uint k = 0u; k < ITEMS; k++) {
        if (first + k < end) store_number(y, Y_TYPE, walk_offset(1, row * width + first + k), combine(before, held[k]));
    }
}
