// What the products share that multiply a tile of pairs by their expert's rows. Each tile of group.comp is one batch.
//
// x: dense [pairs / FAN, depth]; the weight: [experts * cols, depth]; bias: [experts * cols] or none; tiles: from
// group.comp. y: [pairs, cols]. y = epilogue(x @ weight[expert].T + bias[expert]).
layout(push_constant) uniform Params {
    VK_HEADER; TILE_PARAMS; EPILOGUE_PARAMS;
    uint64_t x; uint64_t packed; uint64_t scales; uint64_t table; uint64_t bias; uint64_t tiles;
};
#include "epilogue.glsl"
#include "rows.glsl"
#ifdef MatrixA
#ifdef FLOAT_WEIGHT
#include "half_rows.glsl"
#else
#include "halves.glsl"
#endif
#endif

uint own_tile, own_expert, own_rows;  // `own_tile` is where the tile starts in `tiles`.

// Returns false if the tile is empty. `groups` workgroups share each tile's columns and depth.
bool find_expert(uint groups) {
    own_tile = group_index() / groups * (rows + 2u);
    own_rows = READ_32(tiles, own_tile);
    if (own_rows == 0u) return false;
    own_expert = READ_32(tiles, own_tile + 1u);
    return true;
}
// From here on, the tiled product sees only the rows that the tile holds.
#define rows own_rows
#define multiply_group() if (find_expert((cols + TILE_COLS - 1u) / TILE_COLS * TILE_SPLITS)) multiply_tile()

#define TILE_LINE uint
uint pair_in(uint row) { return READ_32(tiles, own_tile + 2u + row); }
uint locate_a(uint batch, uint row) { return pair_in(row) / FAN; }
uint locate_b(uint batch, uint col) { return weight_row(own_expert, col); }

void store_sums(uint batch, uint row, uint col, vec4 sums) {
    uint pair = pair_in(row);
#ifdef unscaled
    sums = unscaled(sums, pair / FAN);
#endif
    if (BIAS_TYPE != NONE) [[unroll]] for (uint i = 0u; i < 4u; i++)
        sums[i] += load_float(bias, BIAS_TYPE, weight_row(own_expert, min(col + i, cols - 1u)));
    store_results(pair, col, cols, sums);
}
