#version 460
#include "vkcore.glsl"
#include "math.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t q; uint64_t new_k; uint64_t new_v; uint64_t cosines; uint64_t sines; uint64_t gains; uint64_t slots;
    uint64_t rotated_q; uint64_t k; uint64_t v; uint64_t strides;
    uint count; uint queries; uint keys; uint table_batch_step; uint table_query_step;
};
CONSTANT int Q_TYPE = NONE; CONSTANT int NEW_K_TYPE = F32; CONSTANT int NEW_V_TYPE = F32;
CONSTANT int ROTATED_Q_TYPE = NONE; CONSTANT int K_TYPE = F32; CONSTANT int V_TYPE = F32;
CONSTANT uint HEADS = 0;  // This is 0 if q is used as it is.
CONSTANT uint KV_HEADS = 1;
CONSTANT uint DIM = 8;
#include "rotation.glsl"
#include "pages.glsl"

uint head_start(uint role, uint batch, uint head, uint query) {
    uvec4 steps = AT_32x4(strides, role);
    return batch * steps.x + head * steps.y + query * steps.z;
}

// q: [batch, HEADS, queries, DIM]; new_k, new_v: [batch, KV_HEADS, queries, DIM], all with `strides`.
// k, v: dense caches [batch, KV_HEADS, keys, DIM]; slots: [queries], from cache_slots.
// If the caches are paged, `slots` holds the places of pages.glsl.
// rotated_q: dense [batch, queries, HEADS, DIM].
// Normalizes and rotates q and new_k, and writes the new rows into the caches. There are `count` heads in all.
void main() {
    uint i = group_index() * (WORKGROUP / HEAD_LANES) + local_index() / HEAD_LANES;
    if (i >= count || has_fault()) return;
    const uint ALL_HEADS = HEADS + 2u * KV_HEADS;
    uint head = i % ALL_HEADS, token = i / ALL_HEADS;
    uint batch = token / queries, query = token % queries, table_row = batch * table_batch_step + query * table_query_step;
    if (head < HEADS) {
        load_head(q, Q_TYPE, head_start(QUERY, batch, head, query), QUERY, table_row);
        store_head(rotated_q, ROTATED_Q_TYPE, (token * HEADS + head) * DIM);
        return;
    }
    uint kv_head = (head - HEADS) % KV_HEADS, slot = IS_PAGED ? slot_of_query(slots, batch, queries, query) : AT_32(slots, query);
    uint target = (IS_PAGED ? paged_row(slot / PAGE_KEYS, kv_head, slot) : (batch * KV_HEADS + kv_head) * keys + slot) * DIM;
    bool is_kept = slot < (IS_PAGED ? PAGES * PAGE_KEYS : keys);
    if (head < HEADS + KV_HEADS) {
        load_head(new_k, NEW_K_TYPE, head_start(KEY, batch, kv_head, query), KEY, table_row);
        if (is_kept) store_head(k, K_TYPE, target);
    } else {
        load_head(new_v, NEW_V_TYPE, head_start(VALUE, batch, kv_head, query), VALUE, 0u);
        if (is_kept) store_head(v, V_TYPE, target);
    }
}
