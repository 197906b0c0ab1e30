"""Assert ops that cost no dispatch."""

VKCORE_API = 1
