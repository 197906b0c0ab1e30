"""The frozen records of a set of plugins, and the choice of an implementation for a node."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from vkcore.errors import VkcoreError, first_line
from vkcore.kernel.features import Features
from vkcore.kernel.resize import blamed_on, check_at_example
from vkcore.program import op_names
from vkcore.program.graph import Node, Value
from vkcore.program.op_names import OpSchema, Trait
from vkcore.records import Decomposition, Ephemeral, HostOp, OpImpl, Pass, Pattern, Refusal, ResizeFn
from vkcore.records.context import Choice
from vkcore.records.ops import with_positions
from vkcore.registry.discovery import Plugin
from vkcore.registry.ordering import order_passes

MAX_GPU_RANK = 8


class Registry:
    """The plugins' records in tables, each paired with the name of its plugin.

    With `ops`, it holds only the records that are needed to run those ops.
    """

    def __init__(self, plugins: Iterable[Plugin], disabled: Iterable[str] = (), ops: Collection[str] | None = None):
        self.plugins = {plugin.name: plugin for plugin in sorted(plugins, key=lambda plugin: plugin.name)}
        self.disabled = tuple(sorted(set(disabled)))
        self.features: set[str] = set()
        self.options: dict[str, Any] = {}
        self.patterns: list[tuple[str, Pattern]] = []
        self.passes: list[tuple[str, Pass]] = []
        self.impls: dict[str, list[tuple[str, OpImpl | HostOp]]] = {}
        self.refusals: dict[str, list[tuple[str, Refusal]]] = {}
        self.resizers: dict[str, tuple[str, ResizeFn]] = {}
        self.decompositions: dict[str, tuple[str, Decomposition]] = {}
        self.ephemeral: dict[str, str] = {}
        self.schemas: dict[str, tuple[str, OpSchema]] = {}
        self._option_owners: dict[str, str] = {}
        self._own_resizers: dict[tuple[str, str], ResizeFn] = {}
        for name, plugin in self.plugins.items():
            for record in plugin.contents.records:
                if ops is None or (isinstance(record, OpImpl | HostOp | OpSchema | ResizeFn) and record.op in ops):
                    self._add(name, record)
        self.passes = order_passes(self.passes)
        for _, schema in self.schemas.values():
            op_names.declare(schema)
        for op, impls in self.impls.items():
            impls[:] = [(name, _resolve_names(name, impl)) for name, impl in impls]
            impls.sort(key=lambda entry: -entry[1].priority)
            for name, impl in impls:
                if isinstance(impl, OpImpl) and op not in self.resizers:
                    raise VkcoreError(
                        f"Plugin {name} implements {op}, but no enabled plugin gives its resize function. "
                        f"Return one from vk_resize_fn, or disable {name}."
                    )

    def _add(self, plugin: str, record: Any) -> None:
        if isinstance(record, Pass):
            self._add_options(plugin, record)
        if name := getattr(record, "name", ""):
            self.features.add(f"{plugin}:{name}")
            if f"{plugin}:{name}" in self.disabled:
                return
        match record:
            case Pattern():
                self.patterns.append((plugin, record))
            case Pass():
                self.passes.append((plugin, record))
            case OpImpl() | HostOp():
                self.impls.setdefault(record.op, []).append((plugin, record))
            case Refusal():
                self.refusals.setdefault(record.op, []).append((plugin, record))
            case Ephemeral():
                self.ephemeral[record.op] = plugin
            case ResizeFn():
                self.resizers.setdefault(record.op, (plugin, record))
                self._own_resizers[plugin, record.op] = record
            case OpSchema():
                other, schema = self.schemas.setdefault(record.op, (plugin, record))
                if schema != record:
                    raise VkcoreError(
                        f"{other} and {plugin} give {record.op} different arguments or traits. Disable one."
                    )
            case Decomposition():
                other, known = self.decompositions.setdefault(record.op, (plugin, record))
                if known != record:
                    raise VkcoreError(f"{other} and {plugin} both decompose {record.op}. Disable one.")

    def _add_options(self, plugin: str, item: Pass) -> None:
        for option, default in item.options.items():
            known, owner = self.options.setdefault(option, default), self._option_owners.setdefault(option, plugin)
            # Types count too: 1, 1.0 and True are equal, but a pass may treat them differently.
            if known is not default and (type(known) is not type(default) or known != default):
                raise VkcoreError(
                    f"{owner} and {plugin} both declare the option {option}, with the defaults {known!r} and "
                    f"{default!r}. Disable one, or give them the same default."
                )

    def ops_with(self, trait: Trait) -> frozenset[str]:
        """The names of all ops that have `trait`."""
        declared = frozenset(op for op, (_, schema) in self.schemas.items() if trait in schema.traits)
        return declared | op_names.ATEN_RESHAPES if trait is Trait.RESHAPE else declared

    def resizer(self, plugin: str, op: str) -> tuple[str, ResizeFn]:
        """A plugin's own resize function for `op`, or else another's."""
        own = self._own_resizers.get((plugin, op))
        return (plugin, own) if own else self.resizers[op]

    def choose_for_compile(self, node: Node) -> Choice:
        """As `choose` for any device, but a kernel's resize function must also accept the example's sizes."""
        choice = self.choose(node)
        if isinstance(choice.impl, OpImpl):
            try:
                with blamed_on(node, choice.plugin):
                    check_at_example(node, self.resizer(choice.plugin, node.op)[1])
            except VkcoreError as error:
                return Choice(None, reason=str(error))
        return choice

    def choose(self, node: Node, features: Features | None = None) -> Choice:
        """The implementation of highest priority that takes `node` on this device, or on any device for None."""
        for plugin, refusal in self.refusals.get(node.op, ()):
            if reason := _ask(plugin, node, refusal.reason):
                return Choice(None, reason=f"{plugin}: {reason}")
        best, reasons = Choice(None), []
        for plugin, impl in self.impls.get(node.op, ()):
            if best.impl and impl.priority < best.impl.priority:
                break
            if isinstance(impl, OpImpl) and node.op in self.ephemeral:
                continue
            reason = _ask(plugin, node, _objection, impl, features)
            if reason:
                reasons.append(f"{plugin}: {reason}")
            elif best.impl:
                raise VkcoreError(
                    f"{best.plugin} and {plugin} both implement {node.op} at priority {impl.priority}. "
                    "Give one a higher priority, or disable one."
                )
            else:
                best = Choice(impl, plugin)
        if node.op in self.ephemeral:
            reasons.append(f"{self.ephemeral[node.op]} calls it ephemeral, but no enabled pass removed it")
        return best if best.impl else Choice(None, reason="; ".join(reasons) or "no enabled plugin implements it")


def _resolve_names(plugin: str, impl: OpImpl | HostOp) -> OpImpl | HostOp:
    try:
        return with_positions(impl) if isinstance(impl, OpImpl) else impl
    except VkcoreError as error:
        raise VkcoreError(f"Plugin {plugin} refers to an argument by a name that is not known. {error}") from error


def _ask(plugin: str, node: Node, question: Callable[..., str | None], *args: Any) -> str | None:
    try:
        return question(node, *args)
    except Exception as error:
        raise VkcoreError(
            f"Plugin {plugin} failed on the arguments of {node.op}: {first_line(error)}. "
            f"Compile with disable=['{plugin}']."
        ) from error


def _objection(node: Node, impl: OpImpl | HostOp, features: Features | None) -> str | None:
    if isinstance(impl, OpImpl):
        if impl.requires and not (features and impl.requires(features)):
            return "its kernel needs a device feature"
        for value in (*node.inputs, *node.outputs):
            if not value.is_scalar and value.dtype not in impl.dtypes:
                return f"{value.dtype} is not supported on the GPU"
            if value.rank > MAX_GPU_RANK:
                return f"rank {value.rank} is above {MAX_GPU_RANK}"
        if any(value.is_scalar for value in node.outputs):
            return "a kernel cannot return a Python scalar"
        if (node.epilogue and not impl.takes_epilogue) or (
            (node.norm or (node.epilogue and node.epilogue.paired)) and not (impl.feature_args or impl.projects)
        ):
            return "its kernel does not take what was fused into the op"
        for position in impl.packs:
            if not (isinstance(node.args[position], Value) and node.args[position].is_constant):
                return f"argument {position} is not a constant"
    return impl.accepts(node) if impl.accepts else None
