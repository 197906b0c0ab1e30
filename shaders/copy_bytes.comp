#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t y; uint64_t size; };
CONSTANT bool GUARDED = false;
CONSTANT bool X_IS_POINTER = false;
CONSTANT bool Y_IS_POINTER = false;

// x, y: `size` bytes on 16-byte boundaries. y = x.
// Where either IS_POINTER, it holds the address of those bytes, which can then change from call to call.
void main() {
    uint i = thread_index();
    uint64_t first = uint64_t(i) * 16ul;
    if (first >= size || (GUARDED && has_fault())) return;
    uint64_t source = X_IS_POINTER ? AT_64(x, 0) : x, target = Y_IS_POINTER ? AT_64(y, 0) : y;
    uvec4 bits = AT_32x4(source, i);
    if (first + 16ul <= size) {
        AT_32x4(target, i) = bits;
        return;
    }
    uint left = uint(size - first);
    [[unroll]] for (uint word = 0u; word < 4u; word++) {
        if (4u * word + 4u <= left) AT_32(target + first, word) = bits[word];
        else for (uint j = 4u * word; j < left; j++) AT_8(target + first, j) = uint8_t(bits[word] >> (j % 4u * 8u));
    }
}
