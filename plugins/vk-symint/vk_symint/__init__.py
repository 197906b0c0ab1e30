"""Symbolic integer arithmetic on the host."""

VKCORE_API = 1
