#version 460
#include "vkcore.glsl"
#include "draws.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t logits; uint64_t settings; uint64_t token; uint64_t partials; uint64_t counters; uint count;
};
CONSTANT uint SLICES = 1;
const uint BINS = 2048u, OWN_BINS = BINS / THREADS;

shared uint peaks[SLICES], bins[BINS], totals[THREADS], found_bin, found_rest;
uint peak;

// This thread's four keys of a slice, with 0 for those past the end or below `least`.
#define FIRST(slice) (4u * ((slice) * THREADS + gl_LocalInvocationID.x))
uvec4 load_keys(uint slice, uint least) {
    uvec4 keys = uvec4(0u);
    if (FIRST(slice) >= count) return keys;
    vec4 x = load_float4(logits, F32, FIRST(slice) / 4u);
    [[unroll]] for (uint j = 0u; j < 4u; j++) keys[j] = FIRST(slice) + j < count && key_of(x[j]) >= least ? key_of(x[j]) : 0u;
    return keys;
}

uvec4 slice_leader(uint slice, uint least) { return leader_of(load_keys(slice, least), FIRST(slice)); }

float mass(uint key) { return mass(key, peak, temperature); }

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

    uvec4 leader = group_leader(slice_leader(group_index(), 0u));
    if (t == 0u) HANDED(partials, group_index()) = leader;
    if (!is_last_group(counters, 0u, SLICES)) return;
    for (uint slice = t; slice < SLICES; slice += THREADS) {
        uvec4 other = HANDED(partials, slice);
        peaks[slice] = other.w;
        leader = better(leader, other);
    }
    leader = group_leader(leader);
    peak = leader.w;

    // The filters only take tokens away, and never the likeliest: if that one leads, it has won.
    bool by_count = top_k > 0u && top_k < count, by_mass = top_p < 1.0;
    if (temperature > 0.0 && (by_count || by_mass) && is_finite(float_of(peak)) && leader.z != peak) {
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
        leader = uvec4(0u);
        for (uint slice = 0u; slice < SLICES; slice++) {
            if (peaks[slice] >= least) leader = better(leader, slice_leader(slice, least));
        }
        leader = group_leader(leader);
    }
    if (t == 0u) {
        if (!is_finite(float_of(peak))) raise_fault(0);
        AT_64(token, 0) = uint64_t(leader.y);
    }
}
