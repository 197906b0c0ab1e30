#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t a; uint64_t b; uint64_t bias; uint64_t scale; EPILOGUE_PARAMS;
    uint batches; uint cols; uint depth; float eps;
    uint a_batch; uint a_line; uint a_step; uint b_batch; uint b_line; uint b_step;
};
CONSTANT uint ROWS = 1;
CONSTANT bool NORM = false;
CONSTANT int SCALE_TYPE = NONE;
#define rows ROWS
#include "epilogue.glsl"
#include "matmul_operands.glsl"

CONSTANT uint AHEAD = 4;  // A lane issues this many loads for each column before it waits for one.
CONSTANT bool NARROW = false;  // There are too few columns to fill the device, so a whole workgroup shares each pair.
const uint SUBGROUPS = WORKGROUP / SUBGROUP, LANES = NARROW ? WORKGROUP : SUBGROUP;
shared vec3 partial_sums[NARROW ? SUBGROUPS * ROWS : 1u];

// y = epilogue(ALPHA * a @ b.T + BETA * bias), for a: [batch, ROWS, depth] with few ROWS, and b: [batch, cols, depth].
// With NORM, a is first RMS-normalised and multiplied by scale: dense [depth], or none.
// LANES threads sum two neighbouring columns.
void main() {
    uint pairs = (cols + 1u) / 2u, item = NARROW ? group_index() : group_index() * SUBGROUPS + gl_SubgroupID;
    uint batch = item / pairs, col = item % pairs * 2u, lane = NARROW ? local_index() : gl_SubgroupInvocationID;
    if (batch >= batches) return;
    vec3 sums[ROWS];  // The sums of the two columns, and the sum of the squares of a.
    [[unroll]] for (uint row = 0u; row < ROWS; row++) sums[row] = vec3(0.0);
    for (uint start = 4u * lane; start < depth; start += 4u * LANES * AHEAD) {
        vec4 even[AHEAD], odd[AHEAD];
        [[unroll]] for (uint i = 0u; i < AHEAD; i++) {
            uint k = min(start + 4u * LANES * i, (depth - 1u) & ~3u);
            even[i] = load_b(batch, col, k);
            odd[i] = load_b(batch, min(col + 1u, cols - 1u), k);
        }
        [[unroll]] for (uint i = 0u; i < AHEAD; i++) {
            uint k = start + 4u * LANES * i;
            if (k >= depth) continue;
            vec4 factor = SCALE_TYPE == NONE ? vec4(1.0) : load_line(scale, SCALE_TYPE, A_VECTORS, 0u, 1u, k);
            [[unroll]] for (uint row = 0u; row < ROWS; row++) {
                vec4 x = load_a(batch, row, k);
                sums[row] += vec3(dot(x * factor, even[i]), dot(x * factor, odd[i]), NORM ? dot(x, x) : 0.0);
            }
        }
    }
    vec3 own = vec3(0.0);  // Lane i finishes row i.
    [[unroll]] for (uint row = 0u; row < ROWS; row++) {
        vec3 total = subgroupAdd(sums[row]);
        if (lane == row) own = total;
        if (NARROW && subgroupElect()) partial_sums[gl_SubgroupID * ROWS + row] = total;
    }
    if (NARROW) barrier();
    if (lane >= ROWS) return;
    if (NARROW) for (uint i = 1u; i < SUBGROUPS; i++) own += partial_sums[i * ROWS + lane];
    if (NORM) own.xy *= safe_rsqrt(own.z / float(depth) + eps);
    uint row = batch * ROWS + lane;
    vec2 results = vec2(with_bias(own.x, row, col), with_bias(own.y, row, col + 1u));
    // This is a loop around one call, because drivers are slow to compile each copy of the epilogue.
    for (uint i = 0u; i < (PAIRED ? 1u : min(2u, cols - col)); i++)
        store_result(row, PAIRED ? col / 2u : col + i, PAIRED ? cols / 2u : cols, results[i], results.y);
}
