#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t q; uint64_t k; uint64_t v; uint64_t log_decay; uint64_t beta; uint64_t positions; uint64_t state; uint64_t y;
    uint64_t slots;
    uint q_stride; uint k_stride; uint v_stride; uint log_decay_stride; uint beta_stride;
    uint rows; uint begin; uint end; uint channels;
};
#include "held_state.glsl"

CONSTANT int Q_TYPE = F32; CONSTANT int K_TYPE = F32; CONSTANT int V_TYPE = F32;
CONSTANT int LOG_DECAY_TYPE = F32; CONSTANT int BETA_TYPE = F32;
CONSTANT bool NORMALIZE = false;

vec4 next_query[QUADS], next_key[QUADS], next_decays[QUADS], query[QUADS], key[QUADS], decays[QUADS];
float next_value, next_decay, next_rate, value, decay, rate;

void fetch_quad(uint row, uint i) {
    uint start = head / SHARING_HEADS * SIZE;
    next_query[i] = load_quad(q, Q_TYPE, row * q_stride + start, i);
    next_key[i] = load_quad(k, K_TYPE, row * k_stride + start, i);
    if (!ONE_DECAY) next_decays[i] = load_quad(log_decay, LOG_DECAY_TYPE, row * log_decay_stride + head * SIZE, i);
}
void fetch(uint row) {
    FOR_EACH_QUAD(i) fetch_quad(row, i);
    next_value = load_float(v, V_TYPE, row * v_stride + channel);
    next_decay = ONE_DECAY ? load_float(log_decay, LOG_DECAY_TYPE, row * log_decay_stride + head) : 0.0;
    next_rate = load_float(beta, BETA_TYPE, row * beta_stride + head);
}

void take_quad(uint i) {
    query[i] = next_query[i];
    key[i] = next_key[i];
    decays[i] = ONE_DECAY ? vec4(decay) : exp(next_decays[i]);
}
void take() {
    value = next_value;
    decay = exp(next_decay);
    rate = next_rate;
    FOR_EACH_QUAD(i) take_quad(i);
}

// Dot products of the decayed state s, the query q and the key k.
float sk, sq, kq, kk, qq;
void decay_quad(uint i) {
    held[i] *= decays[i];
    sk += dot(held[i], key[i]);
    sq += dot(held[i], query[i]);
    kq += dot(key[i], query[i]);
    kk += dot(key[i], key[i]);
    qq += dot(query[i], query[i]);
}
// The new state is s + k * change, so the result is sq + kq * change. Thus no sum over lanes waits for another.
float advance() {
    sk = sq = kq = kk = qq = 0.0;
    FOR_EACH_QUAD(i) decay_quad(i);
    float key_scale = NORMALIZE ? inversesqrt(lanes_sum(kk) + NORM_EPS) : 1.0;
    float query_scale = NORMALIZE ? inversesqrt(lanes_sum(qq) + NORM_EPS) : 1.0;
    float change = (value - lanes_sum(sk) * key_scale) * rate * key_scale;
    FOR_EACH_QUAD(i) held[i] += key[i] * change;
    return (lanes_sum(sq) + lanes_sum(kq) * change) * query_scale * inversesqrt(float(SIZE));
}
#include "scan.glsl"

// Every input is a matrix with one row for each row of each sequence, and a stride between its rows.
// q, k: SIZE for each SHARING_HEADS heads. v, y: channels, HEAD_SIZE for each head. beta: one for each head.
// log_decay: one for each head, or SIZE. state: [slots, heads, SIZE, HEAD_SIZE], updated in place.
void main() {
    find_place();
    scan(head * HEAD_SIZE * SIZE + channel % HEAD_SIZE, HEAD_SIZE);
}
