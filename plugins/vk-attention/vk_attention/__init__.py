"""Fused attention with a KV cache."""

VKCORE_API = 1
