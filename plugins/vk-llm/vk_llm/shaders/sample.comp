#version 460
#include "vkcore.glsl"
#include "math.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t logits; uint64_t settings; uint64_t token; uint64_t partials; uint64_t counters; uint count;
};
CONSTANT uint SLICES = 1;
const uint THREADS = 256u, BINS = 2048u, OWN_BINS = BINS / THREADS;
layout(buffer_reference, buffer_reference_align = 16) coherent buffer SliceRef { uvec4 v; };

shared uvec3 leaders[THREADS / SUBGROUP];
shared uint peaks[SLICES], bins[BINS], totals[THREADS], found_bin, found_rest;
float temperature, peak;
uvec2 seed;

// Keys order as their floats do, with NaN on top. No float has the key 0.
uint key_of(float x) {
    uint bits = floatBitsToUint(x);
    return is_nan(x) ? ~0u : bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}
float float_of(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key & 0x7FFFFFFFu : ~key); }

uint scramble(uint x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
}

// The token with the highest score is a draw from softmax(logits / temperature): the Gumbel-max trick.
uint score(uint key, uint index) {
    if (temperature == 0.0) return key;
    float chance = min((float(scramble(scramble(index ^ seed.x) + seed.y)) + 0.5) / 4294967296.0, 0.99999994);
    return key_of(float_of(key) - temperature * log(-safe_log1p(-chance)));
}

// This thread's four keys of a slice, with 0 for those past the end or below `least`.
#define FIRST(slice) (4u * ((slice) * THREADS + gl_LocalInvocationID.x))
uvec4 load_keys(uint slice, uint least) {
    uvec4 keys = uvec4(0u);
    if (FIRST(slice) >= count) return keys;
    vec4 x = load_float4(logits, F32, FIRST(slice) / 4u);
    [[unroll]] for (uint j = 0u; j < 4u; j++) keys[j] = FIRST(slice) + j < count && key_of(x[j]) >= least ? key_of(x[j]) : 0u;
    return keys;
}

// A leader is (best score, its token, highest key). Of equal scores the first token wins.
uvec3 better(uvec3 a, uvec3 b) { return uvec3(b.x > a.x || (b.x == a.x && b.y < a.y) ? b.xy : a.xy, max(a.z, b.z)); }

uvec3 slice_leader(uint slice, uint least) {
    uvec4 keys = load_keys(slice, least);
    uvec3 leader = uvec3(0u);
    [[unroll]] for (uint j = 0u; j < 4u; j++) {
        if (keys[j] != 0u) leader = better(leader, uvec3(score(keys[j], FIRST(slice) + j), FIRST(slice) + j, keys[j]));
    }
    return leader;
}

uvec3 group_leader(uvec3 leader) {
    uint best = subgroupMax(leader.x);
    leader = uvec3(best, subgroupMin(leader.x == best ? leader.y : ~0u), subgroupMax(leader.z));
    barrier();
    if (subgroupElect()) leaders[gl_SubgroupID] = leader;
    barrier();
    for (uint i = 0u; i < THREADS / SUBGROUP; i++) leader = better(leader, leaders[i]);
    return leader;
}

float mass(uint key) { return key == 0u ? 0.0 : exp(max((float_of(key) - peak) / temperature, -80.0)); }

// The highest key such that the tokens from it upward weigh `wanted` or more, found 11 bits at a time. A token weighs
// its mass times `scale`, or 1 if that is 0. Integer sums make the result independent of the threads' order.
uint cutoff(uint least, uint wanted, float scale) {
    uint t = gl_LocalInvocationID.x, prefix = 0u, known = 0u;
    for (int step = 0; step < 3; step++) {
        uint shift = uint(max(21 - 11 * step, 0));
        for (uint bin = t; bin < BINS; bin += THREADS) bins[bin] = 0u;
        barrier();
        if (t == 0u) found_bin = found_rest = 0u;  // stays, if rounding leaves less weight than is wanted
        for (uint slice = 0u; slice < SLICES; slice++) {
            if (peaks[slice] < max(least, prefix)) continue;
            uvec4 keys = load_keys(slice, least);
            [[unroll]] for (uint j = 0u; j < 4u; j++) {
                uint weight = keys[j] == 0u || (keys[j] & known) != prefix ? 0u : scale == 0.0 ? 1u : uint(mass(keys[j]) * scale + 0.5);
                if (weight != 0u) atomicAdd(bins[(keys[j] & ~known) >> shift], weight);
            }
        }
        barrier();
        uint own = 0u, above = 0u;
        for (uint j = 0u; j < OWN_BINS; j++) own += bins[t * OWN_BINS + j];
        totals[t] = own;
        barrier();
        for (uint other = t + 1u; other < THREADS && own != 0u; other++) above += totals[other];
        for (uint bin = (t + 1u) * OWN_BINS; bin-- > t * OWN_BINS; above += bins[bin]) {
            if (above < wanted && wanted <= above + bins[bin]) found_bin = bin, found_rest = wanted - above;
        }
        barrier();
        prefix |= found_bin << shift, known = ~0u << shift, wanted = found_rest;
    }
    return max(least, prefix);
}

// logits: dense float32 [count]; settings: dense int64 [4], as Sampling.encode writes them; token: one int64;
// partials: int32 [SLICES, 4]. A workgroup finds the leader of each slice of 1,024 logits, and the last one combines them.
void main() {
    uint t = gl_LocalInvocationID.x, top_k = AT_32(settings, 2);
    float top_p = uintBitsToFloat(AT_32(settings, 4));
    temperature = uintBitsToFloat(AT_32(settings, 0));
    seed = AT_32x2(settings, 3);

    uvec3 leader = group_leader(slice_leader(group_index(), 0u));
    if (t == 0u) SliceRef(partials + 16ul * group_index()).v = uvec4(leader, 0u);
    if (!is_last_group(counters, 0u, SLICES)) return;
    for (uint slice = t; slice < SLICES; slice += THREADS) {
        uvec3 other = SliceRef(partials + 16ul * slice).v.xyz;
        peaks[slice] = other.z;
        leader = better(leader, other);
    }
    leader = group_leader(leader);
    peak = float_of(leader.z);

    // The filters only take tokens away, and never the likeliest: if that one leads, it has won.
    bool by_count = top_k > 0u && top_k < count, by_mass = top_p < 1.0;
    if (temperature > 0.0 && (by_count || by_mass) && is_finite(peak) && load_float(logits, F32, leader.y) != peak) {
        uint least = by_count ? cutoff(0u, top_k, 0.0) : 0u;
        if (by_mass) {
            float total = 0.0;
            for (uint slice = 0u; slice < SLICES; slice++) {
                if (peaks[slice] < least) continue;
                uvec4 keys = load_keys(slice, least);
                total += mass(keys.x) + mass(keys.y) + mass(keys.z) + mass(keys.w);
            }
            least = cutoff(least, max(uint(top_p * 2147483648.0), 1u), 2147483648.0 / group_sum(total));
        }
        leader = uvec3(0u);
        for (uint slice = 0u; slice < SLICES; slice++) {
            if (peaks[slice] >= least) leader = better(leader, slice_leader(slice, least));
        }
        leader = group_leader(leader);
    }
    if (t == 0u) {
        if (!is_finite(peak)) raise_fault(0);
        AT_64(token, 0) = uint64_t(leader.y);
    }
}
