"""Embeds texts with sentence-transformers models."""

from vk_embed.embedder import Embedder

__all__ = ["Embedder"]
