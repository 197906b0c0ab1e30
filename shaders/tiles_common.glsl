// What both flavours of the tiled product share: which tile a workgroup has, and the sum over split depths.
#include "reduce.glsl"

CONSTANT uint TILE_SPLITS = 1;  // workgroups that share a tile's depth
CONSTANT bool TILE_WHOLE = false;  // no tile reaches past the edges
const bool SPLIT = TILE_SPLITS > 1u;

uint tile_index, tile_batch, tile_row, tile_col, tile_split, depth_begin, depth_end;

void find_tile() {
    tile_index = group_index() / TILE_SPLITS;
    tile_split = group_index() % TILE_SPLITS;
    // Workgroups that run together share lines of the larger operand, so that it leaves memory only once.
    uint down = (rows + TILE_ROWS - 1u) / TILE_ROWS, across = (cols + TILE_COLS - 1u) / TILE_COLS;
    tile_row = (rows > cols ? tile_index / across : tile_index) % down * TILE_ROWS;
    tile_col = (rows > cols ? tile_index : tile_index / down) % across * TILE_COLS;
    tile_batch = tile_index / (down * across);
    depth_begin = tile_split * share;
    depth_end = min(depth, depth_begin + share);
}

uint partial_index(uint split, uint row, uint col) {
    return ((tile_index * TILE_SPLITS + split) * TILE_ROWS + row) * (TILE_COLS / 4u) + col / 4u;
}

bool tile_holds(uint row, uint col) { return TILE_WHOLE || (tile_row + row < rows && tile_col + col < cols); }

// Four sums at (row, col) within the tile.
void vk_emit_inside(uint row, uint col, vec4 sums) {
    if (SPLIT) PARTIAL4(partials, partial_index(tile_split, row, col)) = sums;
    else store_sums(tile_batch, tile_row + row, tile_col + col, sums);
}

// The same where they may lie past the edges.
void emit(uint row, uint col, vec4 sums) {
    if (tile_holds(row, col)) vk_emit_inside(row, col, sums);
}

// The last workgroup of a tile adds the shares, always in the same order.
void finish_tile() {
    if (!SPLIT || !is_last_group(counters, tile_index, TILE_SPLITS)) return;
    for (uint i = gl_LocalInvocationID.x; i < TILE_ROWS * TILE_COLS / 4u; i += WORKGROUP) {
        uint row = i / (TILE_COLS / 4u), col = i % (TILE_COLS / 4u) * 4u;
        if (tile_row + row >= rows || tile_col + col >= cols) continue;
        vec4 sums = vec4(0.0);
        [[unroll]] for (uint split = 0u; split < TILE_SPLITS; split++) sums += PARTIAL4(partials, partial_index(split, row, col));
        store_sums(tile_batch, tile_row + row, tile_col + col, sums);
    }
}
