#version 460
#include "vkcore.glsl"
#include "math.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t logits; uint64_t bias; uint64_t weights; uint64_t chosen; uint pitch; float fill; float eps; float scale;
};
CONSTANT int BIAS_TYPE = NONE;
CONSTANT uint EXPERTS = 1;
CONSTANT uint SLOTS = 1;  // how many experts a token gets
CONSTANT uint SCORING = 0;
CONSTANT uint GROUPS = 1;
CONSTANT uint KEPT_GROUPS = 1;
CONSTANT uint GROUP_TERMS = 1;  // A group's score is the sum of its best one or two.
CONSTANT bool WEIGHS_BY_SCORE = false;  // and not by the biased and masked score that made the choice
CONSTANT uint FINISH = 0;
const uint SOFTMAX = 1u, SIGMOID = 2u, NORMALIZE = 2u;
const uint QUADS = (EXPERTS + 3u) / 4u, GROUP_SIZE = EXPERTS / GROUPS;

shared float scores[EXPERTS], merits[EXPERTS], best[SLOTS];
shared uint keys[4u * QUADS], group_keys[GROUPS];

// An integer that sorts as PyTorch sorts floats: NaN is the largest, and the zeros are equal. It is never 0.
uint key_of(float x) {
    uint bits = floatBitsToUint(x);
    return is_nan(x) ? ~0u : bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

float logit(uint expert) { return load_float(logits, F32, group_index() * pitch + expert); }

// Each subgroup sums the whole row itself, which needs no barrier.
void score() {
    float peak = -INFINITY, total = 0.0;
    if (SCORING == SOFTMAX) {
        for (uint e = gl_SubgroupInvocationID; e < EXPERTS; e += SUBGROUP) peak = max(peak, logit(e));
        peak = subgroupMax(peak);
        for (uint e = gl_SubgroupInvocationID; e < EXPERTS; e += SUBGROUP) total += safe_exp(logit(e) - peak);
        total = subgroupAdd(total);
    }
    for (uint e = local_index(); e < EXPERTS; e += WORKGROUP) {
        float x = logit(e);
        scores[e] = x = SCORING == SOFTMAX ? safe_div(safe_exp(x - peak), total) : SCORING == SIGMOID ? sigmoid(x) : x;
        merits[e] = BIAS_TYPE == NONE ? x : x + load_float(bias, BIAS_TYPE, e);
    }
}

void mask_groups() {
    barrier();
    for (uint group = local_index(); group < GROUPS; group += WORKGROUP) {
        float first = -INFINITY, second = -INFINITY;
        for (uint i = 0u; i < GROUP_SIZE; i++) {
            float x = merits[group * GROUP_SIZE + i];
            second = key_of(x) > key_of(first) ? first : key_of(x) > key_of(second) ? x : second;
            first = key_of(x) > key_of(first) ? x : first;
        }
        group_keys[group] = key_of(GROUP_TERMS == 1u ? first : first + second);
    }
    barrier();
    for (uint e = local_index(); e < EXPERTS; e += WORKGROUP) {
        uint own = e / GROUP_SIZE, rank = 0u;
        for (uint group = 0u; group < GROUPS; group++)
            rank += uint(group_keys[group] > group_keys[own] || group_keys[group] == group_keys[own] && group < own);
        if (rank >= KEPT_GROUPS) merits[e] = fill;
    }
}

// An expert's slot is the number of experts that beat it. Of equal ones, the earlier wins.
void choose() {
    for (uint e = local_index(); e < 4u * QUADS; e += WORKGROUP) keys[e] = e < EXPERTS ? key_of(merits[e]) : 0u;
    barrier();
    for (uint e = local_index(); e < EXPERTS; e += WORKGROUP) {
        uint own = key_of(merits[e]);
        uvec4 beaten = uvec4(0u);
        for (uint i = 0u; i < 4u * QUADS; i += 4u) {
            uvec4 is_earlier = uvec4(lessThan(i + uvec4(0u, 1u, 2u, 3u), uvec4(e)));
            beaten += uvec4(greaterThan(uvec4(keys[i], keys[i + 1u], keys[i + 2u], keys[i + 3u]), own - is_earlier));
        }
        uint slot = beaten.x + beaten.y + beaten.z + beaten.w;
        if (slot >= SLOTS) continue;
        best[slot] = WEIGHS_BY_SCORE ? scores[e] : merits[e];
        store_int(chosen, I64, group_index() * SLOTS + slot, vk_widen(int(e)));
    }
    barrier();
}

// logits: float32 [tokens, EXPERTS], with rows `pitch` apart; bias: [EXPERTS] or none.
// weights: dense float32 [tokens, SLOTS]; chosen: dense int64 [tokens, SLOTS], best first. One workgroup a token.
void main() {
    score();
    if (GROUPS > 1u) mask_groups();
    choose();
    for (uint slot = local_index(); slot < SLOTS; slot += WORKGROUP) {
        float weight = best[slot], peak = weight, total = 0.0;
        if (FINISH == SOFTMAX) {
            for (uint i = 0u; i < SLOTS; i++) peak = max(peak, best[i]);
            for (uint i = 0u; i < SLOTS; i++) total += safe_exp(best[i] - peak);
            weight = safe_div(safe_exp(weight - peak), total);
        } else if (FINISH == NORMALIZE) {
            for (uint i = 0u; i < SLOTS; i++) total += best[i];
            weight = safe_div(weight, total + eps);
        }
        store_float(weights, F32, group_index() * SLOTS + slot, weight * scale);
    }
}
