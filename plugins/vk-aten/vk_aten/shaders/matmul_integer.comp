#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t a; uint64_t b; uint64_t bias; uint64_t y; int64_t alpha; int64_t beta;
    uint count; uint rows; uint cols; uint depth; uint bias_line; uint bias_step;
    uint a_batch; uint a_line; uint a_step; uint b_batch; uint b_line; uint b_step;
};
CONSTANT int A_TYPE = I64; CONSTANT int B_TYPE = I64; CONSTANT int BIAS_TYPE = NONE; CONSTANT int Y_TYPE = I64;

// a: integers [batch, rows, depth], b: [batch, cols, depth] and bias: [batch * rows, cols] or none, with any strides.
// y: dense [batch * rows, cols] = alpha * a @ b.T + beta * bias, wrapping. The bias may be y itself.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    uint line = i / cols, col = i % cols, batch = line / rows;
    uint a_first = batch * a_batch + line % rows * a_line, b_first = batch * b_batch + col * b_line;
    int64_t sum = 0l;
    for (uint k = 0u; k < depth; k++)
        sum += load_int(a, A_TYPE, a_first + k * a_step) * load_int(b, B_TYPE, b_first + k * b_step);
    sum *= alpha;
    if (BIAS_TYPE != NONE) sum += beta * load_int(bias, BIAS_TYPE, line * bias_line + col * bias_step);
    store_int(y, Y_TYPE, i, sum);
}
