#version 460
#include "vkcore.glsl"
#define MORE_PARAMS uint64_t grid;
#include "planes.glsl"
#include "cubic.glsl"

CONSTANT int GRID_TYPE = F32;
CONSTANT uint TAPS = 2;  // The inputs read along each axis: 1 for nearest, 2 for linear, 4 for cubic.
CONSTANT uint OUTSIDE = 0;  // PyTorch's padding mode, which says what lies beyond the edges.
CONSTANT bool ALIGN_CORNERS = false;
const uint ZEROS = 0u, BORDER = 1u, REFLECTION = 2u;

float brought_inside(float position, float size) {
    if (OUTSIDE == ZEROS) return position;
    if (OUTSIDE == REFLECTION) {
        float low = ALIGN_CORNERS ? 0.0 : -0.5, period = 2.0 * (ALIGN_CORNERS ? size - 1.0 : size);
        float distance = abs(position - low), rest = distance - trunc(distance / period) * period;
        position = period == 0.0 || !is_finite(position) ? 0.0 : min(rest, period - rest) + low;
    }
    return is_nan(position) ? 0.0 : clamp(position, 0.0, size - 1.0);
}

// grid: dense floats [images, *RESULT_SIZE, AXES], each a position from -1 to 1, innermost axis first.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    Place place = locate(i);
    uint point = place.image * volume(RESULT_SIZE) + flat_index(place.at, RESULT_SIZE);
    vec3 size = vec3(INPUT_SIZE), position = vec3(0.0);
    bool is_defined = true;
    [[unroll]] for (uint axis = 3u - AXES; axis < 3u; axis++) {
        float given = load_float(grid, GRID_TYPE, point * AXES + 2u - axis) + 1.0;
        precise float scaled = ALIGN_CORNERS ? given * ((size[axis] - 1.0) * 0.5) : given * (size[axis] * 0.5) - 0.5;
        position[axis] = TAPS == 4u ? scaled : brought_inside(scaled, size[axis]);
        is_defined = is_defined && is_finite(position[axis]);
    }
    vec3 below = TAPS == 1u ? vec3(round_even(position.x), round_even(position.y), round_even(position.z)) : floor(position);
    float sum = 0.0;
    for (uint tap = 0u; tap < neighbour_count(TAPS) && is_defined; tap++) {
        vec3 offset = vec3(neighbour(tap, TAPS)), source = below + offset;
        float weight = 1.0;
        [[unroll]] for (uint axis = 3u - AXES; axis < 3u; axis++) {
            float distance = position[axis] - below[axis] - offset[axis];
            weight *= TAPS == 1u ? 1.0 : TAPS == 2u ? 1.0 - abs(distance) : cubic(distance, -0.75);
            if (TAPS == 4u) source[axis] = brought_inside(source[axis], size[axis]);
        }
        if (all(greaterThanEqual(source, vec3(0.0))) && all(lessThan(source, size)))
            sum += weight * load_at(place, min(uvec3(source), INPUT_SIZE - 1u));
    }
    // As on the CPU, a position that is not finite gives NaN in two dimensions, and counts as outside in three.
    store_float(y, Y_TYPE, i, is_defined || TAPS == 1u || AXES == 3u ? sum : NAN);
}
