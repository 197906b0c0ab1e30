// The main loop of the products that take each pair alone. Include blocks_dot.glsl or blocks_dot_integer.glsl first.
//
// x: dense [pairs / FAN, 32 * BLOCKS]; the weight: [EXPERTS * cols, 32 * BLOCKS]; bias: [EXPERTS * cols] or none;
// chosen: [pairs]; shares: [pairs] or none. y: [pairs / SUMMED, cols].
// y = epilogue(sum of shares * (norm(x) @ weight[chosen].T + bias[chosen])).
//
// A sum over experts is one long product: their rows, end to end, times their inputs, each scaled by its share.
const uint LENGTH = SUMMED * BLOCKS, STEP = LANES * UNROLL, ROWS = PAIRED ? 2u : 1u, SUBGROUPS = WORKGROUP / SUBGROUP;
const uint BATCH = 4u * LENGTH > WORKGROUP ? 2u : 1u;  // the words of x that a thread loads at once
shared float squares_of_subgroup[SUBGROUPS];
shared uint experts[SUMMED];
Block blocks[UNROLL * ROWS];
vec4 x_quads[2u * BATCH], gain_quads[2u * BATCH];
float x_shares[BATCH];
uint first_pair, only_expert;

uint expert_in(uint slot) { return SUMMED == 1u ? only_expert : experts[slot]; }
float share_in(uint slot) { return SHARES_TYPE == NONE ? 1.0 : load_float(shares, SHARES_TYPE, first_pair + slot); }

void fetch_weights(uint col, uint first_block) {
    [[unroll]] for (uint u = 0u; u < UNROLL; u++) {
        uint block = LENGTH % STEP == 0u ? first_block + u * LANES : min(first_block + u * LANES, LENGTH - 1u);
        [[unroll]] for (uint r = 0u; r < ROWS; r++)
            blocks[u * ROWS + r] = fetch_block(weight_row(expert_in(block / BLOCKS), col + r), SUMMED == 1u ? block : block % BLOCKS);
    }
}

// Loads this thread's part of the batch of x that begins at word `first`. A word is eight elements.
void fetch_x(uint first) {
    [[unroll]] for (uint i = 0u; i < 2u * BATCH; i++) {
        uint word = min(first + i / 2u * WORKGROUP + local_index(), 4u * LENGTH - 1u);
        uint slot = word / (4u * BLOCKS), quad = word % (4u * BLOCKS) * 2u + i % 2u;
        x_quads[i] = read_float4(x, X_TYPE, (first_pair + slot) / FAN * (8u * BLOCKS) + quad);
        gain_quads[i] = GAINS_TYPE == NONE ? vec4(1.0) : read_float4(gains, GAINS_TYPE, quad);
        if (i % 2u == 0u) x_shares[i / 2u] = share_in(slot);
    }
}

// Copies blocks of x to shared memory. The very first batch must have been fetched. Returns this thread's part of the
// sum of squares.
float stage_x(uint first_block) {
    uint words = 4u * min(STAGED, LENGTH - first_block);
    float squares = 0.0;
    for (uint first = 0u; first < words; first += BATCH * WORKGROUP) {
        if (BATCH * WORKGROUP < 4u * LENGTH || STAGED < LENGTH) {
            if (first_block + first > 0u) fetch_x(4u * first_block + first);
        }
        [[unroll]] for (uint i = 0u; i < BATCH; i++) {
            uint word = first + i * WORKGROUP + local_index();
            if (word >= words) continue;
            vec4 low = x_quads[2u * i], high = x_quads[2u * i + 1u];
            if (NORM) squares += dot(low, low) + dot(high, high);
            stage_word(word / 4u, word % 4u, low * gain_quads[2u * i] * x_shares[i], high * gain_quads[2u * i + 1u] * x_shares[i]);
        }
    }
    return squares;
}

void multiply() {
    uint width = cols / ROWS, across = (width + WORKGROUP / LANES - 1u) / (WORKGROUP / LANES);
    uint row = group_index() / across, lane = local_index() % LANES;
    uint result = group_index() % across * (WORKGROUP / LANES) + local_index() / LANES, col = min(result, width - 1u) * ROWS;
    first_pair = row * SUMMED;
    fetch_x(0u);  // It is asked for first, so that it can be staged while the weights arrive.
    if (SUMMED == 1u) {
        only_expert = expert_of(first_pair);
    } else {
        for (uint slot = local_index(); slot < SUMMED; slot += WORKGROUP) experts[slot] = expert_of(first_pair + slot);
        barrier();
    }
    fetch_weights(col, lane);
    vec3 operands = load_operands(row, col / ROWS, width);
    vec2 sums = vec2(0.0), offsets = vec2(0.0);
    if (BIAS_TYPE != NONE) for (uint slot = 0u; slot < SUMMED; slot++) {
        [[unroll]] for (uint r = 0u; r < ROWS; r++)
            offsets[r] += share_in(slot) * load_float(bias, BIAS_TYPE, weight_row(expert_in(slot), col + r));
    }

    float squares = 0.0;
    for (uint chunk = 0u; chunk < LENGTH; chunk += STAGED) {
        if (chunk > 0u) barrier();
        squares += stage_x(chunk);
        if (NORM && chunk + STAGED >= LENGTH) {
            squares = subgroupAdd(squares);
            if (subgroupElect()) squares_of_subgroup[gl_SubgroupID] = squares;
        }
        barrier();
        for (uint start = 0u; start < STAGED && chunk + start < LENGTH; start += STEP) {
            [[unroll]] for (uint u = 0u; u < UNROLL; u++) {
                uint block = start + u * LANES + lane;
                if (LENGTH % STEP != 0u && chunk + block >= LENGTH) continue;
                Staged staged = load_staged(block);
                [[unroll]] for (uint r = 0u; r < ROWS; r++) sums[r] += block_dot(staged, blocks[u * ROWS + r]);
            }
            if (chunk + start + STEP < LENGTH) fetch_weights(col, chunk + start + STEP + lane);
        }
    }

    [[unroll]] for (uint gap = 1u; gap < LANES; gap *= 2u) sums += subgroupShuffleXor(sums, gap);
    if (NORM) {
        squares = 0.0;
        for (uint i = gl_SubgroupInvocationID; i < SUBGROUPS; i += SUBGROUP) squares += squares_of_subgroup[i];
        sums *= safe_rsqrt(subgroupAdd(squares) / float(32u * BLOCKS) + eps);
    }
    sums += offsets;
    if (lane == 0u && result < width) store_float(y, Y_TYPE, row * width + result, apply_epilogue(sums.x, sums.y, operands));
}
