#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t indices; uint64_t packed; uint64_t scales; uint64_t table; uint64_t y;
    uint count; uint rows;
};
#include "blocks.glsl"
CONSTANT int INDICES_TYPE = I64;
CONSTANT int Y_TYPE = F32;

// Looks up rows of a packed matrix. Each of `count` threads unpacks eight weights.
// indices: dense [n], or none for every row in order; packed, scales and table: [rows, 32 * BLOCKS]; y: [n, 32 * BLOCKS].
void main() {
    uint i = thread_index(), place = i / (4u * BLOCKS);
    if (i >= count) return;
    int64_t row = INDICES_TYPE == NONE ? int64_t(place) : load_int(indices, INDICES_TYPE, place);
    if (row < 0l || row >= int64_t(rows)) {
        raise_fault(row);
        row = 0l;
    }
    vec4 low, high;
    unpack_weights(fetch_block(uint(row), i / 4u % BLOCKS), i % 4u, low, high);
    store_float4(y, Y_TYPE, 2u * i, low);
    store_float4(y, Y_TYPE, 2u * i + 1u, high);
}
