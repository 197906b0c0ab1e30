#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t pieces; uint64_t y; uint64_t table; uint piece_count; uint count; };
CONSTANT int PIECE_TYPE = F32;
CONSTANT int Y_TYPE = F32;
CONSTANT uint RANK = 1;
CONSTANT uint AXIS = 0;
CONSTANT bool WIDE = false;  // If true, sizes and strides count 16 bytes as one element, which is copied as it is.

// y: dense, `count` elements. pieces: the addresses of non-empty tensors with any strides, to be joined along AXIS.
// table: y's sizes; where each piece starts along AXIS; each piece's strides.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    uint position[RANK], rest = i;
    [[unroll]] for (uint n = 1u; n <= RANK; n++) {
        uint size = AT_32(table, RANK - n), outer = n < RANK ? rest / size : 0u;
        position[RANK - n] = rest - outer * size;
        rest = outer;
    }
    uint piece = 0u;
    for (uint end = piece_count; end - piece > 1u;) {
        uint middle = (piece + end) / 2u;
        if (AT_32(table, RANK + middle) <= position[AXIS]) piece = middle;
        else end = middle;
    }
    position[AXIS] -= AT_32(table, RANK + piece);
    uint offset = 0u;
    [[unroll]] for (uint axis = 0u; axis < RANK; axis++) {
        offset += position[axis] * AT_32(table, RANK + piece_count + piece * RANK + axis);
    }
    if (WIDE) AT_32x4(y, i) = AT_32x4(AT_64(pieces, piece), offset);
    else copy_element(AT_64(pieces, piece), PIECE_TYPE, offset, y, Y_TYPE, i);
}
