// Where each sequence's state lies along the first axis of `state`. Include this file after the push constants, which
// must have `slots`: none, or int64 [batch, 2] with the slot to read and the slot to write.
CONSTANT int SLOTS_TYPE = NONE;
CONSTANT uint SLOTS_STRIDE = 2;
CONSTANT uint SLOT_COUNT = 1;

uint slot_of(uint sequence, bool is_written) {
    if (SLOTS_TYPE == NONE) return sequence;
    return uint(clamp(load_int(slots, I64, sequence * SLOTS_STRIDE + uint(is_written)), 0l, int64_t(SLOT_COUNT - 1u)));
}
