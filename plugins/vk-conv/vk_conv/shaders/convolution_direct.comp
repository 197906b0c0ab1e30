#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t x; uint64_t weight; uint64_t bias; EPILOGUE_PARAMS; uint pixels; uint groups;
    uint in_0; uint in_1; uint in_2; uint out_0; uint out_1; uint out_2;
};
#include "epilogue.glsl"
#include "geometry.glsl"

CONSTANT int X_TYPE = F32; CONSTANT int WEIGHT_TYPE = F32; CONSTANT int BIAS_TYPE = NONE;
CONSTANT uint GROUP_INPUTS = 1; CONSTANT uint GROUP_OUTPUTS = 1;
CONSTANT bool TRANSPOSED = false;
CONSTANT bool VECTORS = false;  // True for a depthwise convolution with a multiple of four channels.

// A convolution for groups too narrow to fill a tile. A thread sums four neighbouring output channels at one position.
// All dense floats. x: [images, *INPUT_SIZE, groups * GROUP_INPUTS]; weight: [*KERNEL, GROUP_INPUTS, width rounded up to
// four], where width = groups * GROUP_OUTPUTS; bias: [width] or none; y: [pixels, width], through the epilogue.
void main() {
    uint width = groups * GROUP_OUTPUTS, quads = (width + 3u) / 4u;
    uint row = thread_index() / quads, quad = thread_index() % quads;
    if (row >= pixels) return;
    uvec4 at = unflatten(row, RESULT_SIZE, reciprocal(RESULT_SIZE));
    uvec4 first_inputs = min(4u * quad + uvec4(0u, 1u, 2u, 3u), width - 1u) / GROUP_OUTPUTS * GROUP_INPUTS;
    vec4 sums = BIAS_TYPE == NONE ? vec4(0.0) : load_float4(bias, BIAS_TYPE, quad);
    for (uint tap = 0u; tap < volume(KERNEL); tap++) {
        uvec3 source;
        if (!find_source(TRANSPOSED, at.xyz, unflatten_fixed(tap, KERNEL), INPUT_SIZE, source)) continue;
        uint first = (at.w * volume(INPUT_SIZE) + flat_index(source, INPUT_SIZE)) * groups * GROUP_INPUTS;
        for (uint channel = 0u; channel < GROUP_INPUTS; channel++) {
            vec4 values;
            if (VECTORS) values = load_float4(x, X_TYPE, first / 4u + quad);
            else if (GROUP_OUTPUTS % 4u == 0u) values = vec4(load_float(x, X_TYPE, first + first_inputs.x + channel));
            else [[unroll]] for (uint i = 0u; i < 4u; i++) values[i] = load_float(x, X_TYPE, first + first_inputs[i] + channel);
            sums += values * load_float4(weight, WEIGHT_TYPE, (tap * GROUP_INPUTS + channel) * quads + quad);
        }
    }
    store_results(row, 4u * quad, width, sums);
}
