"""Finds the parameter of a Transformers model that each stored weight belongs to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from vk_checkpoints.errors import damaged, unsupported

# A parameter's stored weights: one list for each expert, of the matrices whose rows follow one another in it.
Sources = list[list[str]]


def sources_of(model: Any, names: Iterable[str]) -> dict[str, Sources | str]:
    """The stored name of each parameter, or its Sources if Transformers stacks it from experts that are stored apart.

    Names for which the model has no place map to themselves.
    """
    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    converters = [item for item in transforms if isinstance(item, loading.WeightConverter)]
    renamings = [item for item in transforms if isinstance(item, loading.WeightRenaming)]
    found: dict[str, Sources | str] = {}
    stacks: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for name in sorted(names, key=_natural_order):
        key, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if key not in state:
            found[name] = name
        elif pattern is None:
            found[key] = name
        else:
            converter = next(item for item in converters if pattern in item.source_patterns)
            if not _stacks_rows(converter):
                raise unsupported(f"quantized weights beside ones that Transformers rearranges, such as {name},")
            stacks[key] = stacks[key] or {source: [] for source in converter.source_patterns}
            stacks[key][pattern].append(name)
    for key, columns in stacks.items():
        if len({len(column) for column in columns.values()}) != 1:
            raise damaged(key, "lacks some of its experts")
        found[key] = [list(expert) for expert in zip(*columns.values(), strict=True)]
    return found


def _natural_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _stacks_rows(converter: Any) -> bool:
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([(loading.MergeModulelist, 0)], [(loading.MergeModulelist, 0), (loading.Concatenate, 1)])


def has_a_column_per_output(module: Any) -> bool:
    return isinstance(module, Conv1D) or bool(getattr(module, "is_transposed", False))
