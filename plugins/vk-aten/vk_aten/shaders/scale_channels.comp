#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; EPILOGUE_PARAMS; uint64_t x; uint64_t means; uint64_t factors; uint64_t bias; uint count; uint pixels; uint channels;
};
#include "epilogue.glsl"
CONSTANT int X_TYPE = F32;
CONSTANT int BIAS_TYPE = NONE;

// x, y: dense [images, pixels, channels], which is `count` runs of four channels. means, factors: float32 [images, channels].
// bias: [channels], optional. y = epilogue((x - means) * factors + bias).
void main() {
    // The end of x was read last, for its moments, and so is the likeliest to be in the cache still.
    uint i = count - 1u - thread_index(), width = channels / 4u;
    if (i >= count) return;
    uint row = i / width, quad = i - row * width, own = row / pixels * width + quad;
    vec4 scaled = (read_float4(x, X_TYPE, i) - read_float4(means, F32, own)) * read_float4(factors, F32, own);
    store_results(row, 4u * quad, channels, BIAS_TYPE == NONE ? scaled : scaled + read_float4(bias, BIAS_TYPE, quad));
}
