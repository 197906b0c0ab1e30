// The loop of a scan over the rows from `begin` to `end` of each sequence's chunk. The state stays in registers
// throughout, and each token's inputs are loaded while the token before it is computed. The shader first defines:
//   void fetch(uint row)    loads the inputs of a row, which is counted over the whole batch
//   void take()             makes the fetched inputs the present ones
//   float advance()         updates `held` with the present inputs, and gives the channel's result

// The channel's vector starts at element `start` of the sequence's state, and its elements are `stride` apart.
void scan(uint start, uint stride) {
    uint padding = padding_of(sequence), first = max(begin, padding), base = sequence * rows;
    // A dispatch whose rows are all padding computes the first token for their sake, and leaves the state alone.
    uint last = max(end - 1u, padding);
    bool is_fresh = starts_sequence(sequence) && begin <= padding, stores = has_channel && lane == 0u;
    // Once a dispatch has stored the state, the next one goes on from there.
    uint source = slot_of(sequence, begin > padding) * channels * SIZE + start, target = slot_of(sequence, true) * channels * SIZE + start;
    fetch(base + first);
    FOR_EACH_QUAD(i) restore_quad(source, stride, i, is_fresh);
    if (ONE_STEP) {
        take();
        float result = advance();
        if (stores) store_float(y, Y_TYPE, base * channels + channel, result);
    } else {
        float first_result = 0.0;
        for (uint row = first; row <= last; row++) {
            take();
            fetch(base + min(row + 1u, last));
            float result = advance();
            if (row == first) first_result = result;
            if (stores && row < end) store_float(y, Y_TYPE, (base + row) * channels + channel, result);
        }
        for (uint row = begin + lane; has_channel && row < min(padding, end); row += LANES)
            store_float(y, Y_TYPE, (base + row) * channels + channel, first_result);
    }
    if (has_channel && padding < end) {
        FOR_EACH_QUAD(i) save_quad(target, stride, i);
    }
}
