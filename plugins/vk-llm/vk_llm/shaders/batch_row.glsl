// For sample_batch.comp: one row's settings, and its logits before and after the bias, the penalties and the mask.
// Tokens are loaded in quads of four. A block is BLOCK_QUADS neighbouring quads, and a row has at most 1,024 blocks.
#ifndef BATCH_ROW_GLSL
#define BATCH_ROW_GLSL
#include "draws.glsl"

CONSTANT int LOGITS_TYPE = F32;
CONSTANT bool IS_ALIGNED = true;  // every row of the logits starts at a multiple of four elements
CONSTANT uint BLOCK_QUADS = 32;

// These are as in slot_sampling.py.
const uint USES_COUNTS = 1u, USES_BIASES = 2u, USES_MASK = 4u, USES_LOGPROBS = 8u;
const uint MAX_COUNT = 0x7FFFu, MAX_LOGPROBS = 20u, RESULT_WORDS = 2u + 2u * MAX_LOGPROBS, NO_TOKEN = ~0u;

#define QUADS ((count + 3u) / 4u)
#define BLOCKS ((QUADS + BLOCK_QUADS - 1u) / BLOCK_QUADS)
#define USES(flag) ((uses & (flag)) != 0u)
// In the last workgroup, each thread looks after four blocks.
#define OWN_BLOCK(j) ((j) * THREADS + gl_LocalInvocationID.x)
// Of the adjusted logits: the best score, that token's key, the highest key, and the block's mass relative to that key.
#define SUMMARY(block) HANDED(summaries, 2u * row * BLOCKS + (block))
// Of the raw logits, at temperature 1. It has only the last two of those fields.
#define RAW_SUMMARY(block) HANDED(summaries, (2u * row + 1u) * BLOCKS + (block))
#define RESULT(word) AT_32(results, row * RESULT_WORDS + (word))

uint row, slot, top_k, uses, top_logprobs;
float top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;

// Reads the fields of RowSettings, and says whether the row is to be sampled.
bool read_settings() {
    uint64_t words = settings + uint64_t(row) * settings_stride * 8ul;
    uvec2 position = AT_32x2(words, 0), wide_slot = AT_32x2(words, 1);
    slot = wide_slot.x;
    temperature = uintBitsToFloat(AT_32(words, 6));
    top_k = AT_32(words, 7);
    top_p = uintBitsToFloat(AT_32(words, 8));
    min_p = uintBitsToFloat(AT_32(words, 9));
    repetition_penalty = uintBitsToFloat(AT_32(words, 10));
    frequency_penalty = uintBitsToFloat(AT_32(words, 11));
    presence_penalty = uintBitsToFloat(AT_32(words, 12));
    uses = AT_32(words, 13);
    top_logprobs = min(AT_32(words, 14), MAX_LOGPROBS);

    // The step of SplitMix64, as in Sampling.encode.
    uint64_t noise = AT_64(words, 2) + AT_64(words, 0) + 0x9E3779B97F4A7C15ul;
    noise = (noise ^ noise >> 30) * 0xBF58476D1CE4E5B9ul;
    noise = (noise ^ noise >> 27) * 0x94D049BB133111EBul;
    noise ^= noise >> 31;
    seed = uvec2(uint(noise), uint(noise >> 32));
    return position.y < 0x80000000u && wide_slot.y == 0u && slot < slots;
}

// Past the end it repeats the last logits. It has no branch, so that several loads can be under way at once.
vec4 load_logits(uint quad) {
    uint64_t start = logits + uint64_t(row) * logits_stride * SIZE_OF(LOGITS_TYPE);
    if (IS_ALIGNED) return load_float4(start, LOGITS_TYPE, min(quad, QUADS - 1u));
    vec4 x;
    [[unroll]] for (uint j = 0u; j < 4u; j++) x[j] = load_float(start, LOGITS_TYPE, min(4u * quad + j, count - 1u));
    return x;
}

// A token that is past the end, or whose logit is minus infinity, gets the key 0.
uvec4 keys_of(vec4 x, uint quad) {
    uvec4 keys;
    [[unroll]] for (uint j = 0u; j < 4u; j++) {
        keys[j] = 4u * quad + j < count && floatBitsToUint(x[j]) != 0xFF800000u ? key_of(x[j]) : 0u;
    }
    return keys;
}

// `precise` makes every pass over a token find the same key.
float penalized(float x, uint entry) {
    if (entry == 0u) return x;
    float times = float(entry & MAX_COUNT);
    precise float repeated = x < 0.0 ? x * repetition_penalty : safe_div(x, repetition_penalty);
    precise float result = repeated - (times * frequency_penalty + min(times, 1.0) * presence_penalty);
    return result;
}

uvec4 adjusted_keys(vec4 raw, uint quad) {
    uvec4 raw_keys = keys_of(raw, quad);
    if (!USES(USES_BIASES | USES_COUNTS | USES_MASK) || quad >= QUADS) return raw_keys;
    precise vec4 x = raw;
    uvec2 entries = USES(USES_COUNTS) ? AT_32x2(counts, slot * QUADS + quad) : uvec2(0u);
    uint allowed = USES(USES_MASK) ? AT_32(masks, slot * ((count + 31u) / 32u) + quad / 8u) >> quad % 8u * 4u : ~0u;
    if (USES(USES_BIASES)) x += load_float4(biases, F32, slot * QUADS + quad);
    [[unroll]] for (uint j = 0u; j < 4u; j++) x[j] = penalized(x[j], entries[j / 2u] >> j % 2u * 16u & 0xFFFFu);
    uvec4 keys = keys_of(x, quad);
    [[unroll]] for (uint j = 0u; j < 4u; j++) {
        // NaN and infinity fail the row even behind the mask: the model has overflowed.
        keys[j] = !is_finite(raw[j]) ? raw_keys[j] : (allowed >> j & 1u) != 0u ? keys[j] : 0u;
    }
    return keys;
}

// The highest key of some tokens, and the sum of their masses relative to it.
struct Mass { uint peak; float sum; };

void add_mass(inout Mass total, uvec4 keys, float heat) {
    uint peak = max(max(max(keys.x, keys.y), max(keys.z, keys.w)), total.peak);
    total.sum *= mass(total.peak, peak, heat);
    [[unroll]] for (uint j = 0u; j < 4u; j++) total.sum += mass(keys[j], peak, heat);
    total.peak = peak;
}

// The last two fields of a summary, from each lane's part of the block.
uvec2 subgroup_mass(Mass own, float heat) {
    uint peak = subgroupMax(own.peak);
    return uvec2(peak, floatBitsToUint(subgroupAdd(own.sum * mass(own.peak, peak, heat))));
}

// The highest keys and the masses of this thread's four blocks.
void load_masses(bool is_raw, out uvec4 peaks, out vec4 sums) {
    [[unroll]] for (uint j = 0u; j < 4u; j++) {
        uint block = min(OWN_BLOCK(j), BLOCKS - 1u);
        uvec4 summary = is_raw ? RAW_SUMMARY(block) : SUMMARY(block);
        peaks[j] = OWN_BLOCK(j) < BLOCKS ? summary.z : 0u;
        sums[j] = uintBitsToFloat(summary.w);
    }
}

// The whole row's mass, relative to its highest key.
float row_mass(uvec4 peaks, vec4 sums, uint peak, float heat) {
    float sum = 0.0;
    [[unroll]] for (uint j = 0u; j < 4u; j++) sum += sums[j] * mass(peaks[j], peak, heat);
    return group_sum(sum);
}
#endif
