// PyTorch's order of floats, as integers: the two zeros are equal, and NaN is above all.
const int64_t HIGHEST = 0x7FFFFFFFFFFFFFFFl;

int order_key(uint bits) {
    int size = int(bits & 0x7FFFFFFFu);
    return size > 0x7F800000 ? 0x7FFFFFFF : int(bits) < 0 ? -size : size;
}
