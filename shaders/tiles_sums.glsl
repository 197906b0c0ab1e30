// The sums of a tile on matrix units, and how they are stored. A kernel calls start_tile(), adds its products to
// `tile_sums`, and calls store_tile(). Include matrix_units.glsl first, and define store_sums as for tiles.glsl.
// Also define TILE_STAGED, the number of uvec4 that the kernel needs in `staged` for its operands.
CONSTANT uint TILE_ROWS = 64; CONSTANT uint TILE_COLS = 64; CONSTANT uint TILE_DEPTH = 64;
CONSTANT uint TILE_SUBGROUP_ROWS = 2; CONSTANT uint TILE_SUBGROUP_COLS = 2;
CONSTANT bool TILE_RAGGED = true;  // the last step may reach past `depth`
#include "tiles_common.glsl"
// The rows, columns and type of one matrix of sums. They are those of matrix_units.glsl unless the kernel has its own.
#ifndef TileSum
#define SUM_ROWS MATRIX
#define SUM_COLS MATRIX
#define TileSum MatrixSum
#endif

const uint THREADS = TILE_SUBGROUP_ROWS * TILE_SUBGROUP_COLS * SUBGROUP;
// A subgroup's own part of the tile has DOWN bands of ACROSS matrices.
const uint OWN_ROWS = TILE_ROWS / TILE_SUBGROUP_ROWS, OWN_COLS = TILE_COLS / TILE_SUBGROUP_COLS;
const uint DOWN = OWN_ROWS / SUM_ROWS, ACROSS = OWN_COLS / SUM_COLS;
const uint OUT_QUADS = OWN_COLS / 4u, OUT_PITCH = OUT_QUADS + 1u, OUT_STRIP = SUM_ROWS * OUT_PITCH;
const uint OUT_SIZE = TILE_SUBGROUP_ROWS * TILE_SUBGROUP_COLS * OUT_STRIP;

// Holds the operands, and afterwards a band of sums for each subgroup.
shared uvec4 staged[TILE_STAGED > OUT_SIZE ? TILE_STAGED : OUT_SIZE];
TileSum tile_sums[DOWN * ACROSS];
uint tile_own_row, tile_own_col;  // Where this subgroup's part starts within the tile.

void vk_clear_band(uint band) {
    TileSum zero = TileSum(0.0);
    VK_UNROLLED(j, ACROSS, tile_sums[band * ACROSS + j] = zero)
}

void start_tile() {
    find_tile();
    tile_own_row = gl_SubgroupID % TILE_SUBGROUP_ROWS * OWN_ROWS;
    tile_own_col = gl_SubgroupID / TILE_SUBGROUP_ROWS * OWN_COLS;
    VK_UNROLLED(band, DOWN, vk_clear_band(band))
}

void vk_stage_band(uint band) {
    uint strip = gl_SubgroupID * OUT_STRIP;
    VK_UNROLLED(j, ACROSS, coopMatStore(tile_sums[band * ACROSS + j], staged, strip + j * (SUM_COLS / 4u), OUT_PITCH, ROW_MAJOR))
}

// OUT_LANES lanes, a power of two, share a row of the band. Each lane then keeps to few columns, so that what depends
// only on the column is loaded once.
const uint OUT_EVEN = OUT_QUADS & (0u - OUT_QUADS), OUT_LANES = OUT_EVEN < SUBGROUP ? OUT_EVEN : SUBGROUP;
const uint OUT_ROWS = SUBGROUP / OUT_LANES, OUT_PASSES = (SUM_ROWS + OUT_ROWS - 1u) / OUT_ROWS;
const uint OUT_TURNS = OUT_PASSES * OUT_QUADS / OUT_LANES;

void vk_emit_quad(uint band, uint turn, bool is_inside) {
    uint row = turn % OUT_PASSES * OUT_ROWS + gl_SubgroupInvocationID / OUT_LANES;
    uint quad = turn / OUT_PASSES * OUT_LANES + gl_SubgroupInvocationID % OUT_LANES;
    if (SUM_ROWS % OUT_ROWS != 0u && row >= SUM_ROWS) return;
    vec4 found = uintBitsToFloat(staged[gl_SubgroupID * OUT_STRIP + row * OUT_PITCH + quad]);
    if (is_inside || tile_holds(tile_own_row + band * SUM_ROWS + row, tile_own_col + 4u * quad))
        vk_emit_inside(tile_own_row + band * SUM_ROWS + row, tile_own_col + 4u * quad, found);
}

// It takes one band at a time, so that the epilogue's code is not repeated for each.
void store_tile() {
    barrier();
    [[dont_unroll]] for (uint band = 0u; band < DOWN; band++) {
        subgroupBarrier();
        VK_UNROLLED(i, DOWN, if (i == band) vk_stage_band(i))
        subgroupBarrier();
        // With no branch between a lane's results, the loads for all of them are in flight together.
        bool is_inside = tile_holds(tile_own_row + (band + 1u) * SUM_ROWS - 1u, tile_own_col + OWN_COLS - 1u);
        if (is_inside) VK_UNROLLED(turn, OUT_TURNS, vk_emit_quad(band, turn, true))
        if (!TILE_WHOLE) {
            if (is_inside || !tile_holds(tile_own_row + band * SUM_ROWS, tile_own_col)) continue;
            [[dont_unroll]] for (uint turn = 0u; turn < OUT_TURNS; turn++) vk_emit_quad(band, turn, false);
        }
    }
    finish_tile();
}
