// For sample_batch.comp: the logprobs of the raw logits, which the last workgroup works out from the summaries.
#ifndef BATCH_LOGPROBS_GLSL
#define BATCH_LOGPROBS_GLSL
#include "batch_row.glsl"

// Here a leader's score is its raw key, so leaders come in the order of the list of top tokens.
// This gives the block's next token after `last` in that order. Every subgroup finds it for itself.
uvec4 next_in_block(uint block, uvec4 last) {
    uvec4 leader = uvec4(0u);
    for (uint quad = block * BLOCK_QUADS + gl_SubgroupInvocationID; quad < (block + 1u) * BLOCK_QUADS; quad += SUBGROUP) {
        uvec4 keys = keys_of(load_logits(quad), quad);
        [[unroll]] for (uint j = 0u; j < 4u; j++) {
            uint token = 4u * quad + j;
            if (keys[j] < last.x || (keys[j] == last.x && token > last.y)) leader = better(leader, uvec4(keys[j], token, 0u, 0u));
        }
    }
    return subgroup_leader(leader);
}

// The highest of all threads' keys, and its block.
uvec2 best_block(uvec4 keys) {
    uvec4 leader = uvec4(0u);
    [[unroll]] for (uint j = 0u; j < 4u; j++) leader = better(leader, uvec4(keys[j], OWN_BLOCK(j), 0u, 0u));
    return group_leader(leader).xy;
}

void write_logprobs(uint chosen) {
    uvec4 heads;  // of each of this thread's blocks, the highest key that is not listed yet
    vec4 sums;
    load_masses(true, heads, sums);
    uvec2 best = best_block(heads);
    float peak = float_of(best.x), log_total = safe_log(row_mass(heads, sums, best.x, 1.0));
    bool is_writer = gl_LocalInvocationID.x == 0u;
    if (is_writer) RESULT(1u) = floatBitsToUint(load_logits(chosen / 4u)[chosen % 4u] - peak - log_total);

    uvec4 last = uvec4(~0u);
    for (uint rank = 1u; rank <= top_logprobs && best.x != 0u; rank++) {
        last = next_in_block(best.y, last);
        if (is_writer) RESULT(2u * rank) = last.y, RESULT(2u * rank + 1u) = floatBitsToUint(float_of(last.x) - peak - log_total);
        uint next = next_in_block(best.y, last).x;
        [[unroll]] for (uint j = 0u; j < 4u; j++) heads[j] = OWN_BLOCK(j) == best.y ? next : heads[j];
        best = best_block(heads);
    }
}
#endif
