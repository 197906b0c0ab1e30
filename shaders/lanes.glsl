// Makes the operands of matrix units from what each lane holds. A matrix must have eight elements for each lane.
//
// A lane's eight are four pairs: two in each of two lines that lie BAND apart. The order of a sum is free, so they may
// as well be weights of one block. Then LINE_LANES lanes load the blocks of a line, and eight products use them up.
CONSTANT bool KNOWN_LAYOUT = false;
const uint BAND = MATRIX / 2u, LINE_LANES = MATRIX / 4u;
#define own_line (gl_SubgroupInvocationID / LINE_LANES)
#define own_lane (gl_SubgroupInvocationID % LINE_LANES)

// Where the layout is unknown, each subgroup's matrix passes through here on its way to an operand.
shared uint pieces[KNOWN_LAYOUT ? 1u : WORKGROUP * 4u];

void store_piece(uvec4 pairs) {
    subgroupBarrier();
    [[unroll]] for (uint i = 0u; i < 4u; i++)
        pieces[(gl_SubgroupID * MATRIX + own_line + i / 2u * BAND) * BAND + i % 2u * LINE_LANES + own_lane] = pairs[i];
    subgroupBarrier();
}

#define FILL(operand, pairs, order) \
    if (KNOWN_LAYOUT) { \
        VK_UNROLLED(i, 8u, operand[i] = unpackFloat2x16(pairs[i / 2u % 4u])[i % 2u]) \
    } else { \
        store_piece(pairs); \
        coopMatLoad(operand, pieces, gl_SubgroupID * MATRIX * BAND, BAND, order); \
    }

// The pairs are those of the upper line, and then those of the lower line.
MatrixA as_left(uvec4 pairs) {
    MatrixA operand;
    FILL(operand, pairs, ROW_MAJOR)
    return operand;
}

MatrixB as_right(uvec4 pairs) {
    MatrixB operand;
    FILL(operand, pairs, COLUMN_MAJOR)
    return operand;
}
