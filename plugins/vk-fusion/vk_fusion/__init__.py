"""Merges projections, norms and elementwise ops into fewer dispatches."""

VKCORE_API = 1
