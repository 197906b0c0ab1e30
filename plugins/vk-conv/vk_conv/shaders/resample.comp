#version 460
#include "vkcore.glsl"
#define MORE_PARAMS float scale_0; float scale_1; float scale_2;
#include "planes.glsl"
#include "cubic.glsl"

CONSTANT uint TAPS = 1;  // The inputs read along each axis: 1 for nearest, 2 for linear, 4 for cubic.
CONSTANT bool CENTRED = false;  // If true, a position stands for the middle of a pixel.
// Unless this is -1, only this axis is resized, with an antialiasing filter that widens as the image shrinks.
CONSTANT int SMOOTHED_AXIS = -1;
// Unless this is 1, a thread copies this many channels of the nearest pixel, which are 16 aligned bytes in x and in y.
CONSTANT uint RUN = 1;

float smoothed(Place place, float scale) {
    const int AXIS = SMOOTHED_AXIS < 0 ? 0 : SMOOTHED_AXIS;
    float centre = scale * (float(place.at[AXIS]) + 0.5), width = max(scale, 1.0), reach = float(TAPS / 2u) * width;
    uint end = min(uint(centre + reach + 0.5), INPUT_SIZE[AXIS]);
    float sum = 0.0, total = 0.0;
    uvec3 source = place.at;
    for (source[AXIS] = uint(max(centre - reach + 0.5, 0.0)); source[AXIS] < end; source[AXIS]++) {
        float distance = (float(source[AXIS]) - centre + 0.5) / width;
        float weight = TAPS == 2u ? max(1.0 - abs(distance), 0.0) : cubic(distance, -0.5);
        sum += weight * load_at(place, source);
        total += weight;
    }
    return total != 0.0 ? sum / total : sum;
}

uvec3 nearest(Place place, vec3 scale) {
    precise vec3 position = scale * (vec3(place.at) + (CENTRED ? 0.5 : 0.0));
    // An axis with a scale of 1 uses the integer position, because floats cannot tell large positions apart.
    return min(mix(uvec3(position), place.at, equal(scale, vec3(1.0))), INPUT_SIZE - 1u);
}

float interpolated(Place place, vec3 scale) {
    if (TAPS == 1u) return load_at(place, nearest(place, scale));
    precise vec3 position = scale * (vec3(place.at) + (CENTRED ? 0.5 : 0.0));
    ivec3 last = ivec3(INPUT_SIZE) - 1;
    if (CENTRED) position -= 0.5;
    if (TAPS == 2u) position = max(position, 0.0);
    ivec3 below = min(ivec3(floor(position)), last);
    vec3 fraction = clamp(position - vec3(below), 0.0, 1.0);
    float sum = 0.0;
    for (uint tap = 0u; tap < neighbour_count(TAPS); tap++) {
        ivec3 offset = neighbour(tap, TAPS);
        float weight = 1.0;
        [[unroll]] for (uint axis = 3u - AXES; axis < 3u; axis++) {
            float distance = fraction[axis] - float(offset[axis]);
            weight *= TAPS == 2u ? 1.0 - abs(distance) : cubic(distance, -0.75);
        }
        sum += weight * load_at(place, uvec3(clamp(below + offset, ivec3(0), last)));
    }
    return sum;
}

// Resizes each plane. A scale is the distance in x between neighbours in y.
void main() {
    uint i = thread_index() * RUN;
    if (i >= count) return;
    vec3 scale = vec3(scale_0, scale_1, scale_2);
    Place place = locate(i);
    if (RUN > 1u) AT_32x4(y, i / RUN) = AT_32x4(x, offset_of(place, nearest(place, scale)) / RUN);
    else store_float(y, Y_TYPE, i, SMOOTHED_AXIS < 0 ? interpolated(place, scale) : smoothed(place, scale[max(SMOOTHED_AXIS, 0)]));
}
