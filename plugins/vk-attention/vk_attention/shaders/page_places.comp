#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t tables; uint64_t pages; uint64_t offsets; uint64_t places;
    uint batch; uint width; uint queries; uint capacity; uint page_size;
};
CONSTANT int TABLES_TYPE = I64; CONSTANT int PAGES_TYPE = I64; CONSTANT int OFFSETS_TYPE = I64;

// A negative index counts from the end. One that is out of range raises a fault, and becomes 0.
uint checked(uint64_t indices, int type, uint i, uint size) {
    int64_t given = load_int(indices, type, i), index = given < 0l ? given + int64_t(size) : given;
    if (index >= 0l && index < int64_t(size)) return uint(index);
    raise_fault(given);
    return 0u;
}

uint slot_of(uint row) { return checked(pages, PAGES_TYPE, row, capacity) * page_size + checked(offsets, OFFSETS_TYPE, row, page_size); }

// Checks where a step reads and writes a paged cache of `capacity` pages, once for all layers.
// tables: dense integers [batch, width]; pages, offsets: dense integers [batch, queries].
// places: int32 [batch, width + queries], each sequence's pages and then the slots of its new rows.
// A row whose slot the next row repeats, as padding does, gets the slot ~0 and is not written.
void main() {
    uint i = thread_index(), sequence = i / (width + queries), index = i % (width + queries);
    if (sequence >= batch) return;
    if (index < width) {
        AT_32(places, i) = checked(tables, TABLES_TYPE, sequence * width + index, capacity);
        return;
    }
    uint row = sequence * queries + index - width, slot = slot_of(row);
    AT_32(places, i) = row + 1u < batch * queries && slot_of(row + 1u) == slot ? ~0u : slot;
}
