"""The backend behind `torch.compile(module, backend="vkcore")`. It uses the compiler and the runtime."""
