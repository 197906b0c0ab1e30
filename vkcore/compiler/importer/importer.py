"""An exported program as a Graph."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from vkcore.compiler.capture.tracing import Traced
from vkcore.compiler.importer import control_flow, strides
from vkcore.compiler.importer.signatures import make_signature
from vkcore.compiler.importer.sizes import Sizes
from vkcore.errors import VkcoreError
from vkcore.program import aten
from vkcore.program.arrays import dtype_name, from_torch
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Graph, Node, Value
from vkcore.program.signature import Signature

_SCALARS = {"bool": (bool, torch.SymBool), "int": (int, torch.SymInt), "float": (float, torch.SymFloat)}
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
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    if given.get("layout") not in (None, torch.strided):
        raise VkcoreError(f"{op} makes a {given['layout']} tensor. Only dense tensors are supported.")
    result = []
    for parameter in aten.parameters(op):
        arg = given.get(parameter.name, parameter.default_value)
        if "ScalarType" in str(parameter.real_type) and type(arg) is int:
            arg = torch.ops.aten.empty.memory_format([0], dtype=arg).dtype  # schemas give defaults as numbers
        if parameter.N and isinstance(arg, int | float):  # int[2] may be given as one int
            arg = [arg] * parameter.N
        result.append(dtype_name(arg) if isinstance(arg, torch.dtype) else arg)
    return result


def _attribute(node: Any) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module)


class Importer:
    def __init__(self, traced: Traced) -> None:
        self.traced, self.exported = traced, traced.program
        self.graph = Graph()
        self.sizes = Sizes(self.graph, self.exported.range_constraints)
        self.env: dict[Any, Any] = {}
        self.targets: dict[str, Value] = {}  # what a mutation may name: a buffer's path, or an input's name
        self.shared: dict[Any, Value] = {}

    def run(self) -> Signature:
        nodes = list(self.exported.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        specs = self.exported.graph_signature
        mutated = {spec.target for spec in specs.output_specs if spec.kind != OutputKind.USER_OUTPUT}
        leaves = []
        for node, spec in zip(placeholders, specs.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                leaves.append((self.user_input(node, spec), node.meta.get("val")))
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
                self.env[node] = self.targets[spec.target] = self.constant(spec.target, spec.target in mutated)
            elif spec.kind == InputKind.TOKEN:
                self.env[node] = None
            else:
                raise VkcoreError(f"The model holds a {spec.kind.name.lower()} ({node.name}), which is not supported.")
        finish_signature = make_signature(self.traced, leaves, self.graph, self.sizes)
        for node in nodes:
            if node.op == "call_function":
                self.env[node] = self.call(node)
        results = []
        for item, spec in zip(nodes[-1].args[0], specs.output_specs, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                results.append(self.arg(item))
            elif spec.kind != OutputKind.TOKEN:
                self.graph.updates[self.targets[spec.target]] = self.arg(item)
        self.graph.outputs = [item for item in results if isinstance(item, Value)]
        return finish_signature(results)

    def user_input(self, node: Any, spec: Any) -> Any:
        example = node.meta.get("val")
        item: Any
        if isinstance(example, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            item = self.targets[node.name] = self.value(example, node.name)
            self.graph.inputs.append(item)
        else:
            item = getattr(spec.arg, "value", example)
            item = dtype_name(item) if isinstance(item, torch.dtype) else item
        self.env[node] = item
        return item

    def constant(self, name: str, mutable: bool) -> Value:
        tensor = self.exported.state_dict[name] if name in self.exported.state_dict else self.exported.constants[name]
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

    def value(self, example: Any, name: str) -> Value:
        if example is None:
            return Value("float32", (0,), name)
        if isinstance(example, torch.Tensor):
            if example.layout != torch.strided or dtype_name(example.dtype) not in NUMPY:
                raise VkcoreError(f"{name} is a {example.layout} {example.dtype} tensor, which is not supported.")
            return Value(dtype_name(example.dtype), tuple(map(self.sizes.dim, example.shape)), name)
        dtype = next((dtype for dtype, kinds in _SCALARS.items() if isinstance(example, kinds)), None)
        if dtype is None:
            raise VkcoreError(f"{name} is a {type(example).__name__}. Only tensors and real scalars are supported.")
        value = Value(dtype, name=name, is_scalar=True)
        if isinstance(example, torch.SymInt) and not example.node.expr.is_number:
            value.size = self.sizes.named(example.node.expr, example.node.hint)
        return value

    def arg(self, item: Any) -> Any:
        if isinstance(item, torch.fx.Node):
            if item.op == "get_attr":
                return Value.constant(from_torch(_attribute(item)), item.name)
            return self.env[item]
        if isinstance(item, tuple | list):
            return tuple(map(self.arg, item))
        return self.arg(int(item)) if isinstance(item, np.integer) else item

    def number(self, item: Any) -> Any:
        """A size or a tuple of them, with scalars in place of the symbolic ones."""
        if isinstance(item, tuple):
            return tuple(map(self.number, item))
        number = self.sizes.compute(item.node.expr, item.node.hint) if isinstance(item, torch.SymInt) else item
        if number is None:
            raise VkcoreError(f"The size {item} cannot be computed from the inputs' sizes. Make them static.")
        return number

    def emit(self, op: str, args: tuple[Any, ...], output: Value) -> Value:
        return self.graph.append(Node(op, args, (output,))).output

    def inline(self, attribute: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Import a subgraph in place, and return its results."""
        graph = _attribute(attribute).graph
        self.env.update(zip(graph.find_nodes(op="placeholder"), args, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                self.env[node] = self.call(node)
        return self.arg(pytree.tree_leaves(graph.output_node().args[0]))

    def call(self, node: Any) -> Any:
        target, example = node.target, node.meta.get("val")
        if target is operator.getitem:
            return self.env[node.args[0]][node.args[1]]
        if isinstance(target, torch._ops.HigherOrderOperator):
            if target.name() == "with_effects":
                return self.check(*node.args[1:], **node.kwargs)
            return control_flow.flatten(self, node)
        if str(target) in (strides.AS_STRIDED, strides.AS_STRIDED_SCATTER):
            return strides.restate(self, node, schema_args(target, node.args, node.kwargs))
        if isinstance(target, torch._ops.OpOverload):
            name, args = str(target), self.arg(schema_args(target, node.args, node.kwargs))
            examples = pytree.tree_leaves(example) if target._schema.returns else []
            if name in _SIZE_QUERIES:
                # From the inputs' sizes, so that the host never waits for the GPU to learn a shape.
                is_symbolic = isinstance(example, torch.SymInt)
                size = self.sizes.compute(example.node.expr, example.node.hint) if is_symbolic else example
                if size is not None:
                    return size
        elif (
            target is torch.sym_sum and (total := self.sizes.compute(example.node.expr, example.node.hint)) is not None
        ):
            return total
        else:
            name, args, examples = (
                "sym." + target.__name__.strip("_").removeprefix("sym_"),
                self.arg(node.args),
                [example],
            )
        outputs = tuple(self.value(item, node.name) for item in examples)
        scope = list(node.meta.get("nn_module_stack", {"": ("",)}).values() or [("",)])[-1][0]
        self.graph.append(Node(name, args, outputs, scope=scope))
        if isinstance(example, torch.SymInt) and not example.node.expr.is_number:
            self.sizes.known.setdefault(example.node.expr, outputs[0])
        return outputs if isinstance(example, tuple | list) or not outputs else outputs[0]

    def check(self, op: Any, /, *args: Any, **kwargs: Any) -> tuple[None, None]:
        """An op that export keeps alive with a token. Here a node with no outputs stays by itself."""
        if not isinstance(op, torch._ops.OpOverload) or op._schema.returns:
            raise VkcoreError(f"The model calls {op}, which has side effects. Call it outside the model.")
        self.graph.append(Node(str(op), self.arg(schema_args(op, args, kwargs)), ()))
        return None, None
