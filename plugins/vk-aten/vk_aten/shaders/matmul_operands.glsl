// Loads, for all float products, the strided operands a [batch, rows, depth] and b [batch, cols, depth], and a bias.
// Include it after the push constants and epilogue.glsl.
CONSTANT int A_TYPE = F32; CONSTANT int B_TYPE = F32; CONSTANT int BIAS_TYPE = NONE;
// True if the operand's lines are contiguous, and start and end on whole vectors.
CONSTANT bool A_VECTORS = false; CONSTANT bool B_VECTORS = false;
CONSTANT uint BIAS_AXES = 1;  // The axes along which the bias varies, as bits: 2 for rows, 1 for columns.
VK_NUMBER(ALPHA); VK_NUMBER(BETA);

// Elements k to k + 3 of the line that starts at element `first`, zero past `depth`.
vec4 load_line(uint64_t base, int type, bool vectors, uint first, uint step, uint k) {
    if (vectors) return load_float4(base, type, (first + k) / 4u);
    vec4 values = vec4(0.0);
    [[unroll]] for (uint i = 0u; i < 4u; i++)
        if (k + i < depth) values[i] = load_float(base, type, first + (k + i) * step);
    return values;
}

vec4 load_a(uint batch, uint row, uint k) { return load_line(a, A_TYPE, A_VECTORS, batch * a_batch + row * a_line, a_step, k); }
vec4 load_b(uint batch, uint col, uint k) { return load_line(b, B_TYPE, B_VECTORS, batch * b_batch + col * b_line, b_step, k); }

float with_bias(float sum, uint row, uint col) {
    if (BIAS_TYPE == NONE) return vk_number(ALPHA) * sum;
    return vk_number(ALPHA) * sum + vk_number(BETA) * vk_operand(bias, BIAS_TYPE, BIAS_AXES, row, min(col, cols - 1u), cols);
}

void store_sums(uint batch, uint row, uint col, vec4 sums) {
    row += batch * rows;
#ifdef unscaled
    sums = unscaled(sums, row);
#endif
    if (BIAS_TYPE != NONE && BIAS_AXES == 1u && WHOLE_QUADS) sums = vk_number(ALPHA) * sums + vk_number(BETA) * read_float4(bias, BIAS_TYPE, col / 4u);
    else [[unroll]] for (uint i = 0u; i < 4u; i++) sums[i] = with_bias(sums[i], row, col + i);
    store_results(row, col, cols, sums);
}
