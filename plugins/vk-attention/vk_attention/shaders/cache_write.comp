#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t q; uint64_t new_k; uint64_t new_v; uint64_t cosines; uint64_t sines; uint64_t slots;
    uint64_t rotated_q; uint64_t k; uint64_t v; uint64_t strides;
    uint count; uint queries; uint keys; uint table_batch_step; uint table_query_step;
};
#include "rotation.glsl"
CONSTANT int Q_TYPE = NONE; CONSTANT int NEW_K_TYPE = F32; CONSTANT int NEW_V_TYPE = F32;
CONSTANT int ROTATED_Q_TYPE = NONE; CONSTANT int K_TYPE = F32; CONSTANT int V_TYPE = F32;
CONSTANT uint HEADS = 0;  // This is 0 if q needs no rotation.
CONSTANT uint KV_HEADS = 1;
CONSTANT uint DIM = 8;

uint head_start(uint tensor, uint batch, uint head, uint query) {
    uvec4 steps = AT_32x4(strides, tensor);
    return batch * steps.x + head * steps.y + query * steps.z;
}

// q: [batch, HEADS, queries, DIM]; new_k, new_v: [batch, KV_HEADS, queries, DIM], all with `strides`.
// k, v: dense caches [batch, KV_HEADS, keys, DIM]; slots: [queries], from cache_slots.
// rotated_q: dense [batch, queries, HEADS, DIM].
// Rotates q and new_k, and writes the new rows into the caches. Each thread handles one element.
void main() {
    uint i = thread_index();
    if (i >= count || has_fault()) return;
    const uint ALL_HEADS = HEADS + 2u * KV_HEADS;
    uint at = i % DIM, head = i / DIM % ALL_HEADS, token = i / (DIM * ALL_HEADS);
    uint batch = token / queries, query = token % queries, table_row = batch * table_batch_step + query * table_query_step;
    if (head < HEADS) {
        float value = load_rotated(q, Q_TYPE, head_start(0u, batch, head, query), at, table_row);
        store_float(rotated_q, ROTATED_Q_TYPE, (token * HEADS + head) * DIM + at, value);
        return;
    }
    uint kv_head = (head - HEADS) % KV_HEADS, slot = AT_32(slots, query);
    if (slot >= keys) return;
    uint target = ((batch * KV_HEADS + kv_head) * keys + slot) * DIM + at;
    if (head < HEADS + KV_HEADS) store_float(k, K_TYPE, target, load_rotated(new_k, NEW_K_TYPE, head_start(1u, batch, kv_head, query), at, table_row));
    else store_float(v, V_TYPE, target, load_float(new_v, NEW_V_TYPE, head_start(2u, batch, kv_head, query) + at));
}
