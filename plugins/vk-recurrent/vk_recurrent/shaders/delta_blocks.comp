#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t q; uint64_t k; uint64_t v; uint64_t terms; uint64_t positions; uint64_t state; uint64_t y;
    uint64_t slots;
    uint q_stride; uint k_stride; uint v_stride; uint batch; uint rows; uint heads; uint begin; uint end;
};
#include "blocks_of_tokens.glsl"
#include "slots.glsl"

CONSTANT int V_TYPE = F32;
CONSTANT uint HEAD_SIZE = 4;  // the channels of a head: a multiple of four
// A team of lanes holds the state of four channels, and each lane QUADS quads of the key's elements for all four.
// A lane also finishes one token of one channel. It keeps token `i ^ own_token` in its place i, and channel
// `c ^ own_channel` in its component c. Then lanes exchange sums without having to select what they send.
const uint LANES = 4u * TOKENS, QUADS = (SIZE / 4u + LANES - 1u) / LANES;
#define FOR_EACH_QUAD(j) [[unroll]] for (uint j = 0u; j < QUADS; j++)

uint lane, own_token, own_channel, channel;
mat4 held[QUADS];  // a column for each element
vec4 queries[TOKENS * QUADS], keys[TOKENS * QUADS], next_keys[TOKENS * QUADS], own_terms[TERM_QUADS], next_terms[TERM_QUADS];
vec4 key_sums[TOKENS], query_sums[TOKENS];
float next_value;

uint quad_of(uint j) { return j * LANES + lane; }
bool is_inside(uint j) { return SIZE == 4u * QUADS * LANES || quad_of(j) < SIZE / 4u; }

// It goes between the order of the channels and this lane's order, in both directions.
vec4 swapped(vec4 x) {
    x = (own_channel & 1u) == 0u ? x : x.yxwz;
    return (own_channel & 2u) == 0u ? x : x.zwxy;
}

uint state_at(uint slot, uint j, uint element) {
    return (((slot * heads + head) * SIZE + 4u * quad_of(j) + element) * HEAD_SIZE + channel % HEAD_SIZE) / 4u;
}
void restore_quad(uint j, bool is_fresh) {
    [[unroll]] for (uint i = 0u; i < 4u; i++) held[j][i] = is_inside(j) && !is_fresh ? swapped(load_float4(state, F32, state_at(slot_of(sequence, begin > 0u), j, i))) : vec4(0.0);
}
void save_quad(uint j) {
    [[unroll]] for (uint i = 0u; i < 4u; i++) if (is_inside(j)) store_float4(state, F32, state_at(slot_of(sequence, true), j, i), swapped(held[j][i]));
}

void fetch_token(uint block, uint i) {
    uint row = source_row(block, i ^ own_token);
    FOR_EACH_QUAD(j) {
        queries[i * QUADS + j] = is_inside(j) ? query_quad(row, quad_of(j)) : vec4(0.0);
        next_keys[i * QUADS + j] = is_inside(j) ? key_quad(row, quad_of(j)) : vec4(0.0);
    }
}
void fetch(uint block) {
    FOR_EACH_TOKEN(i) fetch_token(block, i);
    [[unroll]] for (uint i = 0u; i < TERM_QUADS; i++) next_terms[i] = read_float4(terms, F32, terms_at(block, own_token) + i);
    next_value = load_float(v, V_TYPE, source_row(block, own_token) * v_stride + channel);
}

void recall_token(uint i) {
    key_sums[i] = query_sums[i] = vec4(0.0);
    FOR_EACH_QUAD(j) {
        keys[i * QUADS + j] = next_keys[i * QUADS + j];
        vec4 key = held[j] * keys[i * QUADS + j], query = held[j] * queries[i * QUADS + j];
        key_sums[i] = j == 0u ? key : key_sums[i] + key;
        query_sums[i] = j == 0u ? query : query_sums[i] + query;
    }
}

void halve_sums(uint count) {
    FOR_EACH_TOKEN(i) if (i < count && count < TOKENS) {
        key_sums[i] += subgroupShuffleXor(key_sums[(i + count) % TOKENS], 4u * count);
        query_sums[i] += subgroupShuffleXor(query_sums[(i + count) % TOKENS], 4u * count);
    }
}
// The sums over the team of the state times this lane's key, and times its query.
vec2 own_sums() {
    halve_sums(4u), halve_sums(2u), halve_sums(1u);
    vec4 sums = vec4(key_sums[0].xy, query_sums[0].xy) + subgroupShuffleXor(vec4(key_sums[0].zw, query_sums[0].zw), 2u);
    return sums.xz + subgroupShuffleXor(sums.yw, 1u);
}

float from_lane(float x, uint distance) { return distance == 0u ? x : subgroupShuffleXor(x, distance); }

void write_token(uint i, float change) {
    vec4 changes = vec4(from_lane(change, 4u * i), from_lane(change, 4u * i + 1u), from_lane(change, 4u * i + 2u), from_lane(change, 4u * i + 3u));
    FOR_EACH_QUAD(j) held[j] += outerProduct(changes, keys[i * QUADS + j]);
}

// Takes the fetched block, and fetches `next`. Gives this lane's result.
float advance(uint next) {
    float value = next_value;
    [[unroll]] for (uint i = 0u; i < TERM_QUADS; i++) own_terms[i] = next_terms[i];
    FOR_EACH_TOKEN(i) recall_token(i);
    fetch(next);
    vec2 sums = own_sums(), found = vec2(0.0, own_terms[0].y * sums.y);
    float missed = value - own_terms[0].x * sums.x;
    FOR_EACH_TOKEN(i) {
        vec2 factors = i % 2u == 0u ? own_terms[1u + i / 2u].xy : own_terms[1u + i / 2u].zw;
        float other = from_lane(missed, 4u * i);
        if ((i ^ own_token) <= own_token) found += factors * other;  // A later token's NaN must not reach this one.
    }
    FOR_EACH_QUAD(j) held[j] *= own_terms[0].z;
    FOR_EACH_TOKEN(i) write_token(i, found.x);
    return found.y;
}

// q, k, v, state and y are as for delta_rule.comp, and `terms` is from delta_terms.comp. It takes the blocks from
// `begin` to `end`. TOKENS is at most 8. A team past the last repeats that one's work, and stores nothing.
void main() {
    uint channels = heads * HEAD_SIZE, teams = channels / 4u;
    uint team = (group_index() * WORKGROUP + gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID) / LANES;
    bool stores = team < batch * teams;
    team = min(team, batch * teams - 1u);
    lane = gl_SubgroupInvocationID % LANES, own_token = lane / 4u, own_channel = lane % 4u;
    sequence = team / teams, channel = team % teams * 4u + own_channel, head = channel / HEAD_SIZE;
    padding = padding_of(sequence);
    fetch(begin);
    FOR_EACH_QUAD(j) restore_quad(j, begin == 0u && starts_sequence(sequence));
    for (uint block = begin; block < end; block++) {
        float result = advance(min(block + 1u, end - 1u));
        uint row = block * TOKENS + own_token;
        if (stores && row < rows) store_float(y, Y_TYPE, (sequence * rows + row) * channels + channel, result);
    }
    if (stores) FOR_EACH_QUAD(j) save_quad(j);
}
