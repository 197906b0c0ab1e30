"""The module that gets compiled: one call of a language model over its cache, and the choice of the next token."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
import transformers
from transformers import cache_utils

from vk_llm.compressed import StepCache, streams_in, tails_in
from vk_llm.dry_run import dry_run, needs_dry_run
from vk_llm.dynamic_rope import DynamicRope
from vk_llm.errors import failing_as
from vk_llm.kv_cache import CacheLayer, LayerMemory, RingLayer, window_of
from vk_llm.sampling import SETTINGS_SIZE
from vk_llm.stand_ins import installed
from vk_llm.states import READS_STATE, HybridLayer, StateLayer, StateMemory, states_in
from vk_llm.torch_op import sample
from vkcore import VkcoreError

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
# These are named, since older versions of Transformers lack some of them.
_OTHER_LAYERS = ("DummyLayer", "DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer")
_STATE_LAYERS = (
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


@dataclass(frozen=True)
class Convention:
    """A way to tell a model where its new tokens lie in a cache of fixed length. Models differ in what they need."""

    # Each row has its own offset from its index to its position. This lets a chunk be padded with repeated rows.
    pads: bool = False
    # The model is given `position_ids`. Otherwise it works them out from the number of tokens in the cache.
    gives_positions: bool = True
    # The cache is shown with the newest token in its last slot, and a mask hides the unused slots ahead of the first,
    # as for a left-padded batch. This suits models that count back from the last key, but it copies the cache.
    aligns_right: bool = False
    # Each sliding-window layer holds only its window and a chunk, in a ring. Its mask is told where each token lies.
    rings: bool = False
    # The step is told the length of the whole prompt, and works out the rates of its rotary embedding from it.
    takes_length: bool = False
    # The cache is paged, and holds a batch of sequences that each have their own positions. Only the engine uses this.
    pages: bool = False
    # The model is given a mask that hides nothing. Otherwise some make one, whose size depends on the position.
    gives_mask: bool = False
    # The cache gives its number of tokens as an integer instead of a tensor, for models that make a range from it.
    counts_in_python: bool = False
    # Every call takes one token, so a prompt is read as slowly as a reply is written.
    one_token: bool = False


# The fastest comes first.
CONVENTIONS = (
    Convention(pads=True),
    Convention(),
    Convention(gives_positions=False),
    Convention(pads=True, gives_mask=True),
    Convention(gives_mask=True, counts_in_python=True),
    Convention(aligns_right=True),
    Convention(pads=True, takes_length=True),
    Convention(one_token=True),
)
PAGED_CONVENTIONS = (
    Convention(pads=True, pages=True),
    Convention(pages=True),
    Convention(pads=True, pages=True, gives_mask=True),
)
RING_CONVENTIONS = (Convention(pads=True, rings=True), Convention(rings=True))


@dataclass(frozen=True)
class Probe:
    """What one eager call showed of a model's shapes. Configs have no common way to state them."""

    vocabulary: int
    layers: list[Any]

    @property
    def window(self) -> int:
        """The widest sliding window that a ring can hold, or 0 if there is none."""
        return 0 if any(map(streams_in, self.layers)) else max(map(window_of, self.layers))

    @property
    def has_state(self) -> bool:
        """Whether the model has convolution or recurrent state, or the tails of compressed streams."""
        return any(states_in(x, "conv") or states_in(x, "recurrent") or tails_in(x) for x in self.layers)

    @staticmethod
    def of(model: Any) -> Probe:
        name = type(model).__name__
        with (
            failing_as(f"{name} does not run", "Give a causal language model with its weights on the CPU."),
            torch.no_grad(),
        ):
            call = partial(dry_run, model) if needs_dry_run(model) else model
            result = call(input_ids=torch.zeros((1, 1), dtype=torch.int64), use_cache=True)
            vocabulary = result.logits.shape[-1]
        cache = next((item for item in result.values() if isinstance(item, cache_utils.Cache)), None)
        if cache is None:
            raise VkcoreError(
                f"{name} is not supported: it does not keep what it has read in a cache of Transformers, but in a "
                "form of its own, or not at all. Choose another model."
            )
        cache = getattr(cache, "self_attention_cache", cache)  # Some decoders leave room for an encoder.
        probe = Probe(vocabulary, list(getattr(cache, "layers", [])))
        probe._check(name)
        return probe

    def _check(self, name: str) -> None:
        kinds = {type(layer) for layer in self.layers if type(layer).__name__ not in _OTHER_LAYERS}
        has_keys = any(getattr(layer, "keys", None) is not None for layer in self.layers)
        if kinds - {*_PLAIN_LAYERS, *_STATE_LAYERS} or not (has_keys or self.has_state):
            raise VkcoreError(
                f"{name} is not supported: its cache holds something other than keys and values, compressed keys, "
                "convolution state and recurrent state. Choose another model."
            )
        if kinds - {*_PLAIN_LAYERS} and not READS_STATE:
            raise VkcoreError(
                f"{name} has convolution or recurrent state, which cannot be compiled with Transformers "
                f"{transformers.__version__}. Upgrade Transformers to 5.27 or later."
            )
        if any(states_in(layer, "recurrent") for layer in self.layers) and not installed():
            raise VkcoreError(f"{name} has recurrent state, which needs a plugin. Install vk-recurrent.")


class Step(torch.nn.Module):
    """Takes the arguments that `inputs.step_inputs` makes, and returns the next token."""

    token: torch.Tensor
    logits: torch.Tensor

    def __init__(self, model: Any, probe: Probe, context: int, convention: Convention, chunk: int) -> None:
        super().__init__()
        ring_chunk = chunk if convention.rings else 0
        self.model, self.convention = model, convention
        self.accepted = frozenset(inspect.signature(model.forward).parameters)
        self.layers: Any = torch.nn.ModuleList(LayerMemory(layer, context, ring_chunk) for layer in probe.layers)
        self.states: Any = torch.nn.ModuleList(map(StateMemory, probe.layers))
        self.context = context
        self.rope = DynamicRope(model) if convention.takes_length else None
        self.register_buffer("token", torch.zeros((), dtype=torch.int64))
        self.register_buffer("logits", torch.zeros(probe.vocabulary, dtype=torch.float32))

    def forward(
        self, tokens: torch.Tensor, use_sampled: torch.Tensor, control: torch.Tensor, text_length: Any = None
    ) -> torch.Tensor:
        offsets = control[SETTINGS_SIZE:] if self.convention.pads else control[SETTINGS_SIZE]
        arguments = self._placement(tokens.shape[1], offsets)
        logits = self._last_logits(torch.where(use_sampled, self.token, tokens), arguments, text_length)[0]
        token = sample(logits, control[:SETTINGS_SIZE])
        self.logits.copy_(logits)
        self.token.copy_(token)
        return token

    def _last_logits(self, tokens: torch.Tensor, arguments: dict[str, Any], text_length: Any = None) -> torch.Tensor:
        """Calls the model, and returns the logits of each sequence's last row."""
        arguments |= {"input_ids": tokens, "use_cache": True}
        if "logits_to_keep" in self.accepted:
            arguments["logits_to_keep"] = 1
        # The compiler folds these casts away, so no float32 copy of the checkpoint is ever made.
        tensors = chain(self.model.named_parameters(), self.model.named_buffers())
        replaced = {name: x.float() for name, x in tensors if x.dtype in (torch.float16, torch.bfloat16)}
        if self.rope:
            replaced |= self.rope.rates(text_length)
        if replaced:
            return torch.func.functional_call(self.model, replaced, kwargs=arguments).logits[:, -1]
        return self.model(**arguments).logits[:, -1]

    def whole_caches(self) -> dict[str, torch.Tensor]:
        """The buffers that have a slot for every position of the context, by name."""
        whole = ((index, memory) for index, memory in enumerate(self.layers) if not memory.is_ring)
        return dict(chain.from_iterable(memory.named_buffers(f"layers.{index}") for index, memory in whole))

    def overwritten(self) -> tuple[str, ...]:
        """The names of the buffers in which later tokens replace what earlier ones left: states and rings."""
        buffers = chain(self.layers.named_buffers("layers"), self.states.named_buffers("states"))
        whole = self.whole_caches()
        return tuple(name for name, _ in buffers if name not in whole)

    def has_tails(self) -> bool:
        """Whether a layer takes its tokens in groups, and keeps the last until they fill one."""
        return any(states.has_tails for states in self.states)

    def _placement(self, rows: int, offsets: torch.Tensor) -> dict[str, Any]:
        """The model's arguments that hold the cache and say where the new rows go."""
        context = next((cache.shape[2] for cache in self.whole_caches().values()), self.context)
        positions = torch.arange(rows) + offsets
        arguments: dict[str, Any] = {}
        seen: Any = offsets.item() if self.convention.counts_in_python else offsets
        shown = None
        if self.convention.aligns_right:
            shown = torch.arange(context) + (positions[-1] + 1 - context)
            arguments["attention_mask"] = (shown >= 0).long()[None]
            seen, shown = context - rows, shown.clamp(min=0)
        if self.convention.gives_mask:
            arguments["attention_mask"] = torch.ones((1, context), dtype=torch.int64)
        if self.convention.gives_positions and "position_ids" in self.accepted:
            arguments["position_ids"] = positions[None]
        layers: list[Any] = []
        for memory, states in zip(self.layers, self.states, strict=True):
            layer: Any = (
                RingLayer(memory, positions, seen)
                if memory.is_ring
                else CacheLayer(memory, context, positions, seen, shown)
            )
            if states.count:
                state_layer = StateLayer(states, positions, seen, self.convention.one_token)
                layer = state_layer if memory.key_cache is None else HybridLayer(layer, state_layer)
            layers.append(layer)
        cache = StepCache(layers, self.layers, self.states, positions)
        return arguments | {"cache" if "cache" in self.accepted else "past_key_values": cache}
