// Reads which expert each pair of a token and a slot has chosen. Include this after a push constant named chosen.
#include "readonly.glsl"
CONSTANT int CHOSEN_TYPE = I64;
CONSTANT uint EXPERTS = 1;

// A negative index counts from the end. One that is out of range raises a fault, and gives expert 0.
uint expert_of(uint pair) {
    int64_t index = load_int(chosen, CHOSEN_TYPE, pair);
    uint64_t expert = uint64_t(index < 0l ? index + int64_t(EXPERTS) : index);
    if (expert < uint64_t(EXPERTS)) return uint(expert);
    raise_fault(index);
    return 0u;
}
