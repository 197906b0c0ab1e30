// The product of tiles.glsl on matrix units: float16 operands, float32 sums. Python's side is
// `tile(call, ..., matrix_units=True)`. Include matrix_units.glsl first, and define store_sums as for tiles.glsl, and:
//   uvec4 fetch_a(uint batch, uint row, uint k)   a[row, k : k + 8] as halves, zero past `depth`; 8 | k < depth
//   uvec4 fetch_b(uint batch, uint col, uint k)   likewise
// For packed weights, define B_SPAN (8, 16 or 32 weights a fetch), RawB (what fetch_b returns), and
//   uvec4 unpack_b(RawB raw, uint part)           eight of them, as halves
#ifndef B_SPAN
#define B_SPAN 8u
#define RawB uvec4
#define unpack_b(raw, part) (raw)
#endif

CONSTANT uint TILE_ROWS = 64; CONSTANT uint TILE_COLS = 64; CONSTANT uint TILE_DEPTH = 64;
CONSTANT uint TILE_SUBGROUP_ROWS = 2; CONSTANT uint TILE_SUBGROUP_COLS = 2;
CONSTANT bool TILE_RAGGED = true;  // the last step may reach past `depth`
#include "tiles_common.glsl"

const uint THREADS = TILE_SUBGROUP_ROWS * TILE_SUBGROUP_COLS * SUBGROUP;
const uint PITCH = TILE_DEPTH / 8u + 1u;  // padded against bank conflicts
const uint STAGE = (TILE_ROWS + TILE_COLS) * PITCH;
const uint OWN_ROWS = TILE_ROWS / TILE_SUBGROUP_ROWS, OWN_COLS = TILE_COLS / TILE_SUBGROUP_COLS;
const uint DOWN = OWN_ROWS / MATRIX, ACROSS = OWN_COLS / MATRIX;
const uint A_LINE = TILE_DEPTH / 8u, A_FETCHES = (TILE_ROWS * A_LINE + THREADS - 1u) / THREADS;
const uint B_LINE = TILE_DEPTH / B_SPAN, B_FETCHES = (TILE_COLS * B_LINE + THREADS - 1u) / THREADS;
const uint OUT_PITCH = OWN_COLS / 4u + 1u, OUT_STRIP = MATRIX * OUT_PITCH;
const uint OUT_SIZE = TILE_SUBGROUP_ROWS * TILE_SUBGROUP_COLS * OUT_STRIP;

// Holds the operands' tiles, and afterwards a strip of sums for each subgroup.
shared uvec4 staged[STAGE > OUT_SIZE ? STAGE : OUT_SIZE];
uvec4 next_a[A_FETCHES];
RawB next_b[B_FETCHES];

// Lines past the edge repeat the last one. No fetch has a branch of its own: with one, it is waited for at once.
void fetch_step(uint start) {
    [[unroll]] for (uint i = 0u; i < A_FETCHES; i++) {
        uint item = local_index() + i * THREADS, k = start + item % A_LINE * 8u;
        uint line = TILE_ROWS * A_LINE % THREADS == 0u ? item / A_LINE : min(item / A_LINE, TILE_ROWS - 1u);
        next_a[i] = fetch_a(tile_batch, min(tile_row + line, rows - 1u), TILE_RAGGED && k >= depth ? 0u : k);
    }
    [[unroll]] for (uint i = 0u; i < B_FETCHES; i++) {
        uint item = local_index() + i * THREADS, k = start + item % B_LINE * B_SPAN;
        uint line = TILE_COLS * B_LINE % THREADS == 0u ? item / B_LINE : min(item / B_LINE, TILE_COLS - 1u);
        next_b[i] = fetch_b(tile_batch, min(tile_col + line, cols - 1u), TILE_RAGGED && k >= depth ? 0u : k);
    }
}

void stage_step(uint start) {
    [[unroll]] for (uint i = 0u; i < A_FETCHES; i++) {
        uint item = local_index() + i * THREADS;
        bool is_past = TILE_RAGGED && start + item % A_LINE * 8u >= depth;
        if (TILE_ROWS * A_LINE % THREADS == 0u || item < TILE_ROWS * A_LINE)
            staged[item / A_LINE * PITCH + item % A_LINE] = is_past ? uvec4(0u) : next_a[i];
    }
    [[unroll]] for (uint i = 0u; i < B_FETCHES; i++) {
        uint item = local_index() + i * THREADS;
        uint first = (TILE_ROWS + item / B_LINE) * PITCH + item % B_LINE * (B_SPAN / 8u);
        bool is_past = TILE_RAGGED && start + item % B_LINE * B_SPAN >= depth;
        if (TILE_COLS * B_LINE % THREADS != 0u && item >= TILE_COLS * B_LINE) continue;
        [[unroll]] for (uint part = 0u; part < B_SPAN / 8u; part++)
            staged[first + part] = mix(unpack_b(next_b[i], part), uvec4(0u), bvec4(is_past));
    }
}

void multiply_tile() {
    find_tile();
    uint own_row = gl_SubgroupID % TILE_SUBGROUP_ROWS * OWN_ROWS, own_col = gl_SubgroupID / TILE_SUBGROUP_ROWS * OWN_COLS;
    MatrixSum sums[DOWN * ACROSS];
    [[unroll]] for (uint i = 0u; i < DOWN * ACROSS; i++) sums[i] = MatrixSum(0.0);

    if (depth_begin < depth_end) fetch_step(depth_begin);
    for (uint start = depth_begin; start < depth_end; start += TILE_DEPTH) {
        stage_step(start);
        barrier();
        if (start + TILE_DEPTH < depth_end) fetch_step(start + TILE_DEPTH);
        [[unroll]] for (uint k = 0u; k < TILE_DEPTH / 8u; k += MATRIX / 8u) {
            MatrixB b[ACROSS];
            [[unroll]] for (uint j = 0u; j < ACROSS; j++)
                coopMatLoad(b[j], staged, (TILE_ROWS + own_col + j * MATRIX) * PITCH + k, PITCH, COLUMN_MAJOR);
            [[unroll]] for (uint i = 0u; i < DOWN; i++) {
                MatrixA a;
                coopMatLoad(a, staged, (own_row + i * MATRIX) * PITCH + k, PITCH, ROW_MAJOR);
                [[unroll]] for (uint j = 0u; j < ACROSS; j++) sums[i * ACROSS + j] = coopMatMulAdd(a, b[j], sums[i * ACROSS + j]);
            }
        }
        barrier();
    }

    // One strip at a time, so that the epilogue's code appears once.
    uint strip = gl_SubgroupID * OUT_STRIP;
    [[dont_unroll]] for (uint turn = 0u; turn < DOWN; turn++) {
        subgroupBarrier();
        [[unroll]] for (uint i = 0u; i < DOWN; i++) {
            if (i != turn) continue;
            [[unroll]] for (uint j = 0u; j < ACROSS; j++)
                coopMatStore(sums[i * ACROSS + j], staged, strip + j * (MATRIX / 4u), OUT_PITCH, ROW_MAJOR);
        }
        subgroupBarrier();
        [[unroll]] for (uint first = 0u; first < MATRIX * OWN_COLS / 4u; first += SUBGROUP) {
            uint item = first + gl_SubgroupInvocationID, row = item / (OWN_COLS / 4u), quad = item % (OWN_COLS / 4u);
            if (MATRIX * OWN_COLS / 4u % SUBGROUP != 0u && row >= MATRIX) continue;
            emit(own_row + turn * MATRIX + row, own_col + 4u * quad, uintBitsToFloat(staged[strip + row * OUT_PITCH + quad]));
        }
    }
    finish_tile();
}
