#version 460
#include "vkcore.glsl"
#include "math.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t x; uint64_t weight; uint64_t bias; uint64_t positions; uint64_t state; uint64_t y;
    uint64_t slots;
    uint batch; uint rows; uint channels; uint sequence_stride; uint row_stride; uint channel_stride;
};
#include "chunk.glsl"
#include "slots.glsl"

CONSTANT int X_TYPE = F32; CONSTANT int WEIGHT_TYPE = F32; CONSTANT int BIAS_TYPE = NONE;
CONSTANT uint TAPS = 4;
CONSTANT uint RUN = 1;  // the tokens that a thread takes: at least TAPS, unless there is one row
CONSTANT bool SILU = false;

// x: [batch, rows, channels], any strides. weight: [channels, TAPS]. bias: [channels], or none. y: like x, dense.
// state: [slots, channels, TAPS], the latest inputs with the newest last. It is updated in place.
// A thread takes a run of tokens of one channel. Only the first run reads the state, so its thread also writes it.
void main() {
    uint runs = (rows + RUN - 1u) / RUN, channel = thread_index() % channels;
    uint run = thread_index() / channels % runs, sequence = thread_index() / channels / runs;
    if (sequence >= batch) return;
    uint padding = padding_of(sequence), first = padding + run * RUN;
    if (first >= rows) return;
    uint x_at = sequence * sequence_stride + channel * channel_stride, y_at = sequence * rows * channels + channel;
    uint state_at = (slot_of(sequence, false) * channels + channel) * TAPS, target = (slot_of(sequence, true) * channels + channel) * TAPS;

    // The TAPS inputs before the run, and then the run's own.
    float inputs[TAPS + RUN], taps[TAPS];
    bool is_fresh = starts_sequence(sequence);
    [[unroll]] for (uint i = 0u; i < TAPS; i++) {
        taps[i] = load_float(weight, WEIGHT_TYPE, channel * TAPS + i);
        inputs[i] = run == 0u ? load_state(state_at + i) : load_float(x, X_TYPE, x_at + (first + i - TAPS) * row_stride);
        if (run == 0u && is_fresh) inputs[i] = 0.0;
    }
    [[unroll]] for (uint i = 0u; i < RUN; i++)
        inputs[TAPS + i] = load_float(x, X_TYPE, x_at + min(first + i, rows - 1u) * row_stride);

    float offset = BIAS_TYPE == NONE ? 0.0 : load_float(bias, BIAS_TYPE, channel), first_result = 0.0;
    [[unroll]] for (uint i = 0u; i < RUN; i++) {
        float sum = offset;
        [[unroll]] for (uint tap = 0u; tap < TAPS; tap++) sum += taps[tap] * inputs[i + 1u + tap];
        if (SILU) sum *= sigmoid(sum);
        if (i == 0u) first_result = sum;
        if (first + i < rows) store_float(y, Y_TYPE, y_at + (first + i) * channels, sum);
    }
    if (run != 0u) return;

    // A chunk of fewer than TAPS tokens moves part of the old state down, which reads ahead of what has been written.
    uint tokens = rows - padding;
    [[unroll]] for (uint i = 0u; i < TAPS; i++) {
        float latest = 0.0;
        if (ONE_STEP) latest = inputs[i + 1u];
        else if (i + tokens >= TAPS) latest = load_float(x, X_TYPE, x_at + (rows + i - TAPS) * row_stride);
        else if (!is_fresh) latest = load_state(state_at + i + tokens);
        store_state(target + i, latest);
    }
    if (ONE_STEP) return;
    for (uint row = 0u; row < padding; row++) store_float(y, Y_TYPE, y_at + row * channels, first_result);
    if (loops_were_cut()) raise_fault(0);
}
