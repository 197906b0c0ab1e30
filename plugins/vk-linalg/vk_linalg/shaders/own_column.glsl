// For shaders in which each thread changes one column of x in place.
// x: dense float32 [batch, size, width]. a: float32 [batch, size, any], whose rows and columns lie `row_step` and
// `col_step` apart. list: dense [batch, steps], or none. `walk` is over a's batch. count = batch * width.
#include "math.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t x; uint64_t a; uint64_t list; uint64_t walk;
    uint count; uint size; uint width; uint steps; uint row_step; uint col_step;
};
CONSTANT bool BACKWARDS = false;

layout(buffer_reference, buffer_reference_align = 4) buffer FloatRef { float v; };
uint matrix, first_of_x, first_of_a;
#define X(row) FloatRef(x + 4ul * uint64_t(first_of_x + (row) * width)).v
// The indices are clamped because lavapipe makes a load that all lanes share even in the turn after a loop's last.
#define A(row, col) load_float(a, F32, first_of_a + min(row, size - 1u) * row_step + min(col, steps - 1u) * col_step)

// False in a thread that has no column.
bool find_column() {
    if (thread_index() >= count) return false;
    matrix = thread_index() / width;
    first_of_x = matrix * size * width + thread_index() % width;
    first_of_a = walk_offset(0u, matrix);
    return true;
}

// The i-th of the steps, in the order in which they are taken.
uint step_at(uint i) { return BACKWARDS ? steps - 1u - i : i; }
