"""Runs programs on Vulkan. Only `fallback` ever imports torch."""
