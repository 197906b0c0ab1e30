// Turns dot products into masked scores, for all the attention shaders.
// It needs the push constants `spans`, `keys` and `logits`, a table of the addresses of any mask and then any sinks.
#include "math.glsl"

CONSTANT int Q_TYPE = F32;
CONSTANT int K_TYPE = F32;
CONSTANT int V_TYPE = F32;
CONSTANT int Y_TYPE = F32;
CONSTANT int MASK_TYPE = NONE;
CONSTANT int SINKS_TYPE = NONE;
CONSTANT uint MASK_AXES = 0;  // The axes along which the mask varies, as bits: 4 for batch, 2 for heads, 1 for queries.
CONSTANT bool CAUSAL = false;
CONSTANT bool ZERO_IF_HIDDEN = true;  // If true, a query that sees no key gives zeros rather than NaN.
CONSTANT float SCALE = 1.0;
CONSTANT float SOFTCAP = 0.0;
CONSTANT uint HEADS = 1;
CONSTANT uint KV_HEADS = 1;
CONSTANT uint DIM = 8;
const uint GROUP = HEADS / KV_HEADS;
const float LOWEST = -3.402823466e38;

// A query may see the keys from `first` up to `end`. The span is plain if the mask changes no score inside it.
struct Span { uint first; uint end; bool is_plain; };

uint mask_row(uint batch, uint head, uint query, uint queries) {
    uint row = (MASK_AXES & 4u) != 0u ? batch : 0u;
    if ((MASK_AXES & 2u) != 0u) row = row * HEADS + head;
    return (MASK_AXES & 1u) != 0u ? row * queries + query : row;
}

Span span_of(uint row, uint query) {
    uvec4 span = MASK_TYPE == NONE ? uvec4(0u, keys, 1u, 0u) : AT_32x4(spans, row);
    uint end = min(span.y, CAUSAL ? min(keys, query + 1u) : keys);
    return Span(min(span.x, end), end, span.z != 0u);
}

float score_of(float product, uint row, uint key, Span span) {
    if (key < span.first || key >= span.end) return -INFINITY;
    float score = SOFTCAP == 0.0 ? product * SCALE : SOFTCAP * safe_tanh(product * SCALE / SOFTCAP);
    if (MASK_TYPE == NONE || span.is_plain) return score;
    float entry = load_float(AT_64(logits, 0), MASK_TYPE, row * keys + key);
    return MASK_TYPE != BOOL ? score + entry : entry != 0.0 ? score : -INFINITY;
}

// `top` is the largest score so far. It starts at LOWEST, not minus infinity, so a hidden key's weight is 0 and not NaN.
float weight_of(float score, float top) { return exp(score - top); }

// What to multiply a row's sums by. A head's sink is one more score, which takes its share of the total but has no value.
float inverse_total(float total, float top, uint head) {
    if (SINKS_TYPE != NONE) {
        float lead = load_float(AT_64(logits, uint(MASK_TYPE != NONE)), SINKS_TYPE, head) - top;
        if (!is_nan(lead) && lead > 80.0) return 0.0;
        total += exp(lead);
    }
    return total != 0.0 ? 1.0 / total : ZERO_IF_HIDDEN ? 0.0 : NAN;
}
