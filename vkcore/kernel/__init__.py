"""What an op implementation uses to describe its dispatches. Nothing here calls Vulkan."""
