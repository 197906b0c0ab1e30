"""Loads a checkpoint into a Transformers model, given what is special about its format."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from vk_llm.console import note
from vk_llm.skeleton import Skeleton

from vk_checkpoints.errors import damaged, unsupported
from vk_checkpoints.files import Files
from vk_checkpoints.layer import Layer, Tensors
from vk_checkpoints.matrix import Matrix, pack
from vk_checkpoints.placing import Sources, has_a_column_per_output, sources_of

# Activations stay floats, so a layer's tensors for quantizing them are not needed.
_ACTIVATION_ROLES = ("input_", "output_")


@dataclass(frozen=True)
class Reader:
    """One `quant_method`, as vk-llm's entry points expect it."""

    check: Callable[[dict[str, Any]], None]
    layers: Callable[[Collection[str]], Iterable[Layer]]  # Finds the quantized weights among the stored names.
    read: Callable[[Tensors, dict[str, Any]], Matrix]
    has_a_row_per_output: bool = False  # Otherwise a matrix lies as the model's parameter does.

    def load(self, folder: Path, config: Any, trust_remote_code: bool) -> Any:
        settings = _settings_of(config)
        self.check(settings)
        files = Files(Path(folder), getattr(config, "transformers_weights", None))
        skeleton = Skeleton(config, "The checkpoint", trust_remote_code=trust_remote_code)
        return _Loading(self, settings, files, skeleton).run()


def _settings_of(config: Any) -> dict[str, Any]:
    holders, keys = (config, config.get_text_config()), ("quantization_config", "compression_config")
    settings: Any = next(filter(None, (getattr(holder, key, None) for holder in holders for key in keys)), {})
    return settings if isinstance(settings, dict) else settings.to_dict()


class _Loading:
    def __init__(self, reader: Reader, settings: dict[str, Any], files: Files, skeleton: Skeleton) -> None:
        self._reader, self._settings, self._files, self._skeleton = reader, settings, files, skeleton
        self._layers = {layer.weight: layer for layer in reader.layers(files.homes)}
        self._widened: list[str] = []

    def run(self) -> Any:
        parts = {name for layer in self._layers.values() for name in layer.names.values()}
        sources = sources_of(self._skeleton.model, {*self._layers, *(self._files.homes.keys() - parts)})
        for name in sources.keys() - self._skeleton.shapes.keys():
            self._check_unneeded(name)
        sources = {key: source for key, source in sources.items() if key in self._skeleton.shapes}
        # This reads little but headers and scales, so that a bad checkpoint fails before the long work.
        self._skeleton.check({key: self._shape(key, source) for key, source in sources.items()})
        for key, source in sources.items():
            self._fill(key, source)
        if self._widened:
            more = f" and {len(self._widened) - 1} more" if self._widened[1:] else ""
            note(f"Widened to floats, as their rows or groups are too uneven to pack: {self._widened[0]}{more}.")
        return self._skeleton.finish()

    def _check_unneeded(self, name: str) -> None:
        """Transformers skips tensors that a model has no place for. These are the ones that would change results."""
        path, _, role = name.rpartition(".")
        if role == "scales" and f"{path}.weight" not in self._skeleton.shapes:
            raise unsupported(f"scaled activation functions, such as {name},")
        # Some writers give every layer a bias, of zeros if it had none.
        is_of_layer = f"{path}.weight" in self._layers and f"{path}.weight" in self._skeleton.shapes
        if role == "bias" and is_of_layer and self._files.tensor(name).any():
            raise damaged(name, "has no place in its architecture")

    def _matrices(self, names: list[str]) -> list[Matrix]:
        """The matrices with these names, or none if they are stored as floats."""
        layers = [self._layers[name] for name in names if name in self._layers]
        if layers and len(layers) != len(names):
            raise unsupported(f"experts of which only some are quantized, such as {layers[0].weight},")
        arrays = self._files.arrays(name for layer in layers for name in layer.names.values())
        matrices = []
        for layer in layers:
            tensors = Tensors(layer, arrays)
            matrices.append(self._reader.read(tensors, self._settings))
            if unknown := [role for role in tensors.left if not role.startswith(_ACTIVATION_ROLES)]:
                raise unsupported(f"tensors such as {layer.names[unknown[0]]}")
        return matrices

    def _shape(self, key: str, source: Sources | str) -> tuple[int, ...]:
        """The shape of the parameter that these stored weights make."""
        names = _flat(source)
        matrices = self._matrices(names)
        shapes: list[tuple[int, ...]] = [matrix.shape for matrix in matrices] or [
            self._files.shape(name) for name in names
        ]
        shape, experts = shapes[0], matrices[0].experts if matrices else 0
        if not isinstance(source, str):
            if len(set(shapes)) != 1:
                raise damaged(key, "has experts of different shapes")
            if any(matrix.columns is not None for matrix in matrices):
                raise unsupported(f"experts in activation order (desc_act), such as {names[0]},")
            if len({(matrix.bits, matrix.group_size, matrix.scales.dtype) for matrix in matrices}) > 1:
                raise unsupported(f"experts that are quantized in different ways, such as those of {key},")
            shape = (len(source), len(source[0]) * shape[0], *shape[1:])
        elif experts:
            shape = (experts, shape[0] // experts, shape[1])
        return (*shape[:-2], shape[-1], shape[-2]) if matrices and self._is_transposed(key) else shape

    def _is_transposed(self, key: str) -> bool:
        module = self._skeleton.model.get_submodule(key.rpartition(".")[0])
        return self._reader.has_a_row_per_output and has_a_column_per_output(module)

    def _fill(self, key: str, source: Sources | str) -> None:
        names, shape, skeleton = _flat(source), self._skeleton.shapes[key], self._skeleton
        matrices, is_transposed = self._matrices(names), self._is_transposed(key)
        if not matrices:
            tensors = list(map(self._files.tensor, names))
            skeleton.fill(key, tensors[0] if isinstance(source, str) else torch.cat(tensors).view(shape))
        elif not matrices[0].group_size:
            floats = np.concatenate([matrix.dequantize() for matrix in matrices])
            floats = floats.reshape(*shape[:-2], -1, floats.shape[1])
            skeleton.fill(key, floats.swapaxes(-1, -2) if is_transposed else floats)
            self._widened.append(key)
        elif len(shape) == 2 and not is_transposed:
            skeleton.fill(key, pack(matrices), columns=matrices[0].columns)
        else:
            skeleton.fill_view(key, pack(matrices), columns=matrices[0].columns, is_transposed=is_transposed)


def _flat(source: Sources | str) -> list[str]:
    return [source] if isinstance(source, str) else [name for expert in source for name in expert]
