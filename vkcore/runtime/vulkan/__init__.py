"""The only code that calls Vulkan: devices, memory, pipelines and command buffers."""
