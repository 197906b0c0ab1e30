// Stages x for matvec_loop.glsl: normalizes it and copies it to shared memory. A word is eight elements.
const uint SUBGROUPS = WORKGROUP / SUBGROUP, STAGED_WORDS = 4u * (STAGED < BLOCKS ? STAGED : BLOCKS);
const uint ROUNDS = (STAGED_WORDS + WORKGROUP - 1u) / WORKGROUP, BATCH = ROUNDS < STAGING_LOADS ? ROUNDS : STAGING_LOADS;
const bool IS_BRANCH = RESIDUAL_TYPE != NONE;  // Then one batch is the whole row.
shared float squares_of_subgroup[IS_BRANCH ? 2u * SUBGROUPS : SUBGROUPS];

// A word as it was loaded. Nothing is computed from it yet, so that other loads can follow without waiting.
struct Word { uvec4 first; uvec4 second; };
Word x_words[BATCH], gain_words[BATCH], residual_words[BATCH], branch_gain_words[BATCH];
float own_squares = 0.0;

Word fetch_word(uint64_t base, int type, uint word) {
    if (type == F32) return Word(READ_32x4(base, 2u * word), READ_32x4(base, 2u * word + 1u));
    return Word(type == NONE ? uvec4(0u) : READ_32x4(base, word), uvec4(0u));
}

// The first or second four elements of a word, or ones if there is no tensor.
vec4 quad_of(Word word, int type, uint which) {
    if (type == NONE || type == F32) return type == NONE ? vec4(1.0) : uintBitsToFloat(which == 0u ? word.first : word.second);
    uvec2 bits = which == 0u ? word.first.xy : word.first.zw;
    return vec4(unpack_pair(type, bits.x), unpack_pair(type, bits.y));
}

// Loads this thread's part of the batch of words that begins at `first`.
void fetch_input(uint token, uint first) {
    const uint WORDS = 4u * BLOCKS;
    [[unroll]] for (uint i = 0u; i < BATCH; i++) {
        uint word = min(first + i * WORKGROUP + local_index(), WORDS - 1u);
        x_words[i] = fetch_word(x, X_TYPE, token * WORDS + word);
        residual_words[i] = fetch_word(residual, RESIDUAL_TYPE, token * WORDS + word);
        branch_gain_words[i] = fetch_word(gains, IS_BRANCH ? F32 : NONE, word);
        gain_words[i] = fetch_word(gains, NORM ? GAINS_TYPE : NONE, IS_BRANCH ? WORDS + word : word);
    }
}

float squares_in(Word word) {
    vec4 low = quad_of(word, X_TYPE, 0u), high = quad_of(word, X_TYPE, 1u);
    return dot(low, low) + dot(high, high);
}

// This is subgroupAdd for a full subgroup. NVIDIA's is a subroutine that first looks for idle lanes.
float lane_sum(float value) {
    [[unroll]] for (uint gap = 1u; gap < SUBGROUP; gap *= 2u) value += subgroupShuffleXor(value, gap);
    return value;
}

// A norm's factor, from each thread's part of the sum of squares. It includes a barrier. Each of the row's norms has
// its own part of shared memory, so that no barrier is needed before it.
float inverse_rms(float squares, uint norm) {
    squares = lane_sum(squares);
    if (gl_SubgroupInvocationID == 0u) squares_of_subgroup[norm * SUBGROUPS + gl_SubgroupID] = squares;
    barrier();
    squares = 0.0;
    [[unroll]] for (uint first = 0u; first < SUBGROUPS; first += SUBGROUP)
        if (first + gl_SubgroupInvocationID < SUBGROUPS) squares += squares_of_subgroup[norm * SUBGROUPS + first + gl_SubgroupInvocationID];
    return safe_rsqrt(lane_sum(squares) / float(32u * BLOCKS) + eps);
}

// Turns the branch in x_words into the total, which the first workgroup of each token also stores.
void add_branch(uint token) {
    float squares = 0.0;
    [[unroll]] for (uint i = 0u; i < BATCH; i++) if (i * WORKGROUP + local_index() < STAGED_WORDS) squares += squares_in(x_words[i]);
    float factor = inverse_rms(squares, 1u);
    [[unroll]] for (uint i = 0u; i < BATCH; i++) {
        uint word = i * WORKGROUP + local_index();
        uvec4 sums[2];
        [[unroll]] for (uint j = 0u; j < 2u; j++) {
            vec4 normalized = quad_of(x_words[i], F32, j) * factor;
            sums[j] = floatBitsToUint(fma(normalized, quad_of(branch_gain_words[i], F32, j), quad_of(residual_words[i], F32, j)));
            if (TOTAL_TYPE != NONE && group_index() < tokens && word < STAGED_WORDS) AT_32x4(total, 2u * (token * STAGED_WORDS + word) + j) = sums[j];
        }
        x_words[i] = Word(sums[0], sums[1]);
    }
}

// Stages the blocks from `first_block` on, whose first batch must have been fetched. It ends with a barrier. The norm's
// division by the root mean square is left for the results, and this returns that factor for the blocks so far.
float stage_input(uint token, uint first_block) {
    uint words = min(STAGED_WORDS, 4u * (BLOCKS - first_block));
    if (IS_BRANCH) add_branch(token);
    [[dont_unroll]] for (uint first = 0u; first < STAGED_WORDS; first += BATCH * WORKGROUP) {
        if (ROUNDS > BATCH && first > 0u) fetch_input(token, 4u * first_block + first);
        [[unroll]] for (uint i = 0u; i < BATCH; i++) {
            uint word = first + i * WORKGROUP + local_index();
            if (word >= words) continue;
            if (NORM) own_squares += squares_in(x_words[i]);
            const int TYPE = NORM ? GAINS_TYPE : NONE;
            vec4 low = quad_of(x_words[i], X_TYPE, 0u) * quad_of(gain_words[i], TYPE, 0u);
            stage_word(word / 4u, word % 4u, low, quad_of(x_words[i], X_TYPE, 1u) * quad_of(gain_words[i], TYPE, 1u));
        }
        if (ROUNDS == BATCH) break;
    }
    if (NORM) return inverse_rms(own_squares, 0u);
    barrier();
    return 1.0;
}
