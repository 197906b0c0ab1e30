#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t y; uint64_t table; int64_t whole; float real; uint count; };
CONSTANT int X_TYPE = F32;
CONSTANT int Y_TYPE = F32;
CONSTANT uint RANK = 1;
CONSTANT int MODE = 0;
const int PAD = 0, REFLECT = 1, REPLICATE = 2, FLIP = 3;

// y: dense, `count` elements: x padded or flipped. The padding is `real` if y holds floats, and otherwise `whole`.
// table: for each axis, innermost first: y's size, x's size, x's stride, and the padding ahead or whether to flip.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    uint offset = 0u, rest = i;
    bool inside = true;
    [[unroll]] for (uint axis = 0u; axis < RANK; axis++) {
        uvec4 row = AT_32x4(table, axis);
        int at = int(rest % row.x), last = int(row.y) - 1, shift = int(row.w);
        rest /= row.x;
        at = MODE != FLIP ? at - shift : shift != 0 ? last - at : at;
        if (MODE == REFLECT) at = last - abs(last - abs(at));
        if (MODE == REPLICATE) at = max(min(at, last), 0);
        inside = inside && at >= 0 && at <= last;
        offset += uint(at) * row.z;
    }
    if (inside) copy_element(x, X_TYPE, offset, y, Y_TYPE, i);
    else if (IS_FLOAT(Y_TYPE)) store_float(y, Y_TYPE, i, real);
    else store_int(y, Y_TYPE, i, whole);
}
