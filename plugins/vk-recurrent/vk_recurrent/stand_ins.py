"""Stand-ins for the functions that Transformers lets optimised kernels replace. vk-llm puts them in while it traces.

Each has the parameters of the function that it stands for. Transformers' own versions loop over the tokens in Python,
so they cannot be traced for prompts of any length.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN
from vk_llm.states import Origin, origin_of

from vk_recurrent.torch_ops import causal_convolution, delta_rule, selective_scan

_DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")


@contextmanager
def stand_ins(model: Any) -> Iterator[None]:
    """Replaces those functions in the source files of the model's layers, and puts them back afterwards."""
    delta = _DeltaRule()
    by_name: dict[str, Callable[..., Any]] = dict.fromkeys(_DELTA_RULES, delta.apply)
    by_name |= {"causal_conv1d_forward": _convolution, "mamba_scan_forward": _mamba, "mamba2_scan_forward": _mamba2}
    kinds: set[Any] = set(map(type, model.modules()))
    mixers = {kind for kind in kinds if _names_in(kind.forward).intersection(_DELTA_RULES)}
    with ExitStack() as stack:
        for source in filter(None, map(sys.modules.get, {kind.__module__ for kind in kinds})):
            for name in by_name.keys() & vars(source).keys():
                stack.enter_context(patch.object(source, name, partial(_either, by_name[name], vars(source)[name])))
        for module in model.modules():
            if type(module) in mixers:
                stack.enter_context(patch.object(module, "forward", partial(delta.run_mixer, module.forward)))
        yield


def _names_in(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(code.co_names if code else ())


def _either(stand_in: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A stand-in leaves alone a call that is not from a decoder's step, or that it cannot compute."""
    result = stand_in(*args, **kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result


def _convolution(
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **options: Any,
) -> Any:
    """`hidden_states` and the result are [batch, channels, rows]."""
    origin = cache is not None and origin_of(cache.get_conv_state(layer_idx, state_idx=state_idx))
    if not origin or options.get("dilation", 1) != 1:
        return NotImplemented
    is_silu = activation in ("silu", "swish")
    y, state = causal_convolution(hidden_states.mT, conv1d.weight.squeeze(1), conv1d.bias, is_silu, *origin)
    origin.buffer.copy_(state)
    return (y if is_silu or activation is None else ACT2FN[activation](y)).mT


class _DeltaRule:
    """Takes the recurrent state from the cache straight to the op, and shows the mixer between them none.

    A mixer that sees a state asks whether it has a single token. The compiler would then have to run the whole model,
    with its weights in float32, to learn that the answer makes no difference.
    """

    def __init__(self) -> None:
        self._cache: Any = None
        self._origin: Origin | None = None

    def run_mixer(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._cache = kwargs.get("cache")
        try:
            return forward(*args, **kwargs | ({} if self._cache is None else {"cache": self}))
        finally:
            self._cache = self._origin = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> Tensor | None:
        state = self._cache.get_recurrent_state(*args, **kwargs)
        self._origin = origin_of(state)
        return None if self._origin else state

    def update_recurrent_state(self, state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._origin is None:
            return self._cache.update_recurrent_state(state, *args, **kwargs)
        return self._origin.buffer.copy_(state)

    def apply(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> Any:
        """The mixer hands the new state to `update_recurrent_state`."""
        if self._origin is None:
            return NotImplemented
        return delta_rule(query, key, value, g, beta, use_qk_l2norm_in_kernel, *self._origin)


def _mamba(
    module: Any, hidden_states: Tensor, time_step: Tensor, B: Tensor, C: Tensor, gate: Tensor, cache: Any, **_: Any
) -> Any:
    """B and C are [batch, rows, size]. The other tensors and the result are [batch, channels, rows]."""
    bias = module.dt_proj.bias
    dt = F.softplus(time_step.mT if bias is None else time_step.mT + bias)
    y = _scan(module, cache, hidden_states.mT, dt, B[:, :, None], C[:, :, None])
    return y if y is NotImplemented else (y * F.silu(gate.mT)).mT


def _mamba2(module: Any, hidden_states: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: Any, **_: Any) -> Any:
    """Every tensor is [batch, rows, features]."""
    dt = F.softplus(dt + module.dt_bias).clamp(*map(float, module.time_step_limit))
    return _scan(module, cache, hidden_states, dt, *(x.unflatten(-1, (module.n_groups, -1)) for x in (B, C)))


def _scan(module: Any, cache: Any, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Any:
    if cache is None or not (origin := origin_of(cache.get_recurrent_state(module.layer_idx))):
        return NotImplemented
    y, state = selective_scan(x, dt, -torch.exp(module.A_log), b, c, module.D, *origin)
    origin.buffer.copy_(state)
    return y
