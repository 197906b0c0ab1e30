// Each channel of a scan has a vector of SIZE floats, which LANES lanes of one subgroup hold in registers. A lane holds
// QUADS groups of four elements. Include this file after the push constants, which must have `channels`.
#include "chunk.glsl"
#include "readonly.glsl"
#include "slots.glsl"

CONSTANT uint SIZE = 4; CONSTANT uint LANES = 1; CONSTANT uint QUADS = 1;
CONSTANT bool ALIGNED = false;  // every vector that `load_quad` reads starts and ends at a multiple of four
CONSTANT uint HEAD_SIZE = 1;  // the channels of a head
CONSTANT uint SHARING_HEADS = 1;  // this many neighbouring heads read the same vectors
CONSTANT bool ONE_DECAY = true;  // a head has one decay, and not one for each element of the vector

uint sequence, channel, head, lane;
bool has_channel;  // a thread past the last channel repeats that channel's work, and stores nothing
vec4 held[QUADS];
#define FOR_EACH_QUAD(i) [[unroll]] for (uint i = 0u; i < QUADS; i++)

// Neighbouring lanes take neighbouring channels. A workgroup stays within one sequence.
void find_place() {
    const uint SIDE_BY_SIDE = SUBGROUP / LANES, IN_GROUP = WORKGROUP / LANES;
    uint groups = (channels + IN_GROUP - 1u) / IN_GROUP;
    sequence = group_index() / groups;
    channel = group_index() % groups * IN_GROUP + gl_SubgroupID * SIDE_BY_SIDE + gl_SubgroupInvocationID % SIDE_BY_SIDE;
    has_channel = channel < channels;
    channel = min(channel, channels - 1u);
    head = channel / HEAD_SIZE;
    lane = gl_SubgroupInvocationID / SIDE_BY_SIDE;
}

// Where this lane's quad starts in a vector, and whether an element lies inside the vector.
uint element_of(uint quad) { return 4u * (quad * LANES + lane); }
bool is_inside(uint element) { return SIZE == 4u * QUADS * LANES || element < SIZE; }

// This lane's quad of the vector that starts at element `start` of a tensor. It has zeros past the vector's end.
#define ELEMENT(i) (is_inside(first + i) ? load_float(base, type, start + (first + i) * stride) : 0.0)
vec4 gather_quad(uint64_t base, int type, uint start, uint stride, uint quad) {
    uint first = element_of(quad);
    return vec4(ELEMENT(0u), ELEMENT(1u), ELEMENT(2u), ELEMENT(3u));
}
vec4 load_quad(uint64_t base, int type, uint start, uint quad) {
    if (!ALIGNED) return gather_quad(base, type, start, 1u, quad);
    return is_inside(element_of(quad)) ? read_float4(base, type, (start + element_of(quad)) / 4u) : vec4(0.0);
}

// Moves this lane's quad between `held` and the state, where the vector's elements are `stride` apart.
void restore_quad(uint start, uint stride, uint quad, bool is_fresh) {
    vec4 stored = vec4(0.0);
    if (stride != 1u || SIZE % 4u != 0u) stored = gather_quad(state, F32, start, stride, quad);
    else if (is_inside(element_of(quad))) stored = load_float4(state, F32, (start + element_of(quad)) / 4u);
    held[quad] = is_fresh ? vec4(0.0) : stored;
}
void save_quad(uint start, uint stride, uint quad) {
    uint first = element_of(quad);
    if (stride != 1u || SIZE % 4u != 0u) {
        [[unroll]] for (uint i = 0u; i < 4u; i++) if (is_inside(first + i)) store_state(start + (first + i) * stride, held[quad][i]);
    } else if (is_inside(first)) store_float4(state, F32, (start + first) / 4u, held[quad]);
}

// The sum over the lanes of a channel. Every lane gets the same bits.
#define ADD_LANES(count) if (LANES > count) x += subgroupShuffleXor(x, SUBGROUP / LANES * count);
float lanes_sum(float x) {
    ADD_LANES(1u) ADD_LANES(2u) ADD_LANES(4u) ADD_LANES(8u) ADD_LANES(16u) ADD_LANES(32u)
    return x;
}
