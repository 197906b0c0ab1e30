"""4-bit linear and embedding layers."""

VKCORE_API = 1
