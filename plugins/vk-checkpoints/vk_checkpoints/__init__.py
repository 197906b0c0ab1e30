"""Reads quantized Transformers checkpoints for vk-llm, through the entry points of the group `vk_llm.checkpoints`."""
