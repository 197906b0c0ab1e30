#version 460
#include "vkcore.glsl"
#include "operands.glsl"

layout(push_constant) uniform Params { VK_HEADER; OPERAND_PARAMS(int64_t); };
CONSTANT int COMMON_TYPE = I64;
CONSTANT bool HAS_LOW = false;
CONSTANT bool HAS_HIGH = false;

const int COPY = 0, ADD = 1, SUB = 2, MUL = 3, DIV = 4, FLOOR_DIVIDE = 5, FMOD = 6, REMAINDER = 7, POW = 8,
    MAXIMUM = 9, MINIMUM = 10, CLAMP = 11, WHERE = 12, NEG = 13, ABS = 14, SIGN = 15, RELU = 16,
    EQ = 17, NE = 18, LT = 19, LE = 20, GT = 21, GE = 22,
    AND = 23, OR = 24, XOR = 25, NOT = 26, LEFT_SHIFT = 27, RIGHT_SHIFT = 28, GCD = 29;
const int BITS = 8 * int(SIZE_OF(COMMON_TYPE));

int64_t as_common(int64_t x) {
    if (COMMON_TYPE == BOOL) return int64_t(x != 0l);
    return COMMON_TYPE == U8 ? int64_t(uint(x) & 255u) : x << (64 - BITS) >> (64 - BITS);
}

uint64_t magnitude(int64_t x) { return uint64_t(x < 0l ? -x : x); }

// This divides the magnitudes, because drivers disagree about negative operands.
int64_t divide(int64_t p, int64_t q) {
    if (q == 0l) {
        raise_fault(0);
        return 0l;
    }
    bool opposed = (p < 0l) != (q < 0l);
    int64_t quotient = int64_t(magnitude(p) / magnitude(q));
    if (opposed) quotient = -quotient;
    if ((OP == FLOOR_DIVIDE || OP == REMAINDER) && opposed && quotient * q != p) quotient--;
    return OP == DIV || OP == FLOOR_DIVIDE ? quotient : p - quotient * q;
}

int64_t power(int64_t base, int64_t exponent) {
    if (exponent < 0l) return magnitude(base) != 1ul ? 0l : (exponent & 1l) != 0l ? base : 1l;
    int64_t result = 1l;
    for (; exponent != 0l; exponent >>= 1, base *= base) result *= (exponent & 1l) != 0l ? base : 1l;
    return result;
}

int64_t gcd(uint64_t p, uint64_t q) {
    while (q != 0ul) {
        uint64_t rest = p % q;
        p = q;
        q = rest;
    }
    return int64_t(p);
}

int64_t compute(int64_t p, int64_t q, int64_t r) {
    switch (OP) {
        case ADD: return p + q * r;
        case SUB: return p - q * r;
        case MUL: return p * q;
        case DIV: case FLOOR_DIVIDE: case FMOD: case REMAINDER: return divide(p, q);
        case POW: return power(p, q);
        case MAXIMUM: return max(p, q);
        case MINIMUM: return min(p, q);
        case CLAMP: p = HAS_LOW ? max(p, q) : p; return HAS_HIGH ? min(p, r) : p;
        case WHERE: return p != 0l ? q : r;
        case NEG: return -p;
        case ABS: return int64_t(magnitude(p));
        case SIGN: return int64_t(p > 0l) - int64_t(p < 0l);
        case RELU: return max(p, 0l);
        case EQ: return int64_t(p == q);
        case NE: return int64_t(p != q);
        case LT: return int64_t(p < q);
        case LE: return int64_t(p <= q);
        case GT: return int64_t(p > q);
        case GE: return int64_t(p >= q);
        case AND: return p & q;
        case OR: return p | q;
        case XOR: return p ^ q;
        case NOT: return ~p;
        case LEFT_SHIFT: return uint64_t(q) < uint64_t(BITS) ? p << int(q) : 0l;
        case RIGHT_SHIFT: return p >> int(min(uint64_t(q), 63ul));
        case GCD: return gcd(magnitude(p), magnitude(q));
    }
    return p;
}

// y, a, b, c: `count` integers or bools of one shape, with any strides. y = OP(a, b, c), computed as COMMON_TYPE.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    int64_t result = compute(as_common(LOAD_A(load_int, i)), as_common(LOAD_B(load_int, i)), as_common(LOAD_C(load_int, i)));
    store_int(y, Y_TYPE, walk_offset(0, i), result);
}
