#version 460
#include "vkcore.glsl"
#include "walk.glsl"
#include "soft_float.glsl"
#include "sine.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t left; uint64_t right; uint64_t y; uint64_t walk; uint count; };
const int ADD = 0, SUB = 1, MUL = 2, DIV = 3, SIN = 4, COS = 5, WIDEN = 6, NARROW = 7;
CONSTANT int OPERATION = ADD;
CONSTANT int LEFT_TYPE = I64;

// left, right: the bits of float64 numbers, of y's shape, with any strides. y: such bits, dense [count].
// For WIDEN `left` holds numbers of LEFT_TYPE, and for NARROW y is float32.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    uint at = walk_offset(0u, i);
    if (OPERATION == WIDEN) {
        if (!IS_FLOAT(LEFT_TYPE)) AT_64(y, i) = from_integer(load_int(left, LEFT_TYPE, at));
        else AT_64(y, i) = from_float(LEFT_TYPE == F32 ? AT_32(left, at) : floatBitsToUint(load_float(left, LEFT_TYPE, at)));
        return;
    }
    Double a = AT_64(left, at), b = AT_64(right, walk_offset(1u, i));
    if (OPERATION == NARROW) AT_32(y, i) = to_float(a);
    else if (OPERATION == MUL) AT_64(y, i) = multiply(a, b);
    else if (OPERATION == DIV) AT_64(y, i) = divide(a, b);
    else if (OPERATION == SIN || OPERATION == COS) AT_64(y, i) = sine(a, OPERATION == COS ? 1u : uint(a >> 63) * 2u);
    else AT_64(y, i) = add(a, OPERATION == SUB ? b ^ SIGN : b);
}
