"""A Transformers model with no weights, for loaders that read a format which Transformers cannot keep packed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers.initialization import no_init_weights

from vk_llm.errors import CHECK_FILES, failing_as
from vk_llm.model_classes import auto_class
from vkcore import VkcoreError
from vkcore.plugin import PackedWeight, set_packed_weight, to_torch

__all__ = ["Skeleton"]


class Skeleton:
    """Call `fill` for each stored tensor, and then `finish`. `name` stands for the model in errors.

    The parameters take no memory until they are filled. Buffers that the model computes, such as rotary rates, are
    real. `shapes` has the shape of everything that can be filled, by its name in the model's `state_dict`.
    """

    def __init__(self, config: Any, name: str = "The model", *, trust_remote_code: bool = False) -> None:
        with (
            failing_as(f"Cannot build {name} from its config", CHECK_FILES),
            no_init_weights(),
            torch.nn.modules.module.register_module_parameter_registration_hook(_without_memory),
        ):
            self.model = (
                auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code).eval()
            )
        self.name = name
        self.shapes = {key: tuple(tensor.shape) for key, tensor in self.model.state_dict().items()}
        self._parameters = [key for key, _ in self.model.named_parameters(remove_duplicate=False)]
        ties = self.model.get_expanded_tied_weights_keys(all_submodels=True)
        self._ties = [*ties.items(), *((source, target) for target, source in ties.items())]
        self._filled: dict[str, tuple[Any, np.ndarray | None]] = {}

    def check(self, shapes: dict[str, Sequence[int]]) -> None:
        """Raises what filling tensors of these names and shapes would, so that a bad file fails before it is read."""
        for key, shape in shapes.items():
            self._check_shape(key, shape)
        self._check_whole({*shapes, *(target for target, source in self._ties if source in shapes)})

    def fill(
        self, key: str, weight: PackedWeight | torch.Tensor | np.ndarray, *, columns: np.ndarray | None = None
    ) -> None:
        """Sets a parameter or a buffer. `columns` is as for `set_packed_weight`.

        A float matrix keeps its dtype and its memory, since the compiler widens it without a copy. So a model with
        16-bit matrices runs eagerly only after `model.float()`.
        """
        self._check_shape(key, weight.shape)
        stored: Any = to_torch(weight) if isinstance(weight, np.ndarray) else weight
        if not isinstance(stored, PackedWeight) and key in self._parameters:
            if stored.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
                raise VkcoreError(f"{self.name} holds {key} as {stored.dtype}, with no scales for it. {CHECK_FILES}")
            is_kept = stored.ndim > 1 and stored.dtype != torch.float64
            stored = torch.nn.Parameter(stored if is_kept else stored.float(), requires_grad=False)
        self._set(key, stored, columns)

    def fill_view(
        self, key: str, weight: PackedWeight, *, columns: np.ndarray | None = None, is_transposed: bool = False
    ) -> None:
        """As `fill`, for a parameter that is `weight` cut into a stack of matrices, transposed, or both."""
        shape = self.shapes.get(key, weight.shape)
        *stack, rows, depth = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
        self._check_shape(key, shape if (math.prod(stack) * rows, depth) == weight.shape else weight.shape)
        path, _, attribute = key.rpartition(".")
        set_packed_view(self.model.get_submodule(path), attribute, weight, columns, shape, is_transposed)
        self._filled[key] = torch.zeros(()).expand(shape), None  # This takes no memory.

    def finish(self) -> Any:
        """The model, in eval mode. Of two weights that the config ties, one that was not filled becomes the other."""
        for target, source in self._ties:
            if target not in self._filled and source in self._filled:
                self._set(target, *self._filled[source])
        self._check_whole(set(self._filled))
        return self.model

    def _set(self, key: str, weight: Any, columns: np.ndarray | None) -> None:
        path, _, attribute = key.rpartition(".")
        module = self.model.get_submodule(path)
        if isinstance(weight, PackedWeight):
            set_packed_weight(module, attribute, weight, columns=columns)
        else:
            setattr(module, attribute, weight)
        self._filled[key] = weight, columns

    def _check_shape(self, key: str, shape: Sequence[int]) -> None:
        if key not in self.shapes:
            raise VkcoreError(f"{self.name} holds {key}, for which its architecture has no place. {CHECK_FILES}")
        if tuple(shape) != self.shapes[key]:
            raise VkcoreError(
                f"The weights of {self.name} do not fit its config: {key} has the shape {list(shape)}, "
                f"not {list(self.shapes[key])}. {CHECK_FILES}"
            )

    def _check_whole(self, present: set[str]) -> None:
        if missing := [key for key in self._parameters if key not in present]:
            raise VkcoreError(
                f"{self.name} lacks weights of a causal language model, such as {missing[0]}. {CHECK_FILES}"
            )


def _without_memory(module: Any, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter:
    """The constructor's own tensor is dropped before anything is written to it."""
    return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)


def set_packed_view(
    module: Any, name: str, weight: PackedWeight, columns: Any, shape: tuple[int, ...], is_transposed: bool
) -> None:
    """As `set_packed_weight`, for a parameter of `shape` that is the matrix cut into a stack, transposed, or both."""
    set_packed_weight(module, name, weight, columns=columns)
    base: type = type(module)
    module.__class__ = _with_view(base, name, (*shape[:-2], -1, weight.shape[1]), is_transposed)


@cache
def _with_view(base: type, name: str, shape: tuple[int, ...], is_transposed: bool) -> type:
    def read(module: Any) -> Any:
        stack = getattr(base, name).fget(module).view(shape)
        return stack.transpose(-1, -2) if is_transposed else stack

    return type(base.__name__, (base,), {name: property(read), "__module__": base.__module__})
