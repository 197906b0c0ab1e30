"""Finds and fuses rotary embeddings."""

VKCORE_API = 1
