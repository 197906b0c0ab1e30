// The product of tiles_matrix.glsl for halves x and a packed weight. Only x passes through shared memory: each lane
// unpacks the weights that it multiplies. Python's side is `tile(call, ..., matrix_units=tuning.direct_tiles)`.
// Include halves.glsl first, and define store_sums as for tiles.glsl. TILE_DEPTH must be 8 * MATRIX.
// To read other rows of x or of the weight, define TILE_LINE as uint, and locate_a and locate_b, as for tiles_matrix.glsl.
#ifndef TILE_LINE
#define locate_a(batch, row) (row)
#define locate_b(batch, col) (col)
#endif
#include "lanes.glsl"

// A step is one block for each lane of a line. `staged` has two stages, and each holds one half of those blocks of x:
// for each band of rows and each of two eighths, the lanes' pairs for two operands, padded against bank conflicts.
const uint EIGHTH = 2u * SUBGROUP + 4u;
#define STAGE (TILE_ROWS / MATRIX * 2u * EIGHTH)
#define TILE_STAGED (2u * STAGE)
#include "tiles_sums.glsl"

// A thread fetches the same eighth of two rows that lie BAND apart. PAIR_THREADS threads share such a pair of rows.
const uint PAIRS = TILE_ROWS / 2u, PAIR_THREADS = 2u * LINE_LANES, FETCHES = (PAIRS * PAIR_THREADS + THREADS - 1u) / THREADS;
#define pair_of(i) (local_index() / PAIR_THREADS + (i) * (THREADS / PAIR_THREADS))
#define fetched_block (local_index() / 2u % LINE_LANES)
#define fetched_eighth (local_index() % 2u)

uvec2 row_starts[FETCHES];
uvec4 next_upper_row[FETCHES], next_lower_row[FETCHES];
Block upper[ACROSS], lower[ACROSS], next_upper[ACROSS], next_lower[ACROSS];
MatrixB right[2u * ACROSS];

void locate_rows(uint i) {
    uint row = tile_row + pair_of(i) / BAND * MATRIX + pair_of(i) % BAND;
    uvec2 lines = min(uvec2(row, row + BAND), rows - 1u);
    uvec2 starts = uvec2(locate_a(tile_batch, lines.x), locate_a(tile_batch, lines.y)) * (X_PITCH / 8u);
    row_starts[i] = uvec2(vk_pinned(starts.x), vk_pinned(starts.y));
}

uint block_within(uint block) { return TILE_RAGGED ? min(block, BLOCKS - 1u) : block; }

void fetch_rows(uint i, uint start, uint stage) {
    uint at = 4u * block_within(start / 32u + fetched_block) + 2u * stage + fetched_eighth;
    next_upper_row[i] = READ_32x4(x, row_starts[i].x + at);
    next_lower_row[i] = READ_32x4(x, row_starts[i].y + at);
}

void stage_rows(uint i, uint start, uint stage) {
    uint pair = pair_of(i);
    if (PAIRS * PAIR_THREADS % THREADS != 0u && pair >= PAIRS) return;
    uint at = stage * STAGE + (pair / BAND * 2u + fetched_eighth) * EIGHTH + pair % BAND * LINE_LANES + fetched_block;
    bvec4 is_past = bvec4(TILE_RAGGED && start / 32u + fetched_block >= BLOCKS);
    uvec4 a = mix(next_upper_row[i], uvec4(0u), is_past), b = mix(next_lower_row[i], uvec4(0u), is_past);
    // The rows alternate, as they do in the registers of NVIDIA's operands.
    staged[at] = uvec4(a.x, b.x, a.y, b.y);
    staged[at + SUBGROUP] = uvec4(a.z, b.z, a.w, b.w);
}

void fetch_columns(uint j, uint start) {
    uint col = tile_col + tile_own_col + j * MATRIX + own_line, block = block_within(start / 32u + own_lane);
    next_upper[j] = fetch_block(locate_b(tile_batch, TILE_WHOLE ? col : min(col, cols - 1u)), block);
    next_lower[j] = fetch_block(locate_b(tile_batch, TILE_WHOLE ? col + BAND : min(col + BAND, cols - 1u)), block);
}

void take_columns(uint j) {
    upper[j] = next_upper[j];
    lower[j] = next_lower[j];
}

void unpack_columns(uint j, uint eighth) {
    uvec4 a = unpack_b(upper[j], eighth), b = unpack_b(lower[j], eighth);
    right[j] = as_right(uvec4(a.xy, b.xy));
    right[ACROSS + j] = as_right(uvec4(a.zw, b.zw));
}

// An eighth makes two operands. `second` says which.
void multiply_band(uint band, uint eighth, uint second) {
    uint first = eighth / 2u * STAGE + ((tile_own_row / MATRIX + band) * 2u + eighth % 2u) * EIGHTH;
    MatrixA left = as_left(staged[first + second * SUBGROUP + gl_SubgroupInvocationID].xzyw);
    VK_UNROLLED(j, ACROSS, tile_sums[band * ACROSS + j] = coopMatMulAdd(left, right[second * ACROSS + j], tile_sums[band * ACROSS + j]))
}

void multiply_eighth(uint eighth, uint next) {
    VK_UNROLLED(j, ACROSS, unpack_columns(j, eighth))
    // By now most of the blocks' registers are free for the next ones.
    if (eighth == 2u) VK_UNROLLED(j, ACROSS, fetch_columns(j, next))
    VK_UNROLLED(band, DOWN, multiply_band(band, eighth, 0u))
    VK_UNROLLED(band, DOWN, multiply_band(band, eighth, 1u))
}

// Multiplies by one stage, and meanwhile fills the other from the step at `source`.
void multiply_stage(uint stage, uint source, uint next) {
    VK_UNROLLED(i, FETCHES, fetch_rows(i, source, 1u - stage))
    barrier();
    multiply_eighth(2u * stage, next);
    multiply_eighth(2u * stage + 1u, next);
    VK_UNROLLED(i, FETCHES, stage_rows(i, source, 1u - stage))
}

void multiply_tile() {
    start_tile();
    VK_UNROLLED(i, FETCHES, locate_rows(i))
    VK_UNROLLED(j, ACROSS, fetch_columns(j, depth_begin))
    VK_UNROLLED(i, FETCHES, fetch_rows(i, depth_begin, 0u))
    VK_UNROLLED(i, FETCHES, stage_rows(i, depth_begin, 0u))
    [[dont_unroll]] for (uint start = depth_begin; start < depth_end; start += TILE_DEPTH) {
        uint next = start + TILE_DEPTH < depth_end ? start + TILE_DEPTH : start;
        VK_UNROLLED(j, ACROSS, take_columns(j))
        multiply_stage(0u, start, next);
        multiply_stage(1u, next, next);
    }
    store_tile();
}
