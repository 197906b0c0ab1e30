#version 460
#include "matrix_units.glsl"
#define SIZE_PARAMS uint64_t partials; uint64_t counters; uint rows; uint cols
#include "matmul_params.glsl"
#include "lanes.glsl"
#include "reduce.glsl"

CONSTANT uint BANDS = 1;  // x has at most this many bands of MATRIX / 2 rows: 1, 2 or 4.
CONSTANT uint ACROSS = 1;  // A subgroup computes this many matrices of columns: 1 or 2.
CONSTANT uint TEAMS = 1;  // A workgroup's subgroups form this many teams. A team shares the depth of its own columns.
CONSTANT uint SPLITS = 1;  // This many workgroups share the depth too.

const bool STAGES_X = TEAMS > 1u;  // Several teams read x through shared memory.
const uint DOWN = (BANDS + 1u) / 2u, SUBGROUPS = WORKGROUP / SUBGROUP;
const uint MEMBERS = SUBGROUPS / TEAMS, STEP = MEMBERS * LINE_LANES, AREA = MATRIX * MATRIX;
const uint SHARE = ((BLOCKS + STEP - 1u) / STEP + SPLITS - 1u) / SPLITS * STEP;  // The blocks of one workgroup.
// A step of x is WORDS words of eight halves. In shared memory, the words that a subgroup's lanes want at the same time
// lie side by side. The padding avoids bank conflicts while they are stored.
const uint WORDS = BANDS * BAND * STEP * 4u, OWN_WORDS = (WORDS + WORKGROUP - 1u) / WORKGROUP;
const uint PITCH = SUBGROUP + 2u, STAGE = STAGES_X ? MEMBERS * BANDS * 4u * PITCH : 0u, SUMS = SUBGROUPS * ACROSS * AREA / 4u;
#define EACH(i, count) [[unroll]] for (uint i = 0u; i < (count); i++)

shared uvec4 memory[2u * STAGE > SUMS ? 2u * STAGE : SUMS];  // Two steps of x, and at the end each subgroup's sums.
MatrixSum sums[DOWN * ACROSS];
uint member, first_col;
Block next_blocks[2u * ACROSS], blocks[2u * ACROSS];
uvec4 inputs[4u * BANDS], next_words[OWN_WORDS];
MatrixA left[2u * DOWN];

// NVIDIA's compiler may decline to unroll a long loop, and then keeps the arrays that it indexes in memory. So the
// functions below are called once for each index.
void fetch_line(uint i, uint block) {
    next_blocks[i] = fetch_block(min(first_col + (gl_SubgroupID / MEMBERS * 2u * ACROSS + i) * BAND + own_line, cols - 1u), min(block, BLOCKS - 1u));
}

void fetch_weights(uint block) {
    fetch_line(0u, block);
    fetch_line(1u, block);
    if (ACROSS == 1u) return;
    fetch_line(2u * ACROSS - 2u, block);
    fetch_line(2u * ACROSS - 1u, block);
}

// Neighbouring threads load neighbouring words of the step of x that begins at block `start`.
void fetch_words(uint start) {
    EACH(i, OWN_WORDS) {
        uint item = i * WORKGROUP + local_index();
        next_words[i] = fetch_a(0u, min(item / (4u * STEP), rows - 1u), 8u * min(4u * start + item % (4u * STEP), 4u * BLOCKS - 1u));
    }
}

void stage_words(uint start) {
    EACH(i, OWN_WORDS) {
        uint item = i * WORKGROUP + local_index(), row = item / (4u * STEP), block = item / 4u % STEP;
        uint at = ((block / LINE_LANES * BANDS + row / BAND) * 4u + item % 4u) * PITCH + row % BAND * LINE_LANES + block % LINE_LANES;
        if (WORDS % WORKGROUP == 0u || item < WORDS)
            memory[start / STEP % 2u * STAGE + at] = BLOCKS % STEP == 0u || start + block < BLOCKS ? next_words[i] : uvec4(0u);
    }
}

uint staged;  // Where this lane's words of the present step begin.
uvec4 input_word(uint band, uint eighth) { return STAGES_X ? memory[staged + (4u * band + eighth) * PITCH] : inputs[4u * band + eighth]; }

void prepare_left(uint i, uint eighth) {
    uvec4 upper = input_word(2u * i, eighth), lower = BANDS > 1u ? input_word(2u * i + 1u, eighth) : upper;
    left[2u * i] = as_left(uvec4(upper.xy, lower.xy));
    left[2u * i + 1u] = as_left(uvec4(upper.zw, lower.zw));
}

void multiply_columns(uint j, uint eighth) {
    uvec4 upper = unpack_b(blocks[2u * j], eighth), lower = unpack_b(blocks[2u * j + 1u], eighth);
    MatrixB first = as_right(uvec4(upper.xy, lower.xy)), second = as_right(uvec4(upper.zw, lower.zw));
    EACH(i, DOWN) sums[i * ACROSS + j] = coopMatMulAdd(left[2u * i + 1u], second, coopMatMulAdd(left[2u * i], first, sums[i * ACROSS + j]));
}

void multiply_eighth(uint eighth) {
    prepare_left(0u, eighth);
    if (DOWN > 1u) prepare_left(DOWN - 1u, eighth);
    multiply_columns(0u, eighth);
    if (ACROSS > 1u) multiply_columns(ACROSS - 1u, eighth);
}

void multiply(uint begin, uint end) {
    uint own_block = member * LINE_LANES + own_lane;
    if (STAGES_X) fetch_words(begin);
    fetch_weights(begin + own_block);
    [[dont_unroll]] for (uint start = begin; start < end; start += STEP) {
        uint block = start + own_block;
        if (!STAGES_X) EACH(i, 4u * BANDS) {
            uvec4 halves = fetch_a(0u, min(i / 4u * BAND + own_line, rows - 1u), 32u * min(block, BLOCKS - 1u) + i % 4u * 8u);
            inputs[i] = BLOCKS % STEP == 0u || block < BLOCKS ? halves : uvec4(0u);
        }
        if (STAGES_X) stage_words(start);
        EACH(i, 2u * ACROSS) blocks[i] = next_blocks[i];
        if (start + STEP < end) {
            if (STAGES_X) fetch_words(start + STEP);
            fetch_weights(block + STEP);
        }
        // The steps alternate between two stages, so one barrier also keeps a stage from being stored too early.
        if (STAGES_X) barrier();
        staged = start / STEP % 2u * STAGE + member * BANDS * 4u * PITCH + gl_SubgroupInvocationID;
        multiply_eighth(0u);
        multiply_eighth(1u);
        multiply_eighth(2u);
        multiply_eighth(3u);
    }
}

// x: dense halves [rows, depth], with few rows; packed, scales and table: w, of [cols, depth]; bias: [cols] or none.
// y = epilogue(x @ w.T + bias). Each weight is read once.
void main() {
    const uint QUADS = TEAMS * ACROSS * MATRIX / 4u;
    uint tile = group_index() / SPLITS, begin = group_index() % SPLITS * SHARE;
    member = gl_SubgroupID % MEMBERS;
    first_col = 4u * tile * QUADS;
    EACH(i, DOWN * ACROSS) sums[i] = MatrixSum(0.0);
    multiply(begin, min(begin + SHARE, BLOCKS));

    [[dont_unroll]] for (uint turn = 0u; turn < DOWN; turn++) {
        if (STAGES_X || turn > 0u) barrier();
        uint own = member * MATRIX * QUADS + gl_SubgroupID / MEMBERS * ACROSS * (MATRIX / 4u);
        EACH(i, DOWN) if (i == turn) EACH(j, ACROSS) coopMatStore(sums[i * ACROSS + j], memory, own + j * (MATRIX / 4u), QUADS, ROW_MAJOR);
        barrier();
        for (uint item = local_index(); item < MATRIX * QUADS; item += WORKGROUP) {
            uint row = turn * MATRIX + item / QUADS, col = first_col + 4u * (item % QUADS);
            if (row >= rows || col >= cols) continue;
            vec4 total = vec4(0.0);
            EACH(i, MEMBERS) total += uintBitsToFloat(memory[i * MATRIX * QUADS + item]);
            if (SPLITS == 1u) store_sums(0u, row, col, total);
            else PARTIAL4(partials, (group_index() * rows + row) * QUADS + item % QUADS) = total;
        }
    }
    // The last workgroup of a tile adds the shares, always in the same order.
    if (SPLITS == 1u || !is_last_group(counters, tile, SPLITS)) return;
    const uint ITEMS = (BANDS * BAND * QUADS + WORKGROUP - 1u) / WORKGROUP;
    vec4 totals[ITEMS];
    EACH(i, ITEMS) {
        uint item = min(i * WORKGROUP + local_index(), rows * QUADS - 1u);
        totals[i] = vec4(0.0);
        EACH(split, SPLITS) totals[i] += PARTIAL4(partials, (tile * SPLITS + split) * rows * QUADS + item);
    }
    EACH(i, ITEMS) {
        uint item = i * WORKGROUP + local_index(), col = first_col + 4u * (item % QUADS);
        if (item / QUADS < rows && col < cols) store_sums(0u, item / QUADS, col, totals[i]);
    }
}
