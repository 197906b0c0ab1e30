// Reads the rows of x as halves, for the kernels on matrix units. A row has BLOCKS blocks of 32.
CONSTANT bool SCALED_ROWS = false;  // The rows of x were divided by powers of two, and each has eight more halves.
#define X_PITCH (32u * BLOCKS + (SCALED_ROWS ? 8u : 0u))
#define unscaled(sums, row) (SCALED_ROWS ? (sums) * row_scale(x, X_PITCH, row) : (sums))

uvec4 fetch_a(uint batch, uint row, uint k) { return READ_32x4(x, row * (X_PITCH / 8u) + k / 8u); }
