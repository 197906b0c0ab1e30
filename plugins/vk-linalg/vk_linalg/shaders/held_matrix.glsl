// A workgroup's own matrix, in shared memory. There is a thread for each row, and for each column.
// The push constants are a (the input), y (the result, of a's shape), walk (over both), rows and cols.
#include "math.glsl"
#include "walk.glsl"
CONSTANT int A_TYPE = F32;
CONSTANT int Y_TYPE = F32;
CONSTANT uint SIZE = 4;  // At least as large as rows and cols.

// Rows are padded, so that the elements of a column lie in different banks.
shared float held[SIZE * (SIZE + 1u)];
#define M(row, col) held[(row) * (SIZE + 1u) + (col)]
#define OWN gl_LocalInvocationID.x

uint own_element(uint row) { return (group_index() * rows + row) * cols + OWN; }

void load_matrix() {
    if (OWN < cols)
        for (uint row = 0u; row < rows; row++) M(row, OWN) = load_float(a, A_TYPE, walk_offset(0u, own_element(row)));
    barrier();
}

// With `is_lower`, what lies above the diagonal is stored as zero.
void store_matrix(bool is_lower) {
    if (OWN < cols)
        for (uint row = 0u; row < rows; row++)
            store_float(y, Y_TYPE, walk_offset(1u, own_element(row)), is_lower && OWN > row ? 0.0 : M(row, OWN));
}
