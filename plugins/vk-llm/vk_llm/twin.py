"""Builds a model's twin: the same architecture with random weights, narrow layers and short windows.

A few dozen tokens take a twin past every window and length limit that the real model has, in milliseconds.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

VOCABULARY = 64
SPECIAL_TOKENS = 4  # a twin's special tokens have ids below this

# Configs share no schema, so fields are recognised by the words in their names.
_LENGTH = re.compile(
    r"window(_size)?$|positions$|position_embeddings$|seq(uence)?_len(gth)?$|context_len|n_ctx|attention_chunk_size"
    r"|floor_scale|index_topk|indexer_budget|index_pool_size"
)
_INNER_WIDTH = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_ff$|^dff$|_lora_rank$")
# An indexer keeps its heads. With few, many of its scores are 0, and which of equal scores wins is not defined.
_HEADS = re.compile(r"^(?!index)(.*_)?(attention_heads|n_heads?|num_heads)$")
_KV_HEADS = re.compile(r"(key_value_heads|kv_heads|kv_n_heads)$")
# Those of layers with recurrent state: the delta rule, Mamba, and Mamba-2.
_SCAN_WIDTH = re.compile(r"^linear_\w*head_dim$|d_state$|state_size$|d_ssm$|(dt|time_step)_rank$|^(mamba_)?chunk_size$")
_DELTA_HEADS = re.compile(r"^linear_num_(key|value)_heads$")
_SCAN_HEADS = re.compile(r"^(mamba_n_heads|mamba_num_heads|n_mamba_heads)$")
_SCAN_HEAD_SIZE = re.compile(r"^mamba_(d_head|head_?dim)$")
_SCAN_GROUPS = re.compile(r"^(mamba_)?n_?groups$")
_NARROW = 16
_MAX_WEIGHTS = 1 << 27
_SHORTEST, _SPACING = 16, 8


@dataclass(frozen=True)
class Span:
    """Contexts from `low` to `high`, which lie on the same side of every length in the model's config."""

    low: int
    high: int
    twin_context: int  # lies in the same place among the twin's lengths


def spans(model: Any, longest: int) -> list[Span]:
    """Divides the contexts from 1 to `longest`. Each length in the config is a span, and so is each gap."""
    found, low = [], 1
    lengths = _short_lengths(model.config)
    for length, short in lengths.items():
        found += [Span(low, length - 1, short - _SPACING // 2), Span(length, length, short)]
        low = length + 1
    found.append(Span(low, longest, _SHORTEST + _SPACING * len(lengths)))
    clipped = [replace(span, high=min(span.high, longest)) for span in found]
    return [span for span in clipped if span.low <= span.high]


def twins(model: Any) -> Iterator[Any]:
    """Yields twins, smallest first. Shrinking can break a rule of the architecture, so some may not run."""
    for heads, is_narrow in ((2, True), (4, True), (None, True), (None, False)):
        try:
            config = copy.deepcopy(model.config)
            _shrink(config, heads, is_narrow)
            twin = _build(type(model), config, check_size=heads is None)
        except Exception:  # the constructor is the model's own code, and may raise anything
            continue
        if twin is not None:
            yield twin


def _tables(config: Any) -> Iterator[dict[str, Any]]:
    """The fields of a config, and those of the configs and dictionaries inside it."""
    if isinstance(config, transformers.PreTrainedConfig | dict):
        table = config if isinstance(config, dict) else vars(config)
        yield table
        for item in list(table.values()):
            yield from _tables(item)


def _fields(config: Any, pattern: re.Pattern[str]) -> list[tuple[dict[str, Any], str, int]]:
    """The positive integers whose names match, each with the table that holds it."""
    return [
        (table, name, item)
        for table in _tables(config)
        for name, item in table.items()
        if type(item) is int and item > 0 and pattern.search(str(name))
    ]


def _short_lengths(config: Any) -> dict[int, int]:
    """Maps each length in the config to the twin's, keeping their order."""
    lengths = sorted({length for _, _, length in _fields(config, _LENGTH)})
    return {length: _SHORTEST + _SPACING * rank for rank, length in enumerate(lengths)}


def _shrink(config: Any, heads: int | None, is_narrow: bool) -> None:
    """Keeps every layer, since layers differ in kind, and the size of a head, on which rotary settings depend."""
    short = _short_lengths(config)
    for table, name, length in _fields(config, _LENGTH):
        table[name] = short[length]
    for table, name, size in _fields(getattr(config, "compress_rates", None), re.compile("")):
        table[name] = min(size, _SPACING)  # so that a twin's text completes some groups of tokens
    if not is_narrow:
        return
    for table in _tables(config):
        for name in filter(_INNER_WIDTH.search, map(str, table)):
            table[name] = _narrowed(table[name])
    for table, name, _ in _fields(config, re.compile("vocab_size")):
        table[name] = VOCABULARY
    for table, name, token in _fields(config, re.compile("_token_(id|index)$")):
        table[name] = min(token, SPECIAL_TOKENS - 1)
    text = config.get_text_config(decoder=True)
    if heads and (present := getattr(text, "num_attention_heads", 0)) > heads:
        width = text.hidden_size
        for table, name, count in _fields(text, _HEADS):
            table[name] = max(count * heads // present, 1)
        for table, name, count in _fields(text, _KV_HEADS):
            table[name] = heads if count == present else 1
        text.hidden_size = width // present * heads
        for table, name, size in _fields(text, re.compile("^attention_hidden_size$")):
            table[name] = size // present * heads
    if heads:
        _shrink_scans(text, heads)


def _shrink_scans(text: Any, heads: int) -> None:
    """Leaves `heads` heads of keys or groups at most, and keeps it so that several heads share each."""
    for table, name, width in _fields(text, _SCAN_WIDTH):
        table[name] = _narrowed(width)
    if counts := _fields(text, _DELTA_HEADS):
        fewest = min(count for _, _, count in counts)
        for table, name, count in counts:
            table[name] = count // fewest * heads
    scan_heads, head_sizes = _fields(text, _SCAN_HEADS), _fields(text, _SCAN_HEAD_SIZE)
    if not hasattr(text, "num_attention_heads"):  # then any heads are those of a scan
        text.hidden_size = _NARROW * heads
        scan_heads, head_sizes = _fields(text, _HEADS), _fields(text, re.compile("^head_dim$"))
    if scan_heads and head_sizes:
        expansion = getattr(text, "mamba_expand", None) or getattr(text, "expand", 1)
        channels = getattr(text, "mamba_d_ssm", None) or int(expansion * text.hidden_size)
        for table, name, _ in scan_heads:
            table[name] = 2 * heads
        for table, name, _ in head_sizes:
            table[name] = channels // (2 * heads)
        for table, name, count in _fields(text, _SCAN_GROUPS):
            table[name] = heads if count > 1 else 1


def _narrowed(width: Any) -> Any:
    if isinstance(width, list):  # one for each layer
        return list(map(_narrowed, width))
    return min(width, _NARROW) if type(width) is int else width


def _build(kind: type, config: Any, check_size: bool) -> Any:
    """Returns None if the twin would be too large. The caller's random state is left as it was."""
    if check_size:
        with torch.device("meta"):
            if sum(weight.numel() for weight in kind(copy.deepcopy(config)).parameters()) > _MAX_WEIGHTS:
                return None
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        twin = kind(config).float().eval()
        # Freshly initialised weights are so small that attention is almost uniform, which would hide wrong positions.
        for name, weight in twin.named_parameters():
            if name.endswith("A_log"):  # A state that decayed within a token or two would hide its own loss.
                weight.normal_(mean=-2, std=0.5)
            elif name.endswith(("dt_bias", "dt_proj.bias")):  # So would one that took in next to nothing.
                weight.normal_(std=0.5)
            elif weight.ndim > 1:
                weight.normal_(std=max(weight.shape[-2:]) ** -0.5)
            elif weight.any():
                weight.mul_(1 + 0.1 * torch.randn_like(weight))
            else:
                weight.normal_(std=0.1)
    return twin
