"""Runs programs on Vulkan. Only the ops that are left to PyTorch ever import torch."""
