// What both samplers draw with: logits as ordered integers, their noise, and the search for the best score.
#ifndef DRAWS_GLSL
#define DRAWS_GLSL
#include "math.glsl"
#include "reduce.glsl"

const uint THREADS = 256u;
// `main` sets these.
float temperature;
uvec2 seed;

// Keys order as their floats do, with NaN on top. No float has the key 0, so that stands for no token.
uint key_of(float x) {
    uint bits = floatBitsToUint(x);
    return is_nan(x) ? ~0u : bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}
float float_of(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key & 0x7FFFFFFFu : ~key); }

// A token's chance, as a share of the chance of a token with the key `peak`, at the temperature `heat`.
float mass(uint key, uint peak, float heat) {
    return key == 0u ? 0.0 : key == peak ? 1.0 : exp(max((float_of(key) - float_of(peak)) / heat, -80.0));
}

uint scramble(uint x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
}

// The token with the highest score is a draw from softmax(logits / temperature): the Gumbel-max trick.
uint score(uint key, uint token) {
    if (temperature == 0.0) return key;
    float chance = min((float(scramble(scramble(token ^ seed.x) + seed.y)) + 0.5) / 4294967296.0, 0.99999994);
    return key_of(float_of(key) - temperature * log(-safe_log1p(-chance)));
}

// The leader of some tokens is (the best score, its token, that token's key, the highest key of them all).
// Of equal scores the first token wins, so leaders may be combined in any order.
uvec4 better(uvec4 a, uvec4 b) { return uvec4(b.x > a.x || (b.x == a.x && b.y < a.y) ? b.xyz : a.xyz, max(a.w, b.w)); }

// The leader of the tokens `first` to `first + 3`.
uvec4 leader_of(uvec4 keys, uint first) {
    uvec4 leader = uvec4(0u);
    [[unroll]] for (uint j = 0u; j < 4u; j++) {
        if (keys[j] != 0u) leader = better(leader, uvec4(score(keys[j], first + j), first + j, keys[j], keys[j]));
    }
    return leader;
}

uvec4 subgroup_leader(uvec4 leader) {
    uint best = subgroupMax(leader.x), token = subgroupMin(leader.x == best ? leader.y : ~0u);
    return uvec4(best, token, subgroupMax(leader.x == best && leader.y == token ? leader.z : 0u), subgroupMax(leader.w));
}

shared uvec4 subgroup_leaders[THREADS / SUBGROUP];

uvec4 group_leader(uvec4 leader) {
    leader = subgroup_leader(leader);
    barrier();
    if (subgroupElect()) subgroup_leaders[gl_SubgroupID] = leader;
    barrier();
    for (uint i = 0u; i < THREADS / SUBGROUP; i++) leader = better(leader, subgroup_leaders[i]);
    return leader;
}

// Item i of an array through which workgroups hand results to the last of them.
layout(buffer_reference, buffer_reference_align = 16) coherent buffer HandedRef { uvec4 v; };
#define HANDED(base, i) HandedRef((base) + uint64_t(i) * 16ul).v
#endif
