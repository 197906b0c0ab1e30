#version 460
#include "vkcore.glsl"
#include "order.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t sorted; uint64_t x; uint64_t y; uint width; uint share; uint count; };
CONSTANT int SORTED_TYPE = F32;
CONSTANT int X_TYPE = F32;
CONSTANT int Y_TYPE = I64;
CONSTANT bool RIGHT = false;

// A binary search. All tensors are dense, and x has the same type as `sorted`.
// `sorted` has ascending rows of `width` elements, and each row is searched for `share` consecutive elements of x.
// y has x's shape. It counts the row's elements that are below x, or, if RIGHT, that are not above x.
// As in PyTorch, a comparison with NaN sends the search to the right.
void main() {
    uint i = thread_index(), low = 0u, high = width;
    if (i >= count) return;
    int64_t key = load_key(x, X_TYPE, i);
    while (low < high) {
        uint middle = (low + high) / 2u;
        int64_t other = load_key(sorted, SORTED_TYPE, i / share * width + middle);
        bool unordered = IS_FLOAT(X_TYPE) && max(key, other) == int64_t(NAN_KEY);
        if (unordered || other < key || (RIGHT && other == key)) low = middle + 1u;
        else high = middle;
    }
    store_int(y, Y_TYPE, i, int64_t(low));
}
