"""Applies a PEFT LoRA adapter to a Transformers model.

An update is merged into a float weight, so it costs nothing to run, and a quantizer sees only the sum. A packed weight
would have to be quantized again, so there the update runs beside the layer.
"""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from vk_llm.adapter_files import Adapter, Update, read_adapter
from vk_llm.errors import failing_as
from vkcore import VkcoreError

_CHUNK = 1 << 22  # weights


def check_adapter(folder: Path) -> None:
    """Refuses a damaged or unsupported adapter, without needing the model."""
    read_adapter(Path(folder))


@torch.no_grad()
def apply_adapter(model: Any, folder: Path) -> None:
    """Changes `model` in place. If the adapter is for another model, it is refused before anything changes."""
    adapter = read_adapter(Path(folder))
    if fault := next(_misfits(model, adapter), None):
        raise VkcoreError(f"The adapter in {folder} does not fit this model: {fault}. Give the model it was made for.")
    for key, tensor in adapter.replacements.items():
        module, name = _owner(model, key)
        is_shared = key in adapter.shared and name == "weight"
        parameter = torch.nn.Parameter(tensor, requires_grad=False)
        for target in _tied_to(model, module) if is_shared else [module]:
            _set(target, name, parameter)
    merged = {}
    for path, update in adapter.updates.items():
        module = model.get_submodule(path)
        if _is_packed(module, "weight"):
            _run_beside(module, update)
        else:
            merged[module] = update
        if update.bias is not None:
            bias = update.bias if module.bias is None else module.bias + update.bias
            module.bias = torch.nn.Parameter(bias, requires_grad=False)
    if merged:
        _merge(merged)


def _misfits(model: Any, adapter: Adapter) -> Iterator[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, update in adapter.updates.items():
        shape = len(update.up), update.down.shape[1]
        if not isinstance(module := modules.get(path), torch.nn.Linear | torch.nn.Embedding | Conv1D):
            yield f"the model has no linear or embedding layer named {path}"
        elif (found := _features(module)) != shape:
            yield f"{path} has {found[1]} inputs and {found[0]} outputs, not {shape[1]} and {shape[0]}"
    for key, tensor in adapter.replacements.items():
        path, _, name = key.rpartition(".")
        if not isinstance(present := getattr(modules.get(path), name, None), torch.Tensor):
            yield f"the model has no tensor named {key}"
        elif present.shape != tensor.shape:
            yield f"{key} has the shape {list(present.shape)}, not {list(tensor.shape)}"


def _features(layer: Any) -> tuple[int, int]:
    """The numbers of outputs and of inputs. An embedding has an input for each token."""
    if isinstance(layer, torch.nn.Embedding):
        return layer.embedding_dim, layer.num_embeddings
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def _owner(model: Any, key: str) -> tuple[Any, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name


def _is_packed(module: Any, name: str) -> bool:
    return isinstance(getattr(type(module), name, None), property)


def _tied_to(model: Any, layer: Any) -> list[Any]:
    def place(module: Any) -> int | None:
        stored = getattr(module, "weight_codes" if _is_packed(module, "weight") else "weight", None)
        return stored.data_ptr() if isinstance(stored, torch.Tensor) else None

    return [module for module in model.modules() if place(module) == place(layer)]


def _set(module: Any, name: str, parameter: torch.nn.Parameter) -> None:
    while _is_packed(module, name):  # A packed weight is a property of a class that was derived for it.
        module.__class__ = type(module).__base__
    setattr(module, name, parameter)


def _by_output(layer: Any) -> torch.Tensor:
    """The layer's weight as [outputs, inputs]."""
    return layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T


def _sums(layer: Any, update: Update) -> Iterator[torch.Tensor]:
    """The weight plus the update in float32, a few outputs at a time."""
    step = max(1, _CHUNK // update.down.shape[1])
    for rows, up in zip(_by_output(layer).split(step), update.up.split(step), strict=True):
        yield torch.addmm(rows.float(), up, update.down)


def _gains(layer: Any, update: Update) -> torch.Tensor | None:
    """DoRA's factor for each output."""
    if update.magnitude is None:
        return None
    return update.magnitude / torch.cat([rows.norm(dim=1) for rows in _sums(layer, update)])


def _merge(updates: dict[Any, Update]) -> None:
    """The sums are float32, as 16 bits would round a small update away. They go to a file, to spare the memory."""
    with (
        failing_as(f"Cannot write the adapted weights to {tempfile.gettempdir()}", "Set TMPDIR."),
        tempfile.TemporaryFile() as file,
    ):
        for layer, update in updates.items():
            _write_merged(file, layer, update)
        file.flush()
        floats = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)
    for layer, flat in zip(updates, floats.split([layer.weight.numel() for layer in updates]), strict=True):
        layer.weight = torch.nn.Parameter(flat.view(layer.weight.shape), requires_grad=False)


def _write_merged(file: IO[bytes], layer: Any, update: Update) -> None:
    gains, is_linear = _gains(layer, update), isinstance(layer, torch.nn.Linear)
    left, right = (update.up, update.down) if is_linear else (update.down.T, update.up.T)
    step = max(1, _CHUNK // right.shape[1])
    for start in range(0, len(left), step):
        rows = slice(start, start + step)
        chunk = torch.addmm(layer.weight[rows].float(), left[rows], right)
        if gains is not None:
            chunk *= gains[rows, None] if is_linear else gains
        file.write(chunk.contiguous().numpy().data)


def _run_beside(layer: Any, update: Update) -> None:
    gains = _gains(layer, update)
    is_embedding = isinstance(layer, torch.nn.Embedding)
    layer.register_buffer("lora_down", update.down.T.contiguous() if is_embedding else update.down)
    layer.register_buffer("lora_up", update.up if gains is None else update.up * gains[:, None])
    layer.register_buffer("lora_gains", gains)
    layer.register_forward_hook(_add_update)


def _add_update(layer: Any, args: tuple[torch.Tensor, ...], result: torch.Tensor) -> torch.Tensor:
    if isinstance(layer, torch.nn.Embedding):
        narrow, bias = functional.embedding(args[0], layer.lora_down) * getattr(layer, "embed_scale", 1), None
    else:
        narrow, bias = functional.linear(args[0], layer.lora_down), layer.bias
    if layer.lora_gains is not None:
        result = result * layer.lora_gains if bias is None else (result - bias) * layer.lora_gains + bias
    return result + functional.linear(narrow, layer.lora_up)
