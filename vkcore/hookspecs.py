"""The five hooks. A plugin is a module in the entry-point group `vkcore` that implements any of them.

Each hook is called once for a registry, takes no arguments, and returns or yields frozen records. The order of
plugins and records means nothing. A plugin's module must import without torch, so that programs load without it.
"""

from collections.abc import Iterable

import pluggy

from vkcore.records import Decomposition, Ephemeral, HostOp, OpImpl, OpSchema, Pass, Pattern, Refusal, ResizeFn

PLUGIN_API = 1  # A plugin states the version that it needs as `VKCORE_API = 1`.

hookspec = pluggy.HookspecMarker("vkcore")
hookimpl = pluggy.HookimplMarker("vkcore")


@hookspec
def vk_partition_support() -> Iterable[Decomposition | Ephemeral | Refusal]:
    """Say which ops are decomposed into others, which are removed while compiling, and which must stay on the CPU."""
    raise NotImplementedError


@hookspec
def vk_pattern() -> Iterable[Pattern]:
    """Name subgraphs, written as PyTorch functions, to replace with one op."""
    raise NotImplementedError


@hookspec
def vk_pass() -> Iterable[Pass]:
    """Add graph rewrites, and the options of `vkcore.compile` that steer them."""
    raise NotImplementedError


@hookspec
def vk_op_impl() -> Iterable[OpImpl | HostOp | OpSchema]:
    """Implement ops, as GPU dispatches or in Python on the host, and name the arguments of new ops."""
    raise NotImplementedError


@hookspec
def vk_resize_fn() -> Iterable[ResizeFn]:
    """Give each GPU op's output shapes from its arguments. Every op with an OpImpl needs one."""
    raise NotImplementedError
