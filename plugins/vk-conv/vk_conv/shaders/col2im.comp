#version 460
#include "vkcore.glsl"
#define MORE_PARAMS uint tap_step;
#include "planes.glsl"

// Sums overlapping blocks. x has a plane of blocks for each kernel position, `tap_step` apart.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    Place place = locate(i);
    uint first = place.image * image_step + place.channel * channel_step;
    float sum = 0.0;
    for (uint tap = 0u; tap < volume(KERNEL); tap++) {
        uvec3 block;
        if (find_source(true, place.at, unflatten_fixed(tap, KERNEL), INPUT_SIZE, block))
            sum += load_float(x, X_TYPE, first + tap * tap_step + block.y * step_1 + block.z * step_2);
    }
    store_float(y, Y_TYPE, i, sum);
}
