"""Convolution, pooling and resampling."""

VKCORE_API = 1
