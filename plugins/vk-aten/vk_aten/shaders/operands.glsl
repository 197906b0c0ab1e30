// The operands of an elementwise kernel. Each is a tensor, or a number if its type is NONE.
#include "walk.glsl"

#define OPERAND_PARAMS(number) \
    uint64_t a; uint64_t b; uint64_t c; uint64_t y; uint64_t walk; \
    number a_number; number b_number; number c_number; uint count
CONSTANT int A_TYPE = NONE;
CONSTANT int B_TYPE = NONE;
CONSTANT int C_TYPE = NONE;
CONSTANT int Y_TYPE = F32;
CONSTANT int OP = 0;

#define LOAD_A(load, i) (A_TYPE == NONE ? a_number : load(a, A_TYPE, walk_offset(1, i)))
#define LOAD_B(load, i) (B_TYPE == NONE ? b_number : load(b, B_TYPE, walk_offset(2, i)))
#define LOAD_C(load, i) (C_TYPE == NONE ? c_number : load(c, C_TYPE, walk_offset(3, i)))
