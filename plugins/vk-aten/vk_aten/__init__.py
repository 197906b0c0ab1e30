"""The standard PyTorch operators."""

VKCORE_API = 1
