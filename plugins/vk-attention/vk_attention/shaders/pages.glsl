// Finds keys in a paged cache, [pages, KV_HEADS, PAGE, DIM]. It needs the push constant `keys`.
// `places` is what page_places.comp writes: for each sequence its keys / PAGE pages, and then a slot for each query.
// Slot s is row s % PAGE of page s / PAGE.
#include "readonly.glsl"
CONSTANT uint PAGE = 0;  // The keys in a page, or 0 if the cache is not paged.
CONSTANT uint PAGES = 1;  // The pages in the cache. Places are kept within it, since a file may get them from any op.
const bool IS_PAGED = PAGE != 0u;
const uint PAGE_KEYS = IS_PAGED ? PAGE : 1u;

uint place_at(uint64_t places, uint batch, uint queries, uint index) {
    return READ_32(places, batch * (keys / PAGE_KEYS + queries) + index);
}
uint page_of_key(uint64_t places, uint batch, uint queries, uint key) {
    return min(place_at(places, batch, queries, key / PAGE_KEYS), PAGES - 1u);
}
uint slot_of_query(uint64_t places, uint batch, uint queries, uint query) { return place_at(places, batch, queries, keys / PAGE_KEYS + query); }

// The number of a head's row in the whole cache.
uint paged_row(uint page, uint kv_head, uint key) { return (page * KV_HEADS + kv_head) * PAGE_KEYS + key % PAGE_KEYS; }
