#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; EPILOGUE_PARAMS; uint64_t x; uint64_t shares; uint tokens; uint cols; };
#include "epilogue.glsl"
CONSTANT int SHARES_TYPE = F32;
CONSTANT uint SUMMED = 1;
CONSTANT bool ALIGNED = false;  // cols is a multiple of four

// x: dense float32 [tokens, SUMMED, cols]; shares: dense [tokens, SUMMED]. y = epilogue(sum of shares * x), [tokens, cols].
void main() {
    uint quads = (cols + 3u) / 4u, token = thread_index() / quads, col = thread_index() % quads * 4u;
    if (token >= tokens) return;
    vec4 sums = vec4(0.0);
    [[unroll]] for (uint slot = 0u; slot < SUMMED; slot++) {
        uint pair = token * SUMMED + slot;
        vec4 values;
        if (ALIGNED) values = read_float4(x, F32, pair * quads + col / 4u);
        else [[unroll]] for (uint i = 0u; i < 4u; i++) values[i] = load_float(x, F32, pair * cols + min(col + i, cols - 1u));
        sums += values * load_float(shares, SHARES_TYPE, pair);
    }
    store_results(token, col, cols, sums);
}
