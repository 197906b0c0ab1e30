#version 460
#include "vkcore.glsl"
#include "math.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t gates; uint64_t weight; uint64_t bias; uint64_t source; uint64_t target; uint64_t memory; uint64_t y;
    uint steps; uint batch; uint directions; uint depth; uint units;
    uint share;  // the units of one workgroup
    uint slices;  // This many threads share the sum of one gate.
    uint first; uint count;
};
const int LSTM = 0, GRU = 1, TANH = 2, RELU = 3, PROJECTION = 4;
CONSTANT int CELL = LSTM;
CONSTANT bool IS_LOOPED = false;  // If true, a workgroup has all the units, so it can take many steps by itself.
CONSTANT uint CAPACITY = 1024;
CONSTANT int GATES_TYPE = F32;
CONSTANT int WEIGHT_TYPE = F32;
CONSTANT int BIAS_TYPE = F32;
CONSTANT int Y_TYPE = F32;
const uint GATE_COUNT = CELL == LSTM ? 4u : CELL == GRU ? 3u : 1u;

shared float sums[CAPACITY];  // [slices, GATE_COUNT, share]
shared float held[CAPACITY];  // the hidden state, if IS_LOOPED

float hidden(uint sequence, uint i) { return IS_LOOPED ? held[i] : load_float(source, F32, sequence * depth + i); }

// A unit's next hidden state, from the input's and the old state's shares of its gates.
float advance(vec4 given, vec4 own, uint sequence, uint unit) {
    vec4 total = given + own;
    if (CELL == LSTM) {
        uint at = sequence * units + unit;
        float kept = sigmoid(total.y) * load_float(memory, F32, at) + sigmoid(total.x) * safe_tanh(total.z);
        store_float(memory, F32, at, kept);
        return sigmoid(total.w) * safe_tanh(kept);
    }
    if (CELL == GRU) {
        float fresh = safe_tanh(given.z + sigmoid(total.x) * own.z);
        return fresh + sigmoid(total.y) * (hidden(sequence, unit) - fresh);
    }
    return CELL == TANH ? safe_tanh(total.x) : CELL == RELU ? nan_max(total.x, 0.0) : total.x;
}

// All dense, with rows = GATE_COUNT * units. gates: [steps, batch, directions, rows] or none. weight: [directions,
// depth, rows]. bias: [directions, rows] or none. source: float32 [directions, batch, depth]. target, memory: float32
// [directions, batch, units]. y: [steps, batch, directions, units] or none.
// Takes `count` steps from `first` on, from the hidden state `source` to `target`. Direction 1 counts from the end.
void main() {
    uint thread = gl_LocalInvocationID.x, parts = (units + share - 1u) / share, rows = GATE_COUNT * units;
    uint sequence = group_index() / parts, start = group_index() % parts * share, direction = sequence / batch;
    uint shared_rows = GATE_COUNT * share;
    if (IS_LOOPED) {
        for (uint i = thread; i < depth; i += WORKGROUP) held[i] = load_float(source, F32, sequence * depth + i);
        barrier();
    }
    for (uint step = first; step < first + count; step++) {
        for (uint i = thread; i < slices * shared_rows; i += WORKGROUP) {
            uint unit = min(start + i % share, units - 1u), row = i % shared_rows / share * units + unit;
            float sum = 0.0;
            for (uint k = i / shared_rows; k < depth; k += slices) {
                sum += hidden(sequence, k) * load_float(weight, WEIGHT_TYPE, (direction * depth + k) * rows + row);
            }
            sums[i] = sum;
        }
        barrier();
        uint time = direction == 0u ? step : steps - 1u - step;
        uint place = (time * batch + sequence % batch) * directions + direction;
        for (uint i = thread; i < min(share, units - start); i += WORKGROUP) {
            uint unit = start + i;
            vec4 given = vec4(0.0), own = vec4(0.0);
            [[unroll]] for (uint gate = 0u; gate < GATE_COUNT; gate++) {
                uint row = gate * units + unit;
                if (GATES_TYPE != NONE) given[gate] = load_float(gates, GATES_TYPE, place * rows + row);
                if (BIAS_TYPE != NONE) own[gate] = load_float(bias, BIAS_TYPE, direction * rows + row);
                for (uint slice = 0u; slice < slices; slice++) own[gate] += sums[slice * shared_rows + gate * share + i];
            }
            float next = advance(given, own, sequence, unit);
            if (IS_LOOPED) held[unit] = next;
            if (Y_TYPE != NONE) store_float(y, Y_TYPE, place * units + unit, next);
            if (step + 1u == first + count) store_float(target, F32, sequence * units + unit, next);
        }
        barrier();
    }
    if (IS_LOOPED && loops_were_cut()) raise_fault(first);
}
