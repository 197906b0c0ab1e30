// The delta rule takes a prompt in blocks of TOKENS tokens. Include this file after the push constants.
//
// Let s be a channel's state before a block, and r[t] = v[t] - seen[t] * dot(s, k[t]) what s fails to predict for
// token t. Everything that the block does is linear in r, with terms that all the channels of a head share:
//   y[t] = read[t] * dot(s, q[t]) + sum of results[t][j] * r[j]
//   the new state = kept * s + sum of k[t] * changes[t][j] * r[j]
// So the tokens of a block need not wait for each other. `terms` has TERM_QUADS quads for each token t of each block:
// (seen, read, kept, unused), and then the pairs (changes, results), with that of j in place t ^ j.
#include "chunk.glsl"
#include "readonly.glsl"

CONSTANT uint TOKENS = 2;  // a power of two
CONSTANT uint SIZE = 4;  // of a key: a multiple of four
CONSTANT uint SHARING_HEADS = 1;  // this many neighbouring heads read the same queries and keys
CONSTANT int Q_TYPE = F32; CONSTANT int K_TYPE = F32;
const uint TERM_QUADS = 1u + TOKENS / 2u;
#define FOR_EACH_TOKEN(t) [[unroll]] for (uint t = 0u; t < TOKENS; t++)

uint sequence, head, padding;

// The row of the inputs for a token of a block. Padding reads the first token, and rows past the end the last.
uint source_row(uint block, uint token) { return sequence * rows + clamp(block * TOKENS + token, padding, rows - 1u); }
uint terms_at(uint block, uint token) { return (((sequence * heads + head) * ((rows + TOKENS - 1u) / TOKENS) + block) * TOKENS + token) * TERM_QUADS; }

vec4 query_quad(uint row, uint quad) { return read_float4(q, Q_TYPE, row * (q_stride / 4u) + head / SHARING_HEADS * (SIZE / 4u) + quad); }
vec4 key_quad(uint row, uint quad) { return read_float4(k, K_TYPE, row * (k_stride / 4u) + head / SHARING_HEADS * (SIZE / 4u) + quad); }
