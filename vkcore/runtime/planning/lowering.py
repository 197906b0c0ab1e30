"""Turns a partition, at one set of shapes, into dispatches.

An op's implementation runs once for all the nodes that are alike and get tensors of the same layouts. The others take
its dispatches as a template, so a model's repeated layers cost little more than one of them.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from vkcore.errors import VkcoreError
from vkcore.kernel.call import Call
from vkcore.kernel.features import Features
from vkcore.kernel.resize import blamed_on, output_shapes
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.graph import Value, map_values, values_in
from vkcore.runtime.planning.borders import Borders, Staged
from vkcore.runtime.planning.likeness import signature_of
from vkcore.runtime.planning.partition import Kernel, Partition
from vkcore.runtime.planning.templates import Layout, Step, Template, layout_of


@dataclass(frozen=True)
class Environment:
    """What every plan of a model starts from."""

    features: Features
    half: bool  # True if the program was compiled with precision="fp16"
    weights: Mapping[tuple[Value, Any], Tensor]  # by the constant, and the function that packed it
    buffers: Mapping[str, Tensor]  # the mutable buffers on the GPU, by name
    status: Tensor
    counters: Tensor


class Lowered(NamedTuple):
    steps: list[Step]
    staged: Staged


class _Task(NamedTuple):
    """A kernel, with all that can be known of it before the shapes are. Tensors are named by their slot."""

    kind: int  # equal for nodes that are alike
    inputs: list[int]
    scalars: list[Value]
    outputs: list[tuple[int, float]]  # of each result that is read: its slot, and the number of its last reader
    number: int
    kernel: Kernel
    used: tuple[bool, ...]
    from_constants: tuple[int, ...]


class Lowering:
    """Made once for a partition, when it is loaded. `lower` then runs for each new set of shapes."""

    def __init__(self, partition: Partition, environment: Environment, from_constants: Collection[Value]) -> None:
        self.partition, self.environment = partition, environment
        self.last_use: dict[Value, float] = {}
        for number, kernel in enumerate(partition.kernels):
            self.last_use |= dict.fromkeys(kernel.node.inputs, number)
        only_read = [value for value in partition.buffers if value not in partition.updates]
        self.last_use |= dict.fromkeys([*partition.outputs, *partition.updates.values(), *only_read], math.inf)
        self.slots: dict[Any, int] = {}  # by Value, or for a packed constant by Value and packing function
        kinds: dict[Any, int] = {}
        tasks = [self._task(*numbered, kinds, from_constants) for numbered in enumerate(partition.kernels)]
        for value in (*partition.inputs, *partition.buffers):
            self._slot(value)
        self.start = _Run(self, {}, [None] * len(self.slots), [None] * len(self.slots), {})
        for key in self.slots.keys() & environment.weights.keys():
            self.start.define(key, environment.weights[key])
        for value in partition.buffers:
            self.start.define(value, environment.buffers[value.name])
        # A node that only hands on a weight gives the same at every shape, so it is lowered here, once.
        self.tasks = [task for task in tasks if not self.start.try_ahead(task)]

    def lower(self, host: Mapping[Value, Any], external: Collection[Value]) -> Lowered:
        """`host` holds the scalars, and the inputs, of which only the shapes matter.

        `external` has the inputs and outputs that are DeviceTensors.
        """
        start, partition, environment = self.start, self.partition, self.environment
        run = _Run(self, host, start.layouts.copy(), start.storages.copy(), start.needed_until.copy())
        borders = Borders(environment.features, environment.counters, external)
        try:
            for value in partition.inputs:
                run.define(value, borders.enter(value, () if value.is_scalar else host[value].shape))
            run.steps += borders.take_steps()
            run.run(self.tasks)
            for value in partition.outputs:
                borders.leave(value, run.tensor(value))
            updates = {target.name: run.tensor(value) for target, value in partition.updates.items()}
            borders.write_buffers(updates, environment.buffers)
            if any(step.template.dispatch.fault for step in run.steps):
                borders.report_faults(environment.status)
        except ValueError as error:
            raise VkcoreError(f"The model cannot run at these sizes: {error}.") from error
        return Lowered(run.steps + borders.take_steps(), borders.staged)

    def _slot(self, key: Any) -> int:
        return self.slots.setdefault(key, len(self.slots))

    def _task(self, number: int, kernel: Kernel, kinds: dict[Any, int], from_constants: Collection[Value]) -> _Task:
        node, packs = kernel.node, kernel.impl.packs
        inputs, scalars = [], []
        for position, arg in enumerate((*node.args, node.norm, node.epilogue)):
            is_live = position < len(node.args) and kernel.is_live(position)
            for value in values_in(arg):
                if value.is_scalar and not is_live:
                    scalars.append(value)
                else:
                    inputs.append(self._slot((value, packs[position]) if position in packs else value))
        used = tuple(value in self.last_use for value in node.outputs)
        outputs = [(self._slot(value), self.last_use[value]) for value in node.outputs if value in self.last_use]
        constant = tuple(at for at, arg in enumerate(node.args) if isinstance(arg, Value) and arg in from_constants)
        kind = kinds.setdefault((signature_of(kernel), used, constant), len(kinds))
        return _Task(kind, inputs, scalars, outputs, number, kernel, used, constant)


class _Run:
    """One lowering. Each slot's tensor is held as its layout and its storage."""

    def __init__(
        self,
        lowering: Lowering,
        host: Mapping[Value, Any],
        layouts: list[Any],
        storages: list[Any],
        needed_until: dict[Storage, float],
    ) -> None:
        self.slots, self.last_use, self.environment = lowering.slots, lowering.last_use, lowering.environment
        self.host, self.layouts, self.storages, self.needed_until = host, layouts, storages, needed_until
        self.steps: list[Step] = []
        self.templates: dict[Any, list[Template]] = {}

    def define(self, key: Any, tensor: Tensor) -> None:
        slot = self.slots[key]
        self.layouts[slot], self.storages[slot] = layout_of(tensor), tensor.storage
        self.needed_until[tensor.storage] = self.last_use.get(key, -1)

    def tensor(self, key: Any) -> Tensor:
        slot = self.slots[key]
        layout: Layout = self.layouts[slot]
        return Tensor(self.storages[slot], *layout[:4])

    def try_ahead(self, task: _Task) -> bool:
        """Lower the task now if it only makes views of weights, and say whether it did."""
        kernel = task.kernel
        if not (kernel.impl.is_view and kernel.impl.packs) or kernel.unpacked_inputs():
            return False
        self.run([task])
        steps, self.steps = self.steps, []
        return not steps and all(self.storages[slot].kind == "weight" for slot, _ in task.outputs)

    def run(self, tasks: list[_Task]) -> None:
        """This loop is most of the time that a new shape costs, so it calls few functions."""
        host, layouts, storages, needed_until = self.host, self.layouts, self.storages, self.needed_until
        templates, steps = self.templates, self.steps
        key: tuple[Any, ...]
        for task in tasks:
            kind, inputs, scalars, outputs, number, kernel, _, _ = task
            if len(inputs) == 1:
                bound, key = [storages[inputs[0]]], (kind, layouts[inputs[0]])
            else:  # the indices say which arguments share a storage
                bound = list(map(storages.__getitem__, inputs))
                key = (kind, *map(layouts.__getitem__, inputs), *map(bound.index, bound))
            if scalars:  # a repr tells -0.0 from 0.0, and finds NaN equal to itself
                key += tuple(map(repr, map(host.__getitem__, scalars)))
            for template in templates.get(key, ()):
                asked = template.last_uses
                if not asked or all((needed_until.get(bound[at], -1) <= number) == answer for at, answer in asked):
                    break
            else:
                with blamed_on(kernel.node, kernel.plugin):
                    templates.setdefault(key, []).append(template := self.build(task, bound))
            for own in template.own:
                bound.append(Storage(own.size, "arena", own.copies_weight) if own.kind == "arena" else own)
            for index, (slot, last_use) in enumerate(outputs):
                layouts[slot], at = template.results[index]
                storage = storages[slot] = bound[at]
                if last_use > needed_until.get(storage, -1):
                    needed_until[storage] = last_use
            for dispatch in template.dispatches:
                steps.append(Step(dispatch, bound, kernel.node))

    def build(self, task: _Task, arguments: list[Storage]) -> Template:
        kernel, environment = task.kernel, self.environment
        node, impl = kernel.node, kernel.impl

        def resolve(value: Value) -> Any:
            return self.host[value] if value.is_scalar else self.tensor(value)

        # A resize function sees a packed constant in its first shape, and the implementation sees it packed.
        unpacked, args = [], []
        for position, arg in enumerate(node.args):
            if position in impl.packs:
                unpacked.append(Tensor.allocate(arg.shape, arg.dtype, "weight"))
                args.append(self.tensor((arg, impl.packs[position])))
                continue
            if type(arg) is Value:
                arg = self.host[arg] if arg.is_scalar and not kernel.is_live(position) else self.tensor(arg)
            elif isinstance(arg, tuple):
                arg = map_values(arg, resolve)
            unpacked.append(arg)
            args.append(arg)
        last_uses: dict[Storage, bool] = {}

        def may_overwrite(tensor: Tensor) -> bool:
            storage = tensor.storage
            is_whole_buffer = storage.kind == "state" and tensor.extent == (0, storage.size)
            if not (storage.kind == "arena" or is_whole_buffer) or arguments.count(storage) > 1:
                return False
            if storage not in arguments:  # the kernel made it itself
                return True
            return last_uses.setdefault(storage, self.needed_until.get(storage, -1) <= task.number)

        call = Call(
            environment.features,
            environment.counters,
            half=environment.half,
            shapes=output_shapes(node, kernel.resizer, unpacked),
            dtypes=[value.dtype for value in node.outputs],
            used=task.used,
            norm=node.norm and map_values(node.norm, resolve),
            epilogue=node.epilogue and map_values(node.epilogue, resolve),
            exceeds_half=node.exceeds_half,
            _from_constants=task.from_constants,
            _may_overwrite=may_overwrite,
        )
        is_empty = bool(call.shapes) and 0 in call.shapes[0] and all(0 in shape for shape in call.shapes)
        results = None if is_empty else impl.build(call, *args)
        if results is None:
            results = [call.output(index) for index in range(len(node.outputs))]
        results = [results] if isinstance(results, Tensor) else results
        kept = []
        for value, tensor, shape, used in zip(node.outputs, results, call.shapes, task.used, strict=True):
            if used:
                if (tensor.shape, tensor.dtype) != (shape, value.dtype):
                    raise ValueError(f"it returned {tensor.dtype}{list(tensor.shape)}, not {value.dtype}{list(shape)}")
                kept.append(tensor)
        return Template(arguments, call._dispatches, kept, last_uses)
