"""Keeps what `forward` assigns to the buffers of submodules. Export sees only those of the top module."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree


def can_replace(old: Any, new: Any) -> bool:
    """Whether `new` can be written into `old` with nothing lost."""
    return (
        isinstance(new, torch.Tensor)
        and list(map(str, new.shape)) == list(map(str, old.shape))
        and torch.promote_types(old.dtype, new.dtype) == old.dtype
    )


@contextmanager
def written_in_place(model: torch.nn.Module) -> Iterator[None]:
    """Within the block, a call of the model ends by turning each such assignment into a write to the old buffer."""
    before: list[tuple[torch.nn.Module, str, torch.Tensor]] = []

    def remember(*_: Any) -> None:
        held = [(module, name, buffer) for module in model.modules() for name, buffer in module._buffers.items()]
        before[:] = [entry for entry in held if entry[2] is not None]

    def write(_module: Any, _args: Any, result: Any) -> Any:
        assigned = [
            (module, name, old, new)
            for module, name, old in before
            if (new := module._buffers.get(name)) is not old and can_replace(old, new)
        ]
        if all(module is model for module, *_ in assigned):
            return result
        # Anything that is returned or assigned may be one of the old buffers, so all are copied before any is written.
        result = pytree.tree_map_only(torch.Tensor, torch.clone, result)
        for module, name, old, new in [(module, name, old, new.clone()) for module, name, old, new in assigned]:
            if module is model:
                setattr(module, name, new)
            else:
                module._buffers[name] = old.copy_(new)
        return result

    with model.register_forward_pre_hook(remember), model.register_forward_hook(write):
        yield
