"""What one of Dynamo's graphs takes and gives."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from vkcore.dynamo.caches import expose_writes
from vkcore.dynamo.results import layout_of
from vkcore.dynamo.views import example_of, may_be_written


class Interface:
    """Inputs go by their positions. `weights` belong to a module, and `marked` are said to have a fixed address."""

    def __init__(self, module: torch.fx.GraphModule, weights: Collection[int], marked: Collection[int]) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        examples = [example_of(node) for node in placeholders]
        tensors = {index: item for index, item in enumerate(examples) if isinstance(item, torch.Tensor)}
        self.dynamic = [_dynamic_spec(item) for item in examples]
        self.is_dynamic = any(self.dynamic)
        axes = {
            size.node.expr: (index, axis)
            for index, item in tensors.items()
            for axis, size in enumerate(item.shape)
            if isinstance(size, torch.SymInt)
        }
        # Dynamo passes dynamic sizes as integers. These are the ones that a tensor has too: which, and on what axis.
        self.sizes = {
            index: axes[item.node.expr]
            for index, item in enumerate(examples)
            if isinstance(item, torch.SymInt) and item.node.expr in axes
        }
        used = {index for index, node in enumerate(placeholders) if node.users}
        self.needed = sorted((used | {index for index, _ in self.sizes.values()}) - self.sizes.keys())
        written = {index for index, item in tensors.items() if not item.is_inference() and may_be_written(item)}
        read = used - written
        self.weights = [index for index in weights if index in read and not self.dynamic[index]]
        self.largest_weight = max(self.weights, key=lambda index: tensors[index].numel(), default=None)
        self.layouts = [layout_of(item) for item in module.graph.output_node().args[0]]
        switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        self.grad_mode_after = switches[-1].args[0] if switches else None
        self.module, self.caches = expose_writes(module, (tensors.keys() & used) - set(self.weights), marked)


def _dynamic_spec(example: Any) -> Any:
    auto = torch.export.Dim.AUTO
    if isinstance(example, torch.Tensor):
        return {axis: auto for axis, size in enumerate(example.shape) if isinstance(size, torch.SymInt)} or None
    return auto if isinstance(example, torch.SymInt) else None
