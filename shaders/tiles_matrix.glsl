// The product of tiles.glsl on matrix units: float16 operands, float32 sums. Python's side is
// `tile(call, ..., matrix_units=True)`. Include matrix_units.glsl first, and define store_sums as for tiles.glsl, and:
//   uvec4 fetch_a(uint batch, uint row, uint k)   a[row, k : k + 8] as halves, zero past `depth`; 8 | k < depth
//   uvec4 fetch_b(uint batch, uint col, uint k)   likewise
// For packed weights, define B_SPAN (8, 16 or 32 weights a fetch), RawB (what fetch_b returns), and
//   uvec4 unpack_b(RawB raw, uint part)           eight of them, as halves
// To work out only once where a row starts, define TILE_LINE, a type, and these two. The fetches are then given their
// results in place of `row` and `col`.
//   TILE_LINE locate_a(uint batch, uint row)
//   TILE_LINE locate_b(uint batch, uint col)
#ifndef B_SPAN
#define B_SPAN 8u
#define RawB uvec4
#define unpack_b(raw, part) (raw)
#endif
#ifndef TILE_LINE
#define TILE_LINE uint
#define locate_a(batch, row) (row)
#define locate_b(batch, col) (col)
#endif

// The matrices need not be square here. One product takes MATRIX rows of a and SUM_COLS of b, SUM_TERMS long.
CONSTANT uint VK_MATRIX_COLS = 16; CONSTANT uint VK_MATRIX_DEPTH = 16;
#define SUM_ROWS MATRIX
#define SUM_COLS VK_MATRIX_COLS
#define SUM_TERMS VK_MATRIX_DEPTH
#define TileSum coopmat<float, gl_ScopeSubgroup, SUM_ROWS, SUM_COLS, gl_MatrixUseAccumulator>

// `staged` has VK_LINES lines. Line i holds every row of both operands that is i modulo VK_LINES, and is padded against
// bank conflicts.
const uint VK_LINES = SUM_ROWS > SUM_COLS ? SUM_ROWS : SUM_COLS;
#define A_LINE (TILE_DEPTH / 8u)
#define PITCH ((TILE_ROWS + TILE_COLS) / VK_LINES * A_LINE + 1u)
#define TILE_STAGED (VK_LINES * PITCH)
#include "tiles_sums.glsl"

const uint A_FETCHES = (TILE_ROWS * A_LINE + THREADS - 1u) / THREADS;
const uint B_LINE = TILE_DEPTH / B_SPAN, B_FETCHES = (TILE_COLS * B_LINE + THREADS - 1u) / THREADS;
const uint TILE_PARTS = TILE_DEPTH / SUM_TERMS;
// A burst of loads holds up the reads of shared memory behind it. So a large tile spreads the next step's fetches over
// this many of its first slots, which are explained below.
const uint TILE_SPREAD = DOWN * ACROSS >= 8u ? TILE_PARTS : 0u;

TILE_LINE vk_a_lines[A_FETCHES], vk_b_lines[B_FETCHES];
uvec4 next_a[A_FETCHES];
RawB next_b[B_FETCHES];
uint vk_a_place, vk_b_place;  // Where this thread's first fetch of each operand goes in `staged`.
coopmat<float16_t, gl_ScopeSubgroup, SUM_ROWS, SUM_TERMS, gl_MatrixUseA> vk_left;
coopmat<float16_t, gl_ScopeSubgroup, SUM_TERMS, SUM_COLS, gl_MatrixUseB> vk_right[ACROSS];

uint vk_place(uint line, uint eight) { return line % VK_LINES * PITCH + line / VK_LINES * A_LINE + eight; }

// The line, and the piece of it, that this thread fetches in its turn `i`, if a line has `pieces`.
uvec2 vk_item(uint i, uint pieces) {
    uint line = local_index() / pieces;
    // Eight lanes store at once. If they cover two lines, those must lie four apart to be in different banks.
    if (pieces == 4u && THREADS % 32u == 0u) line = line & ~7u | (line & 1u) << 2 | line >> 1 & 3u;
    return uvec2(line + i * (THREADS / pieces), local_index() % pieces);
}

// Lines past the edge repeat the last one. No fetch has a branch of its own: with one, it is waited for at once.
void vk_fetch_a(uint i, uint start) {
    uint k = start + vk_item(i, A_LINE).y * 8u;
    next_a[i] = fetch_a(tile_batch, vk_a_lines[i], TILE_RAGGED && k >= depth ? 0u : k);
}

void vk_fetch_b(uint i, uint start) {
    uint k = start + vk_item(i, B_LINE).y * B_SPAN;
    next_b[i] = fetch_b(tile_batch, vk_b_lines[i], TILE_RAGGED && k >= depth ? 0u : k);
}

// Issues share number `turn` of a step's fetches, which are cut into `turns` shares.
void fetch_step(uint start, uint turn, uint turns) {
    VK_UNROLLED(i, A_FETCHES, if (i * turns / (A_FETCHES + B_FETCHES) == turn) vk_fetch_a(i, start))
    VK_UNROLLED(i, B_FETCHES, if ((A_FETCHES + i) * turns / (A_FETCHES + B_FETCHES) == turn) vk_fetch_b(i, start))
}

void vk_stage_a(uint i, uint start) {
    uvec2 item = vk_item(i, A_LINE);
    if (TILE_ROWS * A_LINE % THREADS != 0u && item.x >= TILE_ROWS) return;
    uint at = THREADS / A_LINE % VK_LINES == 0u ? vk_a_place + vk_place(i * (THREADS / A_LINE), 0u) : vk_place(item.x, item.y);
    staged[at] = mix(next_a[i], uvec4(0u), bvec4(TILE_RAGGED && start + item.y * 8u >= depth));
}

void vk_stage_b(uint i, uint start) {
    uvec2 item = vk_item(i, B_LINE);
    if (TILE_COLS * B_LINE % THREADS != 0u && item.x >= TILE_COLS) return;
    uint at = THREADS / B_LINE % VK_LINES == 0u
        ? vk_b_place + vk_place(i * (THREADS / B_LINE), 0u) : vk_place(TILE_ROWS + item.x, item.y * (B_SPAN / 8u));
    bvec4 is_past = bvec4(TILE_RAGGED && start + item.y * B_SPAN >= depth);
    [[unroll]] for (uint part = 0u; part < B_SPAN / 8u; part++) staged[at + part] = mix(unpack_b(next_b[i], part), uvec4(0u), is_past);
}

void stage_step(uint start) {
    VK_UNROLLED(i, A_FETCHES, vk_stage_a(i, start))
    VK_UNROLLED(i, B_FETCHES, vk_stage_b(i, start))
}

// Where matrix i starts, among those of `size` rows that follow row `own`. The first form is a constant offset.
#define vk_matrix_place(own, size, i, eight) \
    (size == VK_LINES ? (own) / VK_LINES * A_LINE + (eight + (i) * A_LINE) : vk_place((own) + (i) * size, eight))

// A step is cut into parts of SUM_TERMS terms, and a slot is one band of one part. This loads a slot's operands.
void vk_load_slot(uint slot) {
    uint first = slot / DOWN * (SUM_TERMS / 8u), right = TILE_ROWS + tile_own_col;
    if (slot % DOWN == 0u) VK_UNROLLED(j, ACROSS, coopMatLoad(vk_right[j], staged, vk_matrix_place(right, SUM_COLS, j, first), PITCH, COLUMN_MAJOR))
    coopMatLoad(vk_left, staged, vk_matrix_place(tile_own_row, SUM_ROWS, slot % DOWN, first), PITCH, ROW_MAJOR);
}

void vk_multiply_slot(uint slot) {
    uint first = slot % DOWN * ACROSS;
    VK_UNROLLED(j, ACROSS, tile_sums[first + j] = coopMatMulAdd(vk_left, vk_right[j], tile_sums[first + j]))
}

void vk_fetching_slot(uint slot, uint next) {
    vk_load_slot(slot);
    fetch_step(next, slot, TILE_SPREAD);
    subgroupBarrier();  // This keeps the compiler from moving the fetches.
    vk_multiply_slot(slot);
}

void vk_plain_slot(uint slot) {
    if (slot < TILE_SPREAD) return;
    vk_load_slot(slot);
    vk_multiply_slot(slot);
}

void vk_plain_part(uint part) { VK_UNROLLED(band, DOWN, vk_plain_slot(part * DOWN + band)) }

void multiply_tile() {
    start_tile();
    vk_a_place = vk_pinned(vk_place(vk_item(0u, A_LINE).x, vk_item(0u, A_LINE).y));
    vk_b_place = vk_pinned(vk_place(TILE_ROWS + vk_item(0u, B_LINE).x, vk_item(0u, B_LINE).y * (B_SPAN / 8u)));
    VK_UNROLLED(i, A_FETCHES, vk_a_lines[i] = locate_a(tile_batch, min(tile_row + vk_item(i, A_LINE).x, rows - 1u)))
    VK_UNROLLED(i, B_FETCHES, vk_b_lines[i] = locate_b(tile_batch, min(tile_col + vk_item(i, B_LINE).x, cols - 1u)))
    if (depth_begin < depth_end) {
        fetch_step(depth_begin, 0u, 1u);
        stage_step(depth_begin);
    }
    // A turn stages what it fetched, even the last, which fetches its own step again. A load that is used only in the
    // next turn, or under a condition, is waited for too soon by NVIDIA's compiler.
    [[dont_unroll]] for (uint start = depth_begin; start < depth_end; start += TILE_DEPTH) {
        uint next = start + TILE_DEPTH < depth_end ? start + TILE_DEPTH : start;
        if (TILE_SPREAD == 0u) fetch_step(next, 0u, 1u);
        barrier();
        VK_UNROLLED(slot, TILE_SPREAD, vk_fetching_slot(slot, next))
        VK_UNROLLED(part, TILE_PARTS, vk_plain_part(part))
        barrier();
        stage_step(next);
    }
    store_tile();
}
