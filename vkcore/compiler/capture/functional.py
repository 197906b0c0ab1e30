"""Brings an exported program down to functional ATen ops, decomposing each distinct call only once.

It stands in for `ExportedProgram.run_decompositions`, which traces every call of every layer anew. Whatever it cannot
handle with certainty raises Unsupported, and the caller then uses PyTorch's method.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate, map_arg

from vkcore.compiler.capture.decompositions import Table
from vkcore.compiler.capture.exported import SYMBOLIC, fake_mode_of, inputs_of, sharing_memory
from vkcore.compiler.capture.recipes import Recipe, Ref, Unsupported, make_recipe, out_of_place
from vkcore.compiler.capture.symbolic import derived_size, is_computable, key_of

aten = torch.ops.aten
_MUTATIONS = {
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
}
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_RESHAPES = (aten.view.default, aten.squeeze.dims, aten.unsqueeze.default, aten.alias.default)
_READS_NUMBER = (aten.item.default, aten._local_scalar_dense.default)
_CHECKS = ("aten::_assert", "aten::sym_constrain_range")
_TYPE_QUERIES = (aten.promote_types.default, aten.result_type.Tensor, aten.result_type.Scalar, aten.can_cast.default)


@dataclasses.dataclass(eq=False)
class _Tensor:
    """A tensor of the exported graph. Writes change which node of the new graph holds its value."""

    node: Node
    version: int = 0  # for a tensor that owns its memory, the count of writes; for a view, the count that it has seen
    parent: _Tensor | None = None  # what it is a view of
    origin: Any = None  # for a view: the op, arguments and keywords that made it, and its position among the results

    @property
    def owner(self) -> _Tensor:
        return self.parent.owner if self.parent else self


def decompose(program: ExportedProgram, table: Table) -> ExportedProgram:
    signature, mode = program.graph_signature, fake_mode_of(program)
    if mode is None or mode.shape_env is None or torch.is_autocast_enabled("cpu") or signature.backward_signature:
        raise Unsupported("the program was not traced in the usual way")
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs):
        raise Unsupported("the program is functional already")
    rewriter, inputs = _Rewriter(table), inputs_of(program)
    values = [rewriter.add_input(node) for node, _ in inputs]
    shape_env = mode.shape_env
    checks = shape_env.num_deferred_runtime_asserts
    with torch.inference_mode(), mode, enable_python_dispatcher(), shape_env.ignore_fresh_unbacked_symbols():
        results = list(rewriter.nodes_for(rewriter.run(program.graph, values)))
    if shape_env.num_deferred_runtime_asserts != checks:
        raise Unsupported("a decomposition checks a number that comes from data")
    specs = list(signature.output_specs)
    for (node, spec), value in zip(inputs, values, strict=True):
        if isinstance(value, _Tensor) and value.version:
            results.append(value.node)
            specs.append(OutputSpec(_MUTATIONS[spec.kind], TensorArgument(value.node.name), spec.target or node.name))
    written = {spec.target for spec in specs}
    if len(written) > 1 and any(written.intersection(pair) for pair in sharing_memory(program)):
        raise Unsupported("the model writes to one of two tensors that share memory")
    result = copy.copy(program)
    result._graph_module = rewriter.finish(results)
    result._graph_signature = dataclasses.replace(signature, output_specs=specs)
    return result


class _Rewriter:
    def __init__(self, table: Table) -> None:
        self._table = table
        # Nodes are added after the module is made, so that no Python source is generated for them.
        self._module = torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph())
        self._graph = self._module.graph
        self._inputs: set[Any] = set()
        self._recipes: dict[Hashable, Recipe] = {}
        self._kinds: dict[Hashable, str] = {}
        self._kind_by_id: dict[int, tuple[str, Any]] = {}  # holding the fake value keeps its id unique
        self._numbers: dict[Hashable, Node] = {}  # the node for each symbolic number
        self._scope: Any = {}  # the modules that the present call was made in

    def add_input(self, node: Node) -> Any:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and (
            type(value) is not FakeTensor or value.layout != torch.strided or value.is_conj() or value.is_neg()
        ):
            raise Unsupported(f"{node.name} is not a plain tensor")
        new = self._graph.create_node("placeholder", node.name, name=node.name)
        new.name, new.meta = node.name, {"val": value}
        self._inputs.add(result := self._wrapped(new))
        return result

    def run(self, graph: torch.fx.Graph, inputs: list[Any]) -> Any:
        """Rewrites a graph's calls, and returns its results."""
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(graph.owning_module)
            elif node.op == "call_function":
                self._scope = node.meta.get("nn_module_stack", {})
                values[node] = self._call(node, *map_arg((node.args, node.kwargs), values.__getitem__))
        return map_arg(graph.output_node().args[0], values.__getitem__)

    def finish(self, results: list[Any]) -> torch.fx.GraphModule:
        self._graph.output(tuple(results))
        for node in reversed(self._graph.nodes):
            if not node.users and node.op != "placeholder" and node.meta.get("val") is not None:
                self._graph.erase_node(node)
        return self._module

    def nodes_for(self, arguments: Any) -> Any:
        return map_aggregate(arguments, lambda item: self._read(item) if isinstance(item, _Tensor) else item)

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        if op is operator.getitem:
            return args[0][args[1]]
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self._inline(op.name(), args)
        if op is aten.dropout.default and len(args) == 3 and (args[1] == 0 or args[2] is False):
            return args[0]  # eager PyTorch returns the tensor itself, where its decomposition makes a copy
        if op in _READS_NUMBER:
            return self._wrapped(self._emit(_READS_NUMBER[-1], self.nodes_for(args), {}, node.meta["val"]))
        if node.meta.get("unbacked_bindings"):
            raise Unsupported(f"the result of {op} depends on data")
        if not isinstance(op, torch._ops.OpOverload) or _gives_no_tensor(op):
            return self._keep(node, args, kwargs)
        if op._schema.is_mutable:
            return self._in_place(op, args, kwargs)
        return self._functional(op, args, kwargs, node)

    def _inline(self, name: str, args: Any) -> Any:
        if name == "wrap_with_set_grad_enabled":
            _, body, *operands = args
        elif name == "wrap_with_autocast" and args[2] is False:
            _, _, _, _, body, *operands = args
        else:
            raise Unsupported(f"the program uses {name}")
        return self.run(body.graph, operands)

    def _keep(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Copies a check, or arithmetic on sizes."""
        op: Any = node.target
        value = node.meta.get("val")
        is_check = isinstance(op, torch._ops.OpOverload) and op.name().startswith(_CHECKS)
        if op in _TYPE_QUERIES:
            return None  # the graph holds its result as a literal
        if not (is_check or isinstance(value, (*SYMBOLIC, int, float))):
            raise Unsupported(f"the program calls {op}")
        return self._wrapped(self._emit(op, self.nodes_for(args), self.nodes_for(kwargs), value))

    def _functional(self, op: Any, args: Any, kwargs: Any, traced: Node | None = None) -> Any:
        recipe, tensors, nodes = self._apply(op, args, kwargs, traced)

        def tensor(position: int | None, ref: Any) -> Any:
            if not isinstance(ref, Ref):
                return ref
            if ref.number < len(tensors):
                return tensors[ref.number]
            if ref not in recipe.bases:
                return _Tensor(nodes[ref.number])
            parent = tensors[recipe.bases[ref]]
            return _Tensor(nodes[ref.number], parent.owner.version, parent, (op, args, kwargs, position))

        if isinstance(recipe.result, list | tuple):
            return [tensor(*item) for item in enumerate(recipe.result)]
        return tensor(None, recipe.result)

    def _apply(self, op: Any, args: Any, kwargs: Any, traced: Node | None) -> tuple[Recipe, list[_Tensor], list[Node]]:
        """Emits the call's recipe. Returns it with the tensor arguments, and with the node for each of its Refs."""
        tensors: list[_Tensor] = []

        def describe(item: Any) -> Any:
            if isinstance(item, _Tensor):
                tensors.append(item)
                return self._kind(self._read(item).meta["val"])
            return self._kind(item.meta["val"]) if isinstance(item, Node) else key_of(item)

        key = op, map_aggregate((args, kwargs), describe)
        if (recipe := self._recipes.get(key)) is None:
            recipe = self._recipes[key] = self._new_recipe(op, self.nodes_for((args, kwargs)), traced)
        nodes = [tensor.node for tensor in tensors]

        def resolve(item: Any) -> Any:
            return nodes[item.number] if type(item) is Ref else self._number(item) if type(item) in SYMBOLIC else item

        for step in recipe.steps:
            if isinstance(step.target, torch.Tensor):
                setattr(self._module, name := f"constant_{len(self._graph.nodes)}", step.target)
                nodes.append(self._emit(name, (), {}, step.value, "get_attr"))
            else:
                step_args, step_kwargs = map_aggregate((step.args, step.kwargs), resolve)
                nodes.append(self._emit(step.target, step_args, step_kwargs, step.value))
        return recipe, tensors, nodes

    def _new_recipe(self, op: Any, arguments: Any, traced: Node | None) -> Recipe:
        if op.namespace not in ("aten", "prims") and torch._higher_order_ops.effects._get_effect(op):
            raise Unsupported(f"{op} has side effects")
        args, kwargs = map_arg(arguments, lambda node: node.meta["val"])
        known = None
        if traced is not None:
            as_traced = map_arg((traced.args, tuple(traced.kwargs.values())), lambda node: node.meta.get("val"))
            is_same = key_of(as_traced) == key_of((args, tuple(kwargs.values())))
            known = traced.meta.get("val") if is_same else None
        return make_recipe(op, args, kwargs, self._table, known)

    def _kind(self, value: Any) -> str:
        """A short name for a fake value's key, which is quicker to hash and compare."""
        if id(value) not in self._kind_by_id:
            self._kind_by_id[id(value)] = self._kinds.setdefault(key_of(value), f"kind {len(self._kinds)}"), value
        return self._kind_by_id[id(value)][0]

    def _number(self, number: Any) -> Any:
        key, expr = key_of(number), number.node.expr
        if expr.is_Integer and isinstance(number, torch.SymInt):
            return int(expr)
        if key not in self._numbers:
            if not (isinstance(number, torch.SymInt) and is_computable(expr)):
                raise Unsupported(f"a decomposition computes {expr}")
            from_data = sorted(free_unbacked_symbols(expr), key=str)
            sources = [self._numbers.get((torch.SymInt, symbol)) for symbol in from_data]
            if None in sources:
                raise Unsupported(f"no node holds the parts of {expr}")
            self._numbers[key] = self._emit(derived_size, sources, {}, number)
        return self._numbers[key]

    def _wrapped(self, node: Node) -> Any:
        value = node.meta["val"]
        if isinstance(value, SYMBOLIC):
            self._numbers.setdefault(key_of(value), node)
        return _Tensor(node) if isinstance(value, torch.Tensor) else node

    def _emit(self, target: Any, args: Any, kwargs: Any, value: Any, kind: str = "call_function") -> Node:
        name = target.overloadpacket.__name__ if isinstance(target, torch._ops.OpOverload) else None
        node = self._graph.create_node(kind, target, tuple(args), kwargs, name)
        node.meta.update(val=value, nn_module_stack=self._scope)
        return node

    def _read(self, tensor: _Tensor) -> Node:
        """The node with the tensor's present value. A view is taken anew if its memory has been written to."""
        if tensor.parent and tensor.version != tensor.owner.version:
            op, args, kwargs, position = tensor.origin
            result = self._functional(op, args, kwargs)
            tensor.node, tensor.version = (result if position is None else result[position]).node, tensor.owner.version
        return tensor.node

    def _in_place(self, op: Any, args: Any, kwargs: Any) -> _Tensor:
        functional, target = out_of_place(op), args[0]
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default and target in self._inputs:
            raise Unsupported(f"{op} changes the shape of an input")
        result = self._functional(functional, args, kwargs)
        if torch.Tag.inplace_view in op.tags or result is target:
            return result  # the exported graph reads this node from now on, and no longer the first argument's
        self._write(target, result)
        return target

    def _write(self, target: _Tensor, source: _Tensor) -> None:
        old = self._read(target).meta["val"]
        if source.node.meta["val"].dtype != old.dtype:
            source = self._functional(aten._to_copy.default, (source,), {"dtype": old.dtype})
        if target.parent:
            return self._write(target.parent, self._with_part_replaced(target.node, target.parent.node, source))
        node = source.node
        if self._kind(node.meta["val"]) != self._kind(old) or getattr(node.target, "is_view", False):
            node = self._emit(aten.clone.default, (node,), {}, old)  # a write changes neither strides nor storage
        target.node, target.version = node, target.version + 1
        return None

    def _with_part_replaced(self, view: Node, whole: Node, source: _Tensor) -> _Tensor:
        """The value of `whole` once its view holds `source`. This undoes the view's ops one by one."""
        while view is not whole:
            op, (base, *rest), kwargs = view.target, view.args, view.kwargs
            if op is operator.getitem and base.target is aten.split_with_sizes.default:
                (index,), (base, lengths, *axis) = rest, base.args
                if not all(type(length) is int for length in lengths) or view.args[0].kwargs:
                    raise Unsupported("the model writes to a piece of a dynamic size")
                op, rest = aten.slice.Tensor, [*(axis or [0]), sum(lengths[:index]), sum(lengths[: index + 1])]
            if op in _SCATTERS:
                source = self._functional(_SCATTERS[op], (_Tensor(base), source, *rest), kwargs)
            elif op is aten.permute.default:
                order = [axis % len(rest[0]) for axis in rest[0]]
                source = self._functional(op, (source, sorted(range(len(order)), key=order.__getitem__)), {})
            elif op in _RESHAPES:
                shape = [self._number(size) if type(size) in SYMBOLIC else size for size in base.meta["val"].shape]
                source = self._functional(aten.reshape.default, (source, shape), {})
            else:
                raise Unsupported(f"the model writes through {op}")
            view = base
        return source


@cache
def _gives_no_tensor(op: Any) -> bool:
    return not any("Tensor" in str(result.type) for result in op._schema.returns)
