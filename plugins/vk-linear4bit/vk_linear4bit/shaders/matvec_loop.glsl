// The main loop of matvec.comp and matvec_dot.comp. Each workgroup first stages x: it copies it to shared memory.
// The two shaders store it in different forms, so each defines these functions:
//   void stage_word(uint block, uint word, vec4 low, vec4 high)
//       stores eight elements of x. The four lanes of a block call it together.
//   Staged load_staged(uint block)
//       reads one block of x back.
//   float block_dot(Staged staged, Block raw)
//       multiplies it by one block of weights.
const uint STEP = LANES * UNROLL;
const uint SUBGROUPS = WORKGROUP / SUBGROUP;
shared float squares_of_subgroup[RESIDUAL_TYPE == NONE ? SUBGROUPS : 2u * SUBGROUPS];
Block next_blocks[UNROLL * ROWS];

void fetch_weights(uint first_row, uint first_block) {
    [[unroll]] for (uint u = 0u; u < UNROLL; u++) {
        uint block = first_block + u * LANES;
        [[unroll]] for (uint r = 0u; r < ROWS; r++)
            next_blocks[u * ROWS + r] = fetch_block(min(first_row + r, cols - 1u), BLOCKS % STEP == 0u ? block : min(block, BLOCKS - 1u));
    }
}

// Loads eight elements, or gives ones if there is no tensor.
void load_word(uint64_t base, int type, uint word, out vec4 low, out vec4 high) {
    low = high = vec4(1.0);
    if (type == F32) {
        low = uintBitsToFloat(READ_32x4(base, 2u * word));
        high = uintBitsToFloat(READ_32x4(base, 2u * word + 1u));
    } else if (type != NONE) {
        uvec4 bits = READ_32x4(base, word);
        low = vec4(unpack_pair(type, bits.x), unpack_pair(type, bits.y));
        high = vec4(unpack_pair(type, bits.z), unpack_pair(type, bits.w));
    }
}

// The norm's factor, from each thread's part of the sum of squares. It includes a barrier. Each of the row's norms has
// its own part of shared memory, so that no barrier is needed before it.
float inverse_rms(float squares, uint norm) {
    squares = subgroupAdd(squares);
    if (subgroupElect()) squares_of_subgroup[norm * SUBGROUPS + gl_SubgroupID] = squares;
    barrier();
    squares = 0.0;
    for (uint i = gl_SubgroupInvocationID; i < SUBGROUPS; i += SUBGROUP) squares += squares_of_subgroup[norm * SUBGROUPS + i];
    return safe_rsqrt(subgroupAdd(squares) / float(32u * BLOCKS) + eps);
}

// As stage_x, for x that is a branch. The whole row is held in registers. The first workgroup stores the total.
float stage_total(uint token) {
    const uint WORDS = 4u * BLOCKS, QUADS = 2u * ((WORDS + WORKGROUP - 1u) / WORKGROUP);
    vec4 values[QUADS], residuals[QUADS], first_gains[QUADS], second_gains[QUADS];
    [[unroll]] for (uint i = 0u; i < QUADS; i++) {
        uint quad = 2u * min(local_index() + i / 2u * WORKGROUP, WORDS - 1u) + i % 2u;
        values[i] = read_float4(x, F32, token * 2u * WORDS + quad);
        residuals[i] = read_float4(residual, F32, token * 2u * WORDS + quad);
        first_gains[i] = read_float4(gains, F32, quad);
        second_gains[i] = NORM ? read_float4(gains, F32, 2u * WORDS + quad) : vec4(1.0);
    }
    float squares = 0.0;
    [[unroll]] for (uint i = 0u; i < QUADS; i++) if (local_index() + i / 2u * WORKGROUP < WORDS) squares += dot(values[i], values[i]);
    float factor = inverse_rms(squares, 1u);
    squares = 0.0;
    [[unroll]] for (uint i = 0u; i < QUADS; i += 2u) {
        uint word = local_index() + i / 2u * WORKGROUP;
        if (word >= WORDS) continue;
        vec4 low = fma(values[i] * factor, first_gains[i], residuals[i]);
        vec4 high = fma(values[i + 1u] * factor, first_gains[i + 1u], residuals[i + 1u]);
        if (TOTAL_TYPE != NONE && group_index() < tokens) {
            store_float4(total, F32, 2u * (token * WORDS + word), low);
            store_float4(total, F32, 2u * (token * WORDS + word) + 1u, high);
        }
        squares += dot(low, low) + dot(high, high);
        stage_word(word / 4u, word % 4u, low * second_gains[i], high * second_gains[i + 1u]);
    }
    return squares;
}

// Copies x to shared memory. Returns this thread's part of the sum of squares.
// The norm's division by the root mean square is applied to the results, at the end.
float stage_x(uint token, uint first_block) {
    const uint ROUNDS = (4u * STAGED + WORKGROUP - 1u) / WORKGROUP, BATCH = ROUNDS < STAGING_LOADS ? ROUNDS : STAGING_LOADS;
    uint words = 4u * min(STAGED, BLOCKS - first_block);
    float squares = 0.0;
    for (uint first = local_index(); first < words; first += BATCH * WORKGROUP) {
        vec4 lows[BATCH], highs[BATCH], low_factors[BATCH], high_factors[BATCH];
        [[unroll]] for (uint i = 0u; i < BATCH; i++) {
            uint word = 4u * first_block + min(first + i * WORKGROUP, words - 1u);
            load_word(x, X_TYPE, token * (4u * BLOCKS) + word, lows[i], highs[i]);
            load_word(gains, GAINS_TYPE, word, low_factors[i], high_factors[i]);
        }
        [[unroll]] for (uint i = 0u; i < BATCH; i++) {
            uint word = first + i * WORKGROUP;
            if (word >= words) continue;
            if (NORM) squares += dot(lows[i], lows[i]) + dot(highs[i], highs[i]);
            stage_word(word / 4u, word % 4u, lows[i] * low_factors[i], highs[i] * high_factors[i]);
        }
    }
    return squares;
}

// Staging x costs as much as many rows do, so a workgroup takes `turns` batches of rows where x fits shared memory.
void multiply() {
    const uint TURN_ROWS = WORKGROUP / LANES * ROWS, SPAN = PAIRED ? 2u : 1u;
    uint token = group_index() % tokens, lane = local_index() % LANES;
    uint first_row = group_index() / tokens * turns * TURN_ROWS + local_index() / LANES * ROWS;
    float squares = 0.0, norm_factor = 1.0;
    fetch_weights(first_row, lane);
    for (uint turn = 0u; turn < turns; turn++, first_row += TURN_ROWS) {
        // Lane i finishes the i-th result of its rows. What it needs for that is loaded now, while the weights arrive.
        uint own_row = min(first_row + lane * SPAN, cols - SPAN);
        vec3 operands = load_operands(token, own_row / SPAN, cols / SPAN);
        vec2 offsets = vec2(0.0);
        if (BIAS_TYPE != NONE) offsets = vec2(load_float(bias, BIAS_TYPE, own_row), load_float(bias, BIAS_TYPE, own_row + SPAN - 1u));

        float sums[ROWS];
        [[unroll]] for (uint r = 0u; r < ROWS; r++) sums[r] = 0.0;
        for (uint chunk = 0u; chunk < BLOCKS; chunk += STAGED) {
            if (turn == 0u) {
                if (chunk > 0u) barrier();
                squares += RESIDUAL_TYPE == NONE ? stage_x(token, chunk) : stage_total(token);
                if (NORM) norm_factor = inverse_rms(squares, 0u);
                else barrier();
            }
            for (uint start = 0u; start < STAGED && chunk + start < BLOCKS; start += STEP) {
                Block blocks[UNROLL * ROWS];
                [[unroll]] for (uint i = 0u; i < UNROLL * ROWS; i++) blocks[i] = next_blocks[i];
                bool wraps = chunk + start + STEP >= BLOCKS;
                if (!wraps || turn + 1u < turns) fetch_weights(first_row + (wraps ? TURN_ROWS : 0u), lane + (wraps ? 0u : chunk + start + STEP));
                [[unroll]] for (uint u = 0u; u < UNROLL; u++) {
                    uint block = start + u * LANES + lane;
                    if (BLOCKS % STEP != 0u && chunk + block >= BLOCKS) continue;
                    Staged staged = load_staged(block);
                    [[unroll]] for (uint r = 0u; r < ROWS; r++)
                        sums[r] += block_dot(staged, blocks[u * ROWS + r]);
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
