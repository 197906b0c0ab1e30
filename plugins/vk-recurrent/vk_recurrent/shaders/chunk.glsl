// What `positions` [batch, rows] says about a sequence's chunk. Include this file after the push constants, which must
// have `positions` and `rows`.
CONSTANT bool ONE_STEP = false;  // there is one row
CONSTANT int Y_TYPE = F32;
const float NORM_EPS = 1e-6;  // of the delta rule's queries and keys

// A chunk at position 0 ignores the state that it is given.
bool starts_sequence(uint sequence) { return load_int(positions, I64, sequence * rows) == 0l; }

// How many rows at the chunk's start are copies of the first token. They get its result, and leave the state alone.
uint padding_of(uint sequence) {
    if (ONE_STEP) return 0u;
    int64_t span = load_int(positions, I64, sequence * rows + rows - 1u) - load_int(positions, I64, sequence * rows);
    return span <= 0l ? rows - 1u : span >= int64_t(rows) ? 0u : rows - 1u - uint(span);
}

#define load_state(at) load_float(state, F32, at)
#define store_state(at, x) store_float(state, F32, at, x)
