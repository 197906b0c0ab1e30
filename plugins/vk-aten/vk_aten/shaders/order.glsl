// Maps floats to integers that sort in PyTorch's order, in which the two zeros are equal and NaN is the largest.
const int64_t HIGHEST = 0x7FFFFFFFFFFFFFFFl;
const int NAN_KEY = 0x7FFFFFFF;

int order_key(uint bits) {
    int size = int(bits & 0x7FFFFFFFu);
    return size > 0x7F800000 ? NAN_KEY : int(bits) < 0 ? -size : size;
}

int64_t load_key(uint64_t base, int type, uint i) {
    return IS_FLOAT(type) ? int64_t(order_key(floatBitsToUint(load_float(base, type, i)))) : load_int(base, type, i);
}
