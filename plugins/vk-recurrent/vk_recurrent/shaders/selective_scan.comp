#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t x; uint64_t dt; uint64_t a; uint64_t b; uint64_t c; uint64_t d; uint64_t positions; uint64_t state; uint64_t y;
    uint64_t slots;
    uint x_stride; uint dt_stride; uint b_stride; uint c_stride;
    uint rows; uint begin; uint end; uint channels;
};
#include "held_state.glsl"

CONSTANT int X_TYPE = F32; CONSTANT int DT_TYPE = F32; CONSTANT int A_TYPE = F32;
CONSTANT int B_TYPE = F32; CONSTANT int C_TYPE = F32; CONSTANT int D_TYPE = F32;

vec4 rates[QUADS], next_into[QUADS], next_out_of[QUADS], into[QUADS], out_of[QUADS];
float rate, skip, next_value, next_time, value, time;

void fetch_quad(uint row, uint i) {
    uint start = head / SHARING_HEADS * SIZE;
    next_into[i] = load_quad(b, B_TYPE, row * b_stride + start, i);
    next_out_of[i] = load_quad(c, C_TYPE, row * c_stride + start, i);
}
void fetch(uint row) {
    FOR_EACH_QUAD(i) fetch_quad(row, i);
    next_value = load_float(x, X_TYPE, row * x_stride + channel);
    next_time = load_float(dt, DT_TYPE, row * dt_stride + head);
}

void take_quad(uint i) {
    into[i] = next_into[i];
    out_of[i] = next_out_of[i];
}
void take() {
    value = next_value;
    time = next_time;
    FOR_EACH_QUAD(i) take_quad(i);
}

float advance_quad(uint i, float decay) {
    held[i] = held[i] * (ONE_DECAY ? vec4(decay) : exp(time * rates[i])) + time * value * into[i];
    return dot(held[i], out_of[i]);
}
float advance() {
    float decay = exp(time * rate), sum = 0.0;
    FOR_EACH_QUAD(i) sum += advance_quad(i, decay);
    return lanes_sum(sum) + skip * value;
}
#include "scan.glsl"

// x, dt, b and c are matrices with one row for each row of each sequence, and a stride between their rows.
// x, y: channels, HEAD_SIZE for each head. dt: one for each head. b, c: SIZE for each SHARING_HEADS heads.
// a: [heads], or [heads, SIZE]. d: [heads]. state: [slots, channels, SIZE], updated in place.
void main() {
    find_place();
    skip = load_float(d, D_TYPE, head);
    rate = ONE_DECAY ? load_float(a, A_TYPE, head) : 0.0;
    if (!ONE_DECAY) {
        FOR_EACH_QUAD(i) rates[i] = load_quad(a, A_TYPE, head * SIZE, i);
    }
    scan(channel * SIZE, 1u);
}
