// The loop of both 4-bit mat-vecs. They differ in how x is held, and define:
//   void stage_word(uint block, uint word, vec4 low, vec4 high)   eight elements of x; a block's four lanes call together
//   Staged load_staged(uint block)
//   float block_dot(Staged staged, uvec4 words)
const uint STEP = LANES * UNROLL;
shared float squares_of_subgroup[256 / SUBGROUP];
uvec4 next_words[UNROLL * ROWS];
uint next_scales[UNROLL * ROWS];

void fetch_weights(uint first_row, uint first_block) {
    [[unroll]] for (uint u = 0u; u < UNROLL; u++) {
        uint block = first_block + u * LANES;
        [[unroll]] for (uint r = 0u; r < ROWS; r++) {
            uint at = min(first_row + r, cols - 1u) * BLOCKS + (BLOCKS % STEP == 0u ? block : min(block, BLOCKS - 1u));
            next_words[u * ROWS + r] = AT_32x4(packed, at);
            next_scales[u * ROWS + r] = uint(AT_16(scales, at / GROUP_BLOCKS));
        }
    }
}

// Returns this thread's part of the sum of squares. The norm's own factor is applied to the results, at the end.
float stage_x(uint token, uint first_block) {
    const uint TURNS = (4u * STAGED + WORKGROUP - 1u) / WORKGROUP, BATCH = TURNS < 4u ? TURNS : 4u;
    uint words = 4u * min(STAGED, BLOCKS - first_block);
    float squares = 0.0;
    [[unroll]] for (uint turn = 0u; turn < TURNS; turn += BATCH) {
        vec4 values[2u * BATCH], factors[2u * BATCH];
        [[unroll]] for (uint i = 0u; i < 2u * BATCH; i++) {
            uint word = min(local_index() + (turn + i / 2u) * WORKGROUP, words - 1u), quad = 8u * first_block + 2u * word + i % 2u;
            values[i] = load_float4(x, X_TYPE, token * (8u * BLOCKS) + quad);
            factors[i] = NORM_WEIGHT_TYPE == NONE ? vec4(1.0) : load_float4(norm_weight, NORM_WEIGHT_TYPE, quad);
        }
        [[unroll]] for (uint i = 0u; i < BATCH; i++) {
            uint word = local_index() + (turn + i) * WORKGROUP;
            if (word >= words) continue;
            vec4 low = values[2u * i], high = values[2u * i + 1u];
            if (NORM) squares += dot(low, low) + dot(high, high);
            stage_word(word / 4u, word % 4u, low * factors[2u * i], high * factors[2u * i + 1u]);
        }
    }
    return squares;
}

void multiply() {
    uint token = group_index() % tokens, lane = local_index() % LANES;
    uint first_row = (group_index() / tokens * (WORKGROUP / LANES) + local_index() / LANES) * ROWS;
    fetch_weights(first_row, lane);

    // Lane i finishes the i-th result of its rows. What it needs for that is loaded now, behind the weights.
    const uint SPAN = PAIRED ? 2u : 1u;
    uint own_row = first_row + lane * SPAN;
    bool finishes = lane * SPAN < ROWS && own_row < cols;
    vec3 operands = vec3(0.0);
    vec2 offsets = vec2(0.0);
    if (finishes) {
        operands = load_operands(token, own_row / SPAN, cols / SPAN);
        if (BIAS_TYPE != NONE) offsets = vec2(load_float(bias, BIAS_TYPE, own_row), load_float(bias, BIAS_TYPE, own_row + SPAN - 1u));
    }

    float sums[ROWS], squares = 0.0;
    [[unroll]] for (uint r = 0u; r < ROWS; r++) sums[r] = 0.0;
    for (uint chunk = 0u; chunk < BLOCKS; chunk += STAGED) {
        if (chunk > 0u) barrier();
        squares += stage_x(token, chunk);
        if (NORM) {
            float total = subgroupAdd(squares);
            if (subgroupElect()) squares_of_subgroup[gl_SubgroupID] = total;
        }
        barrier();
        for (uint start = 0u; start < STAGED && chunk + start < BLOCKS; start += STEP) {
            uvec4 words[UNROLL * ROWS];
            uint word_scales[UNROLL * ROWS];
            [[unroll]] for (uint i = 0u; i < UNROLL * ROWS; i++) {
                words[i] = next_words[i];
                word_scales[i] = next_scales[i];
            }
            if (chunk + start + STEP < BLOCKS) fetch_weights(first_row, chunk + start + STEP + lane);
            [[unroll]] for (uint u = 0u; u < UNROLL; u++) {
                uint block = start + u * LANES + lane;
                if (BLOCKS % STEP != 0u && chunk + block >= BLOCKS) continue;
                Staged staged = load_staged(block);
                [[unroll]] for (uint r = 0u; r < ROWS; r++)
                    sums[r] += block_dot(staged, words[u * ROWS + r]) * unpackHalf2x16(word_scales[u * ROWS + r]).x;
            }
        }
    }

    vec2 own = vec2(0.0);
    [[unroll]] for (uint r = 0u; r < ROWS; r++) {
        [[unroll]] for (uint gap = 1u; gap < LANES; gap *= 2u) sums[r] += subgroupShuffleXor(sums[r], gap);
        if (lane == r / SPAN) own[r % SPAN] = sums[r];
    }
    if (!finishes) return;
    if (NORM) {
        float total = 0.0;
        [[unroll]] for (uint i = 0u; i < WORKGROUP / SUBGROUP; i++) total += squares_of_subgroup[i];
        own *= safe_rsqrt(total / float(32u * BLOCKS) + eps);
    }
    own += offsets;
    store_float(y, Y_TYPE, (token * cols + own_row) / SPAN, apply_epilogue(own.x, own.y, operands));
}
