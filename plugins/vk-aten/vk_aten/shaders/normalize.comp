#version 460
#include "vkcore.glsl"
#include "math.glsl"
#include "reduce.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t x; uint64_t weight; uint64_t bias; uint64_t y; uint64_t means; uint64_t scales; uint64_t walk;
    uint rows; uint width; uint channels; uint run; float eps;
};
CONSTANT int X_TYPE = F32;
CONSTANT int WEIGHT_TYPE = NONE;
CONSTANT int BIAS_TYPE = NONE;
CONSTANT int Y_TYPE = F32;
CONSTANT int MEANS_TYPE = NONE;
CONSTANT int SCALES_TYPE = NONE;
CONSTANT int MODE = 0;
CONSTANT uint ITEMS = 1;  // Each thread holds this many elements.
CONSTANT bool BY_SUBGROUP = false;  // If true, a subgroup handles each row. Otherwise a workgroup does.
CONSTANT bool BY_COLUMN = true;  // If true, an element's channel is its column.
const int SOFTMAX = 0, LOG_SOFTMAX = 1, STANDARDIZE = 2;

float row_sum(float value) { return BY_SUBGROUP ? subgroupAdd(value) : group_sum(value); }
float row_max(float value) { return BY_SUBGROUP ? subgroupMax(value) : group_max(value); }

#define EACH_ITEM [[unroll]] for (uint k = 0u, column = lane; k < ITEMS; k++, column += LANES) if (column < end)

// x, y: floats [rows, width], with any strides; a row fits in its threads' ITEMS. y = MODE of each row of x.
// STANDARDIZE takes more tensors, each dense and optional. weight, bias: [channels], where each channel applies to `run`
// consecutive elements. means, scales: [rows], which it writes.
void main() {
    const uint LANES = BY_SUBGROUP ? SUBGROUP : WORKGROUP;
    uint lane = local_index() % LANES, row = group_index() * (WORKGROUP / LANES) + local_index() / LANES;
    uint first = row * width, end = row < rows ? width : 0u;
    float held[ITEMS], total = 0.0;
    EACH_ITEM held[k] = load_float(x, X_TYPE, walk_offset(0, first + column));

    if (MODE != STANDARDIZE) {
        float top = -INFINITY;
        EACH_ITEM top = max(top, held[k]);
        top = row_max(top);
        EACH_ITEM {
            precise float shifted = held[k] - top;
            float power = safe_exp(shifted);
            held[k] = MODE == SOFTMAX ? power : shifted;
            total += power;
        }
        total = row_sum(total);
        float term = MODE == SOFTMAX ? 1.0 / total : safe_log(total);
        EACH_ITEM store_float(y, Y_TYPE, walk_offset(1, first + column), MODE == SOFTMAX ? held[k] * term : held[k] - term);
        return;
    }

    float factors[ITEMS], offsets[ITEMS];  // These are loaded early, so that they arrive while the sums are taken.
    EACH_ITEM {
        uint channel = BY_COLUMN ? column : (first + column) / run % channels;
        factors[k] = WEIGHT_TYPE == NONE ? 1.0 : load_float(weight, WEIGHT_TYPE, channel);
        offsets[k] = BIAS_TYPE == NONE ? 0.0 : load_float(bias, BIAS_TYPE, channel);
    }
    EACH_ITEM total += held[k];
    float mean = safe_div(row_sum(total), float(width)), squares = 0.0;
    EACH_ITEM {
        held[k] -= mean;
        squares += held[k] * held[k];
    }
    float scale = safe_rsqrt(row_sum(squares) / float(width) + eps);
    EACH_ITEM store_float(y, Y_TYPE, walk_offset(1, first + column), held[k] * scale * factors[k] + offsets[k]);
    if (lane != 0u || row >= rows) return;
    if (MEANS_TYPE != NONE) store_float(means, MEANS_TYPE, row, mean);
    if (SCALES_TYPE != NONE) store_float(scales, SCALES_TYPE, row, scale);
}
