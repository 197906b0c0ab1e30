#version 460
#include "vkcore.glsl"
#include "nibbles.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t indices; uint64_t packed; uint64_t scales; uint64_t y;
    uint count; uint words; uint rows; uint group_words;
};
CONSTANT int INDICES_TYPE = I64;
CONSTANT int Y_TYPE = F32;

// Looks up rows of a 4-bit table. A word is 32 bits, which hold eight weights.
// indices: dense [n]; packed: [rows, words]; scales: [rows, words / group_words]; y: [n, 8 * words].
// Each thread unpacks one word.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    int64_t row = load_int(indices, INDICES_TYPE, i / words);
    if (row < 0l || row >= int64_t(rows)) {
        raise_fault(row);
        row = 0l;
    }
    uint word = uint(row) * words + i % words;
    vec4 low, high;
    unpack_levels(AT_32(packed, word), low, high);
    float scale = load_float(scales, F16, word / group_words);
    store_float4(y, Y_TYPE, 2u * i, low * scale);
    store_float4(y, Y_TYPE, 2u * i + 1u, high * scale);
}
