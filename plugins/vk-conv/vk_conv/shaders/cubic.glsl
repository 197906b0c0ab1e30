// Keys' cubic convolution kernel with parameter a.
float cubic(float distance, float a) {
    float d = abs(distance);
    return d <= 1.0 ? ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0 : d < 2.0 ? (((d - 5.0) * d + 8.0) * d - 4.0) * a : 0.0;
}
