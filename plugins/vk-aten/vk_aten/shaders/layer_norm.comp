#version 460
#include "vkcore.glsl"
#include "math.glsl"
#include "readonly.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t weight; uint64_t bias; uint64_t y; uint rows; uint width; float eps; };
CONSTANT int X_TYPE = F32;
CONSTANT int WEIGHT_TYPE = NONE;
CONSTANT int BIAS_TYPE = NONE;
CONSTANT int Y_TYPE = F32;
CONSTANT uint QUADS = 1;  // Each lane holds this many runs of four elements.

#define EACH_QUAD [[unroll]] for (uint k = 0u, quad = gl_SubgroupInvocationID; k < QUADS; k++, quad += SUBGROUP)

// A layer norm in which a subgroup takes each row, so that it needs no barrier.
// x, y: dense [rows, width], where 4 divides width. weight, bias: dense [width], optional.
void main() {
    uint row = group_index() * (WORKGROUP / SUBGROUP) + gl_SubgroupID, end = width / 4u, first = row * end;
    if (row >= rows) return;
    vec4 held[QUADS], total = vec4(0.0), squares = vec4(0.0);
    EACH_QUAD held[k] = read_float4(x, X_TYPE, first + min(quad, end - 1u));
    EACH_QUAD if (quad < end) total += held[k];
    float mean = safe_div(subgroupAdd((total.x + total.y) + (total.z + total.w)), float(width));
    EACH_QUAD {
        held[k] -= mean;
        if (quad < end) squares += held[k] * held[k];
    }
    float scale = safe_rsqrt(subgroupAdd((squares.x + squares.y) + (squares.z + squares.w)) / float(width) + eps);
    EACH_QUAD {
        vec4 result = held[k] * scale;
        if (WEIGHT_TYPE != NONE) result *= read_float4(weight, WEIGHT_TYPE, min(quad, end - 1u));
        if (BIAS_TYPE != NONE) result += read_float4(bias, BIAS_TYPE, min(quad, end - 1u));
        if (quad >= end) continue;
        if (Y_TYPE == F16) AT_32x2(y, first + quad) = uvec2(packHalf2x16(result.xy), packHalf2x16(result.zw));
        else store_float4(y, Y_TYPE, first + quad, result);
    }
}
