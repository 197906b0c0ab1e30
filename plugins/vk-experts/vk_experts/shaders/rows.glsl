// Where the experts' rows lie in their one matrix, and what the kernels need to read it.
#ifdef FLOAT_WEIGHT
#include "float_blocks.glsl"
#else
#include "blocks.glsl"
#endif
CONSTANT int X_TYPE = F32;
CONSTANT int BIAS_TYPE = NONE;
CONSTANT uint FAN = 1;  // This many neighbouring pairs read the same row of x.
CONSTANT bool PAIRS_HALVES = false;  // The results alternate between the two halves of an expert's rows.

uint weight_row(uint expert, uint col) { return expert * cols + (PAIRS_HALVES ? col % 2u * (cols / 2u) + col / 2u : col); }
