"""`snake` as a PyTorch op. Models import this module; the plugin's hooks do not, since it imports torch."""

import torch

from vk_snake import fused


@torch.library.custom_op("snake::snake", mutates_args=())
def snake(x: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
    return fused.snake(x, alpha)


snake.register_fake(fused.snake)
