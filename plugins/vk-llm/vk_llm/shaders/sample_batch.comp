#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t logits; uint64_t settings; uint64_t results; uint64_t tokens; uint64_t counts; uint64_t biases;
    uint64_t masks; uint64_t leaders; uint64_t summaries; uint64_t counters;
    uint count; uint slots; uint logits_stride; uint settings_stride; uint row_groups; uint subgroup_blocks;
};
#include "batch_row.glsl"
#include "batch_filters.glsl"
#include "batch_logprobs.glsl"

// This thread's leader over its subgroup's blocks. It also writes those summaries that the row's settings need.
uvec4 read_blocks(uint first) {
    uvec4 leader = uvec4(0u);
    uint quad = first * BLOCK_QUADS + gl_SubgroupInvocationID;
    vec4 next = load_logits(quad);
    for (uint block = first; block < min(first + subgroup_blocks, BLOCKS); block++) {
        uvec4 own = uvec4(0u);
        Mass adjusted = Mass(0u, 0.0), raw = Mass(0u, 0.0);
        for (; quad < (block + 1u) * BLOCK_QUADS; quad += SUBGROUP) {
            vec4 x = next;
            next = load_logits(quad + SUBGROUP);
            uvec4 keys = adjusted_keys(x, quad);
            own = better(own, leader_of(keys, 4u * quad));
            if (IS_FILTERED) add_mass(adjusted, keys, temperature);
            if (USES(USES_LOGPROBS)) add_mass(raw, keys_of(x, quad), 1.0);
        }
        leader = better(leader, own);
        if (IS_FILTERED) {
            uvec4 summary = uvec4(subgroup_leader(own).xz, subgroup_mass(adjusted, temperature));
            if (subgroupElect()) SUMMARY(block) = summary;
        }
        if (USES(USES_LOGPROBS)) {
            uvec4 summary = uvec4(0u, 0u, subgroup_mass(raw, 1.0));
            if (subgroupElect()) RAW_SUMMARY(block) = summary;
        }
    }
    return leader;
}

void keep(uint token) {
    RESULT(0u) = token;
    AT_64(tokens, slot) = uint64_t(token);
    if (!USES(USES_COUNTS)) return;
    uint place = slot * 4u * QUADS + token, entry = uint(AT_16(counts, place));
    if ((entry & MAX_COUNT) != MAX_COUNT) AT_16(counts, place) = uint16_t(entry + 1u);
}

// logits: float [rows, count] and settings: int64 [rows, SETTINGS_WORDS], each with dense rows that lie a stride apart.
// The rest are dense. results: int32 [rows, RESULT_WORDS]; tokens: int64 [slots]; counts: int16 [slots, 4 QUADS];
// biases: float32 [slots, 4 QUADS]; masks: int32 [slots, ceil(count / 32)]; leaders: int32 [rows, row_groups, 4];
// summaries: int32 [rows, 2, BLOCKS, 4]. A row has `row_groups` workgroups, whose subgroups each read `subgroup_blocks`
// blocks. The last workgroup of a row to finish chooses its token. No sum depends on how the blocks were shared out.
void main() {
    uint t = gl_LocalInvocationID.x, group = group_index() % row_groups;
    row = group_index() / row_groups;
    bool is_sampled = read_settings();
    uvec4 leader = uvec4(0u);
    if (is_sampled) {
        leader = group_leader(read_blocks((group * (THREADS / SUBGROUP) + gl_SubgroupID) * subgroup_blocks));
        if (t == 0u) HANDED(leaders, group_index()) = leader;
        if (!is_last_group(counters, row, row_groups)) return;
        for (uint other = t; other < row_groups; other += THREADS) leader = better(leader, HANDED(leaders, row * row_groups + other));
        leader = group_leader(leader);
    } else if (group != 0u) {
        return;
    }

    // One thread writes the whole result, so that its later stores replace these.
    if (t == 0u) {
        [[unroll]] for (uint pair = 0u; pair < RESULT_WORDS / 2u; pair++) AT_32x2(results, row * (RESULT_WORDS / 2u) + pair) = uvec2(NO_TOKEN, 0u);
    }
    if (!is_finite(float_of(leader.w))) {  // the key 0, for no token at all, is not finite either
        if (is_sampled && t == 0u) AT_64(tokens, slot) = 0ul;
        return;
    }
    // The filters only take tokens away, and never the likeliest: if that one leads, it has won.
    if (IS_FILTERED && leader.z != leader.w) {
        leader = filtered(leader);
        barrier();  // every thread has read the counts before they change
    }
    if (t == 0u) keep(leader.y);
    if (USES(USES_LOGPROBS)) write_logprobs(leader.y);
}
