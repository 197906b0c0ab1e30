"""`vkcore check`: runs the cases that plugins ship, to find the kernels that a device gets wrong. Needs no torch."""
