// The main loop of matvec.comp and matvec_dot.comp. Each workgroup first stages x: it copies it to shared memory.
// The two shaders store it in different forms, so each defines these functions:
//   void stage_word(uint block, uint word, vec4 low, vec4 high)
//       stores eight elements of x. The four lanes of a block call it together.
//   Staged load_staged(uint block)
//       reads one block of x back.
//   float block_dot(Staged staged, Block raw)
//       multiplies it by one block of weights.
#include "matvec_input.glsl"

const uint STEP = LANES * UNROLL, SPAN = PAIRED ? 2u : 1u, TURN_ROWS = WORKGROUP / LANES * ROWS;
// The blocks in flight, with an array for each field. AMD's compiler keeps an array of more than 256 bytes in memory.
const uint HELD = UNROLL * ROWS;
uvec4 next_first[HELD], next_rest[HELD], next_floats[HELD];
uint next_factors[HELD];

void fetch_weights(uint first_row, uint first_block) {
    [[unroll]] for (uint u = 0u; u < UNROLL; u++) {
        uint block = first_block + u * LANES;
        [[unroll]] for (uint r = 0u; r < ROWS; r++) {
            Block raw = fetch_block(min(first_row + r, cols - 1u), BLOCKS % STEP == 0u ? block : min(block, BLOCKS - 1u));
            uint i = u * ROWS + r;
            next_first[i] = raw.first, next_rest[i] = raw.rest, next_floats[i] = raw.floats, next_factors[i] = raw.factors;
        }
    }
}

// Staging x costs as much as many rows do, so a workgroup takes `turns` batches of rows where x fits shared memory.
void multiply() {
    uint token = ONE_TOKEN ? 0u : group_index() % tokens, lane = local_index() % LANES, count = TAKES_TURNS ? turns : 1u;
    uint first_row = (ONE_TOKEN ? group_index() : group_index() / tokens) * count * TURN_ROWS + local_index() / LANES * ROWS;
    // x is asked for first, so that it can be staged while the weights arrive.
    fetch_input(token, 0u);
    fetch_weights(first_row, lane);
    float norm_factor = stage_input(token, 0u);
    for (uint turn = 0u; turn < count; turn++, first_row += TURN_ROWS) {
        // Lane i finishes the i-th result of its rows. What it needs for that is loaded now, while the weights arrive.
        uint own_row = min(first_row + lane * SPAN, cols - SPAN);
        vec3 operands = load_operands(token, own_row / SPAN, cols / SPAN);
        vec2 offsets = vec2(0.0);
        if (BIAS_TYPE != NONE) offsets = vec2(load_float(bias, BIAS_TYPE, own_row), load_float(bias, BIAS_TYPE, own_row + SPAN - 1u));

        float sums[ROWS];
        [[unroll]] for (uint r = 0u; r < ROWS; r++) sums[r] = 0.0;
        for (uint chunk = 0u; chunk < BLOCKS; chunk += STAGED) {
            if (STAGED < BLOCKS && chunk > 0u) {
                fetch_input(token, 4u * chunk);
                barrier();
                norm_factor = stage_input(token, chunk);
            }
            for (uint start = 0u; start < STAGED && chunk + start < BLOCKS; start += STEP) {
                uvec4 first[HELD], rest[HELD], floats[HELD];
                uint factors[HELD];
                [[unroll]] for (uint i = 0u; i < HELD; i++)
                    first[i] = next_first[i], rest[i] = next_rest[i], floats[i] = next_floats[i], factors[i] = next_factors[i];
                bool wraps = chunk + start + STEP >= BLOCKS;
                if (!wraps || turn + 1u < count) fetch_weights(first_row + (wraps ? TURN_ROWS : 0u), lane + (wraps ? 0u : chunk + start + STEP));
                [[unroll]] for (uint u = 0u; u < UNROLL; u++) {
                    uint block = start + u * LANES + lane;
                    if (BLOCKS % STEP != 0u && chunk + block >= BLOCKS) continue;
                    Staged staged = load_staged(block);
                    [[unroll]] for (uint r = 0u; r < ROWS; r++) {
                        uint i = u * ROWS + r;
                        sums[r] += block_dot(staged, Block(first[i], rest[i], floats[i], factors[i]));
                    }
                }
            }
        }

        vec2 own = vec2(0.0);
        [[unroll]] for (uint r = 0u; r < ROWS; r++) {
            [[unroll]] for (uint gap = 1u; gap < LANES; gap *= 2u) sums[r] += subgroupShuffleXor(sums[r], gap);
            if (lane == r / SPAN) own[r % SPAN] = sums[r];
        }
        own = own * norm_factor + offsets;
        if (lane * SPAN < ROWS && first_row + lane * SPAN < cols)
            store_float(y, Y_TYPE, (token * cols + own_row) / SPAN, apply_epilogue(own.x, own.y, operands));
    }
}
