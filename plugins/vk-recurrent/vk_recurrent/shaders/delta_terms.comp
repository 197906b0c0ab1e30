#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t q; uint64_t k; uint64_t log_decay; uint64_t beta; uint64_t positions; uint64_t terms;
    uint q_stride; uint k_stride; uint log_decay_stride; uint beta_stride; uint rows; uint heads;
};
#include "blocks_of_tokens.glsl"

CONSTANT int LOG_DECAY_TYPE = F32; CONSTANT int BETA_TYPE = F32;
CONSTANT bool NORMALIZE = false;
const uint QUADS = SIZE / 4u, PITCH = QUADS + 1u;  // The padding avoids bank conflicts.

shared vec4 queries[TOKENS * PITCH], keys[TOKENS * PITCH];
shared vec2 products[TOKENS * TOKENS];  // at [t][i], the key and the query of t times the key of i
shared vec4 facts[TOKENS];  // a token's decay, its beta, and what scales its key and its query

uint block, own;
// This thread follows what r[own] = 1 does. `written[i]` is how much of token i's scaled key the state then holds.
float written[TOKENS], results[TOKENS], kept = 1.0, own_decay;

void follow(uint t) {
    vec4 fact = facts[t];
    vec2 recalled = vec2(0.0);
    FOR_EACH_TOKEN(i) if (i < t) recalled += products[t * TOKENS + i] * written[i];
    recalled *= fact.x * fact.zw;
    float change = fact.y * (float(t == own) - recalled.x) * fact.z;
    results[t] = t < own ? 0.0 : recalled.y + products[t * TOKENS + t].y * fact.w * change;
    if (t == own) own_decay = kept * fact.x;
    // Padding gets a result, and leaves the state alone.
    bool counts = block * TOKENS + t >= padding && block * TOKENS + t < rows;
    float decay = counts ? fact.x : 1.0;
    kept *= decay;
    FOR_EACH_TOKEN(i) if (i < t) written[i] *= decay;
    written[t] = counts ? change : 0.0;
}

// q, k, log_decay and beta are as for delta_rule.comp, with one decay for each head. terms: as blocks_of_tokens.glsl
// says. A workgroup of at least TOKENS * TOKENS threads takes one block of one head.
void main() {
    uint blocks = (rows + TOKENS - 1u) / TOKENS, t = local_index() / TOKENS;
    head = group_index() % heads, block = group_index() / heads % blocks, sequence = group_index() / heads / blocks;
    padding = padding_of(sequence), own = local_index() % TOKENS;
    uint row = source_row(block, own);
    vec2 gates = vec2(load_float(log_decay, LOG_DECAY_TYPE, row * log_decay_stride + head), load_float(beta, BETA_TYPE, row * beta_stride + head));
    [[unroll]] for (uint first = 0u; first < TOKENS * QUADS; first += WORKGROUP) {
        uint at = min(first + local_index(), TOKENS * QUADS - 1u), token = at / QUADS, quad = at % QUADS;
        vec4 query = query_quad(source_row(block, token), quad), key = key_quad(source_row(block, token), quad);
        if (first + local_index() == at) queries[token * PITCH + quad] = query, keys[token * PITCH + quad] = key;
    }
    barrier();
    if (t < TOKENS) {
        vec3 sums = vec3(0.0);
        for (uint quad = 0u; quad < QUADS; quad++) {
            vec4 query = queries[t * PITCH + quad], key = keys[own * PITCH + quad];
            sums += vec3(dot(keys[t * PITCH + quad], key), dot(query, key), dot(query, query));
        }
        products[local_index()] = sums.xy;
        vec2 scales = NORMALIZE ? inversesqrt(sums.xz + NORM_EPS) : vec2(1.0);
        if (t == own) facts[t] = vec4(exp(gates.x), gates.y, scales.x, scales.y * inversesqrt(float(SIZE)));
    }
    barrier();
    if (t > 0u) return;
    FOR_EACH_TOKEN(i) follow(i);
    store_float4(terms, F32, terms_at(block, own), vec4(own_decay * facts[own].zw, kept, 0.0));
    FOR_EACH_TOKEN(i) AT_32x2(terms, 2u * terms_at(block, i) + 2u + (i ^ own)) = floatBitsToUint(vec2(written[i], results[i]));
}
