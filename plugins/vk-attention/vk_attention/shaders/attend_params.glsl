// The parameters and helpers that attend.comp and attend_matrix.comp share.
layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t q; uint64_t k; uint64_t v; uint64_t logits; uint64_t spans; uint64_t y; uint64_t places;
    uint queries; uint keys;
    uint q_batch_step; uint q_head_step; uint q_row_step;
    uint k_batch_step; uint k_head_step; uint k_row_step;
    uint v_batch_step; uint v_head_step; uint v_row_step;
};
#include "scores.glsl"
#include "pages.glsl"
CONSTANT uint V_DIM = 8;
CONSTANT uint ROWS = 32;  // Each workgroup takes this many queries.
CONSTANT uint TILE = 16;  // It works through the keys this many at a time.

#define EACH(i, count) [[unroll]] for (uint i = 0u; i < (count); i++)
// NVIDIA's compiler may decline to unroll a long loop, and then keeps the arrays that it indexes in memory.
#define ONE_OF(i, count, step) if ((i) < (count)) { step((i) % (count)); }
#define TWO_OF(i, count, step) ONE_OF(i, count, step) ONE_OF(i + 1u, count, step)
#define EIGHT_OF(i, count, step) TWO_OF(i, count, step) TWO_OF(i + 2u, count, step) TWO_OF(i + 4u, count, step) TWO_OF(i + 6u, count, step)
#define UP_TO_EIGHT(count, step) EIGHT_OF(0u, count, step)
#define UP_TO_32(count, step) EIGHT_OF(0u, count, step) EIGHT_OF(8u, count, step) EIGHT_OF(16u, count, step) EIGHT_OF(24u, count, step)

uint batch, head, first_query, q_base, k_base, v_base;
shared uint first_key, end_key;

void find_queries(uint unit) {
    uint blocks = (queries + ROWS - 1u) / ROWS;
    head = unit % HEADS;
    // The last queries start first, because under a causal mask they have the most keys.
    first_query = (blocks - 1u - unit / HEADS % blocks) * ROWS;
    batch = unit / (HEADS * blocks);
    q_base = batch * q_batch_step + head * q_head_step;
    k_base = batch * k_batch_step + head / GROUP * k_head_step;
    v_base = batch * v_batch_step + head / GROUP * v_head_step;
}

// Where a key, and its value, start in k and v.
uint paged_start(uint key) { return paged_row(page_of_key(places, batch, queries, key), head / GROUP, key) * DIM; }
uint k_start(uint key) { return IS_PAGED ? paged_start(key) : k_base + key * k_row_step; }
uint v_start(uint key) { return IS_PAGED ? paged_start(key) : v_base + key * v_row_step; }

// Sets first_key and end_key to cover every thread's span.
void join_spans(Span span) {
    if (gl_LocalInvocationID.x == 0u) {
        first_key = keys;
        end_key = 0u;
    }
    barrier();
    uint first = subgroupMin(span.first < span.end ? span.first : keys), end = subgroupMax(span.end);
    if (subgroupElect()) {
        atomicMin(first_key, first);
        atomicMax(end_key, end);
    }
    barrier();
}
