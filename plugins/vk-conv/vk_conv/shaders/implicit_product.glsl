// A convolution as tiled products, one for each group: a row is an output position, a column an output channel, and
// the depth runs over kernel positions and, within each, input channels.
//
// Along an axis, every PHASES-th output of a transposed convolution meets the same few kernel positions. Each phase
// is a product of its own, so that the gaps between inputs are never multiplied.
layout(push_constant) uniform Params {
    VK_HEADER; uint64_t x; uint64_t weight; uint64_t bias; EPILOGUE_PARAMS; TILE_PARAMS;
    uint in_0; uint in_1; uint in_2; uint out_0; uint out_1; uint out_2;
};
#include "epilogue.glsl"
#include "geometry.glsl"

CONSTANT int X_TYPE = F32; CONSTANT int WEIGHT_TYPE = F32; CONSTANT int BIAS_TYPE = NONE;
CONSTANT uint GROUPS = 1;
CONSTANT bool TRANSPOSED = false;
CONSTANT bool POINTWISE = false;  // True if each output position reads only the same input position.
CONSTANT bool RAGGED_GROUPS = false;  // True if groups do not start on multiples of four. The epilogue is then skipped.
CONSTANT uint PHASES_0 = 1; CONSTANT uint PHASES_1 = 1; CONSTANT uint PHASES_2 = 1;
#define PHASES uvec3(PHASES_0, PHASES_1, PHASES_2)
#define TAPS quotients_up(KERNEL, PHASES)
const uint PHASE_COUNT = PHASES_0 * PHASES_1 * PHASES_2;
const uint NOWHERE = 0xFFFFFFFFu;

uint channels, channels_inverse;  // The input channels of one group.
uvec3 row_size, row_size_inverse;  // The output positions of one phase.

void measure() {
    channels = depth / volume(TAPS);
    channels_inverse = reciprocal(channels);
    row_size = quotients_up(RESULT_SIZE, PHASES);
    row_size_inverse = reciprocal(row_size);
}

uvec3 phase_of(uint batch) { return unflatten_fixed(batch % PHASE_COUNT, PHASES); }

// Returns the output position in xyz, and the image in w.
uvec4 position_of(uint batch, uint row) {
    uvec4 at = unflatten(row, row_size, row_size_inverse);
    return uvec4(at.xyz * PHASES + phase_of(batch), at.w);
}

// Returns the kernel position in xyz, and the channel in w.
uvec4 tap_of(uint batch, uint k) {
    uvec2 split = volume(TAPS) == 1u ? uvec2(0u, k) : divide(k, channels, channels_inverse);
    return uvec4(unflatten_fixed(split.x, TAPS) * PHASES + remainders(phase_of(batch) + PADDING, PHASES), split.y);
}

bool is_in_kernel(uvec3 tap) { return PHASE_COUNT == 1u || all(lessThan(tap, KERNEL)); }

// Where element (row, k) of the first operand is in x, or NOWHERE for a zero.
uint x_index(uint batch, uint row, uint k) {
    uint group = GROUPS == 1u ? 0u : batch / PHASE_COUNT;
    if (POINTWISE) return (row * GROUPS + group) * channels + k;
    uvec4 at = position_of(batch, row), tap = tap_of(batch, k);
    uvec3 source;
    bool is_inside = find_source(TRANSPOSED, at.xyz, tap.xyz, INPUT_SIZE, source);
    uint pixel = at.w * volume(INPUT_SIZE) + flat_index(source, INPUT_SIZE);
    return is_inside && is_in_kernel(tap.xyz) ? (pixel * GROUPS + group) * channels + tap.w : NOWHERE;
}

uint weight_index(uint batch, uint col, uint k) {
    uint line = batch / PHASE_COUNT * cols + col;
    if (PHASE_COUNT == 1u) return line * depth + k;
    uvec4 tap = tap_of(batch, k);
    return is_in_kernel(tap.xyz) ? (line * volume(KERNEL) + flat_index(tap.xyz, KERNEL)) * channels + tap.w : NOWHERE;
}

vec4 load_a(uint batch, uint row, uint k) {
    uint i = x_index(batch, row, k);
    return !POINTWISE && i == NOWHERE ? vec4(0.0) : load_float4(x, X_TYPE, i / 4u);
}

vec4 load_b(uint batch, uint col, uint k) {
    uint i = weight_index(batch, col, k);
    return PHASE_COUNT > 1u && i == NOWHERE ? vec4(0.0) : load_float4(weight, WEIGHT_TYPE, i / 4u);
}

void store_sums(uint batch, uint row, uint col, vec4 sums) {
    if (PHASE_COUNT > 1u) {
        uvec4 at = position_of(batch, row);
        if (any(greaterThanEqual(at.xyz, RESULT_SIZE))) return;
        row = at.w * volume(RESULT_SIZE) + flat_index(at.xyz, RESULT_SIZE);
    }
    uint first = batch / PHASE_COUNT * cols + col, width = GROUPS * cols;
    if (!RAGGED_GROUPS) {
        // Storage is readable up to a multiple of 16 bytes.
        store_results(row, first, width, BIAS_TYPE == NONE ? sums : sums + read_float4(bias, BIAS_TYPE, first / 4u));
        return;
    }
    for (uint i = 0u; i < min(4u, cols - col); i++) {
        float shift = BIAS_TYPE == NONE ? 0.0 : load_float(bias, BIAS_TYPE, first + i);
        store_float(y, Y_TYPE, row * width + first + i, sums[i] + shift);
    }
}
