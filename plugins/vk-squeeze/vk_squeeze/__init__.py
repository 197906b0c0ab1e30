"""Squeezes [batch, 1, dim] around 4-bit linear layers."""

VKCORE_API = 1
