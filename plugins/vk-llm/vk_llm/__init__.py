"""Generate and chat with Hugging Face language models."""

VKCORE_API = 1
