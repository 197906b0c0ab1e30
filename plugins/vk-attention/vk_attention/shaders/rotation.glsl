// Applies a rotary embedding while a head is read. It needs the push constants `cosines` and `sines`.
CONSTANT int COSINES_TYPE = NONE;
CONSTANT int SINES_TYPE = NONE;
CONSTANT uint ROTATED = 0;  // Only this many leading elements of a head are rotated.
CONSTANT uint ANGLES = 1;  // The length of a row of the tables: either ROTATED, or one for each pair.
CONSTANT bool INTERLEAVED = false;

// Element `at` of the head that starts at x[first], turned by row `table_row` of the tables.
float load_rotated(uint64_t x, int type, uint first, uint at, uint table_row) {
    float value = load_float(x, type, first + at);
    if (COSINES_TYPE == NONE || at >= ROTATED) return value;
    const uint PAIRS = ROTATED / 2u, GAP = INTERLEAVED ? 1u : PAIRS;
    bool is_second = INTERLEAVED ? at % 2u == 1u : at >= PAIRS;
    uint angle = table_row * ANGLES + (ANGLES == ROTATED ? at : INTERLEAVED ? at / 2u : is_second ? at - PAIRS : at);
    float partner = load_float(x, type, first + (is_second ? at - GAP : at + GAP));
    return value * load_float(cosines, COSINES_TYPE, angle) + (is_second ? partner : -partner) * load_float(sines, SINES_TYPE, angle);
}
