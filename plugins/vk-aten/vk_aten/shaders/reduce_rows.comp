#version 460
#include "vkcore.glsl"
#include "combine.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t x; uint64_t x_places; uint64_t centre; uint64_t y; uint64_t y_places; uint64_t walk;
    uint rows; uint width; uint chunk; uint chunks; float divisor;
};
CONSTANT int X_TYPE = F32;
CONSTANT int X_PLACES_TYPE = NONE;
CONSTANT int CENTRE_TYPE = NONE;
CONSTANT int Y_TYPE = F32;
CONSTANT int Y_PLACES_TYPE = NONE;
CONSTANT uint LANES = 1;  // This many threads share a chunk. It is a power of two.
CONSTANT bool ACROSS = false;  // If true, neighbouring threads take neighbouring rows.
CONSTANT bool DIVIDES = false;

shared int64_t totals[WORKGROUP];
shared uint places[WORKGROUP];

// Of equal numbers, the one at the first place wins.
void absorb(inout int64_t total, inout uint place, int64_t number, uint its_place) {
    if (Y_PLACES_TYPE == NONE) total = combine(total, number);
    else if (merit(number) > merit(total) || (merit(number) == merit(total) && its_place < place)) {
        total = number;
        place = its_place;
    }
}

// x: [rows, width], with any strides. y: dense [rows, chunks], or none: OP over each `chunk` elements of a row.
// y_places is optional and has y's shape. It gets the column of the number picked, or x_places' entry at that column.
// centre: dense [rows], or none. With it, the elements are (x - centre)^2.
void main() {
    const uint TASKS = WORKGROUP / LANES;
    uint t = gl_LocalInvocationID.x, lane = ACROSS ? t / TASKS : t % LANES;
    uint task = group_index() * TASKS + (ACROSS ? t % TASKS : t / LANES);
    uint row = ACROSS ? task % rows : task / chunks, part = ACROSS ? task / rows : task % chunks;
    bool has_task = task < rows * chunks;
    uint end = has_task ? min(width, (part + 1u) * chunk) : 0u;

    int64_t total = identity();
    uint place = 0xFFFFFFFFu;
    float middle = CENTRE_TYPE != NONE && has_task ? load_float(centre, CENTRE_TYPE, row) : 0.0;
    for (uint column = part * chunk + lane; column < end; column += LANES) {
        uint i = row * width + column;
        int64_t number = load_number(x, X_TYPE, walk_offset(0, i));
        if (CENTRE_TYPE != NONE) number = from_real((to_real(number) - middle) * (to_real(number) - middle));
        absorb(total, place, number, X_PLACES_TYPE == NONE ? column : AT_32(x_places, i));
    }
    [[unroll]] for (uint gap = LANES / 2u; gap > 0u; gap /= 2u) {
        // Lanes that write in this round take no further part, and no later round writes to the same slots.
        if (lane >= gap && lane < 2u * gap) {
            totals[t] = total;
            if (Y_PLACES_TYPE != NONE) places[t] = place;
        }
        barrier();
        uint other = t + gap * (ACROSS ? TASKS : 1u);
        if (lane < gap) absorb(total, place, totals[other], Y_PLACES_TYPE == NONE ? 0u : places[other]);
    }
    if (!has_task || lane != 0u) return;
    if (DIVIDES) total = from_real(safe_div(to_real(total), divisor));
    if (Y_TYPE != NONE) store_number(y, Y_TYPE, row * chunks + part, total);
    if (Y_PLACES_TYPE != NONE) store_int(y_places, Y_PLACES_TYPE, row * chunks + part, int64_t(place));
}
