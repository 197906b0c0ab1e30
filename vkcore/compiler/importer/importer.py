"""Turns an exported program of functional ATen ops into a Graph."""

from __future__ import annotations

import operator
from functools import cache, reduce
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from vkcore.compiler.capture.exported import dim_names, inputs_of, stored_tensors
from vkcore.compiler.capture.symbolic import derived_size
from vkcore.compiler.capture.tracing import Traced
from vkcore.compiler.importer import control_flow, strides
from vkcore.compiler.importer.builder import Builder, attribute_of
from vkcore.compiler.importer.signatures import make_signature
from vkcore.compiler.importer.sizes import Sizes
from vkcore.errors import VkcoreError
from vkcore.program import aten
from vkcore.program.arrays import dtype_name, from_torch
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Graph, Node, Value
from vkcore.program.signature import Signature

_SIZE_QUERIES = (
    "aten.sym_size.int",
    "aten.sym_numel.default",
    "aten.sym_stride.int",
    "aten.sym_storage_offset.default",
)


def import_program(traced: Traced) -> tuple[Graph, Signature, Sizes]:
    importer = Importer(traced)
    signature = importer.run()
    return importer.graph, signature, importer.sizes


def schema_args(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A call's arguments as a Node holds them: in schema order, with defaults filled in."""
    names, kept = _parameters(op)
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.get("layout") not in (None, torch.strided):
        raise VkcoreError(f"{op} makes a {given['layout']} tensor. Only dense tensors are supported.")
    result = []
    for name, default, is_dtype, length in kept:
        arg = given.get(name, default)
        if is_dtype and type(arg) is int:
            arg = torch.ops.aten.empty.memory_format([0], dtype=arg).dtype  # schemas give defaults as numbers
        if length and isinstance(arg, int | float):  # int[2] may be given as one int
            arg = [arg] * length
        result.append(dtype_name(arg) if isinstance(arg, torch.dtype) else arg)
    return result


@cache
def _parameters(op: Any) -> tuple[list[str], list[tuple[str, Any, bool, int | None]]]:
    """The names of all of an op's parameters, and what `schema_args` needs to know of those that a Node holds."""
    kept = [
        (item.name, item.default_value, "ScalarType" in str(item.real_type), item.N) for item in aten.parameters(op)
    ]
    return [item.name for item in op._schema.arguments], kept


_name_of = cache(str)


def _results(op: Any, example: Any) -> list[Any]:
    return pytree.tree_leaves(example) if op._schema.returns else []


class Importer(Builder):
    def __init__(self, traced: Traced) -> None:
        super().__init__(traced.program.range_constraints)
        self.traced, self.exported = traced, traced.program
        self.sizes.given_names = dim_names(traced.original)
        self.stored = stored_tensors(traced.program)
        # What a write may name: a buffer's path, or an input's name. One name may be both.
        self.buffers: dict[str, Value] = {}
        self.inputs: dict[str, Value] = {}
        self.shared: dict[Any, Value] = {}  # so that tied weights become one constant

    def run(self) -> Signature:
        nodes = list(self.exported.graph.nodes)
        specs = self.exported.graph_signature
        of_user = OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION
        mutated = {spec.target for spec in specs.output_specs if spec.kind not in of_user}
        leaves = []
        for node, spec in inputs_of(self.exported):
            if spec.kind == InputKind.USER_INPUT:
                leaves.append((self.user_input(node, spec), node.meta.get("val")))
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
                self.imported[node] = self.buffers[spec.target] = self.constant(spec.target, spec.target in mutated)
            elif spec.kind == InputKind.TOKEN:
                self.imported[node] = None
            else:
                raise VkcoreError(f"The model holds a {spec.kind.name.lower()} ({node.name}), which is not supported.")
        finish_signature = make_signature(self.traced, leaves, self.graph, self.sizes)
        for node in nodes:
            if node.op == "call_function":
                self.imported[node] = self.call(node)
        results = []
        for item, spec in zip(nodes[-1].args[0], specs.output_specs, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                results.append(self.arg(item))
            elif spec.kind != OutputKind.TOKEN:
                targets = self.inputs if spec.kind in of_user else self.buffers
                self.graph.updates[targets[spec.target]] = self.arg(item)
        self.graph.outputs = [item for item in results if isinstance(item, Value)]
        return finish_signature(results)

    def user_input(self, node: Any, spec: Any) -> Any:
        example = node.meta.get("val")
        item: Any
        if isinstance(example, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            item = self.inputs[node.name] = self.value(example, node.name)
            self.graph.inputs.append(item)
        else:
            item = getattr(spec.arg, "value", example)
            item = dtype_name(item) if isinstance(item, torch.dtype) else item
        self.imported[node] = item
        return item

    def constant(self, name: str, mutable: bool) -> Value:
        tensor = self.stored[name]
        if tensor.is_meta or tensor.layout != torch.strided or dtype_name(tensor.dtype) not in NUMPY:
            raise VkcoreError(
                f"{name} is not a dense tensor with data ({tensor.dtype} on {tensor.device}). Load its weights."
            )
        place = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
        key = name if mutable else place
        if key not in self.shared:
            self.shared[key] = Value.constant(from_torch(tensor), name)
            self.shared[key].mutable = mutable
        return self.shared[key]

    def inline(self, attribute: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Imports a subgraph in place, and returns its results."""
        graph = attribute_of(attribute).graph
        self.imported.update(zip(graph.find_nodes(op="placeholder"), args, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                self.imported[node] = self.call(node)
        return self.arg(pytree.tree_leaves(graph.output_node().args[0]))

    def call(self, node: Any) -> Any:
        target, example = node.target, node.meta.get("val")
        if target is operator.getitem:
            return self.imported[node.args[0]][node.args[1]]
        if isinstance(target, torch._ops.HigherOrderOperator):
            if target.name() == "with_effects":
                return self.check(*node.args[1:], **node.kwargs)
            return control_flow.flatten(self, self.inline, node)
        if _name_of(target) in (strides.AS_STRIDED, strides.AS_STRIDED_SCATTER):
            return strides.restate(self, node, schema_args(target, node.args, node.kwargs))
        if isinstance(target, torch._ops.OpOverload):
            name, args = _name_of(target), self.arg(schema_args(target, node.args, node.kwargs))
            examples = [example] if isinstance(example, torch.Tensor) else _results(target, example)
            if name in _SIZE_QUERIES:
                # It is computed from the inputs' sizes, so that the host never waits for the GPU to learn a shape.
                is_symbolic = isinstance(example, torch.SymInt)
                size = self.sizes.compute(example.node.expr, example.node.hint) if is_symbolic else example
                if size is not None:
                    return size
        elif target is derived_size:
            return self.number(example)
        elif target is torch.sym_sum:
            return self.total(node)
        elif target.__name__ == "cast_symbool_to_symint_guardless":  # how PyTorch 2.11 writes this sym_ite
            name, examples, args = "sym.ite", [example], (*self.arg(node.args), 1, 0)
        else:
            name, examples = "sym." + target.__name__.strip("_").removeprefix("sym_"), [example]
            args = tuple(arg for arg in self.arg(node.args) if arg is not None)  # round(x) is traced as round(x, None)
        outputs = tuple(self.value(item, node.name) for item in examples)
        scope = next(reversed((node.meta.get("nn_module_stack") or {"": ("",)}).values()))[0]
        self.graph.append(Node(name, args, outputs, scope=scope))
        if isinstance(example, torch.SymInt) and not example.node.expr.is_number:
            self.sizes.known.setdefault(example.node.expr, outputs[0])
        return outputs if isinstance(example, tuple | list) or not outputs else outputs[0]

    def total(self, node: Any) -> Any:
        def add(left: Any, right: Any) -> Any:
            return self.emit("sym.add", (left, right), self.value(0, node.name))

        example = node.meta["val"]
        if (total := self.sizes.compute(example.node.expr, example.node.hint)) is not None:
            return total
        *terms, last = self.arg(pytree.tree_leaves(node.args))
        return self.emit("sym.add", (reduce(add, terms, 0), last), self.value(example, node.name))

    def check(self, op: Any, /, *args: Any, **kwargs: Any) -> tuple[None, None]:
        """Imports an op that export keeps alive with a token. A Graph keeps any node that has no outputs."""
        if not isinstance(op, torch._ops.OpOverload) or op._schema.returns:
            raise VkcoreError(f"The model calls {op}, which has side effects. Call it outside the model.")
        self.graph.append(Node(str(op), self.arg(schema_args(op, args, kwargs)), ()))
        return None, None
