"""The pass for `calibration=`, which quantizes each layer in the light of the inputs that it gets from samples."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from vk_linear4bit.quantizer.feedback import Feedback, quantize_with_feedback
from vk_linear4bit.quantizer.lossless import pack_losslessly
from vk_linear4bit.quantizer.matrices import Matrix, find_families, install, pack_family
from vk_linear4bit.quantizer.rewrite import read_options
from vkcore.plugin import Graph, PackedWeight, PassContext, Value, VkcoreError, to_torch

_BATCH = 1024  # rows of inputs that are gathered for one matrix product
_PERCENT_STEP = 5
_TABLE_SHARE = 1.0  # how much a tied table's lookups count, beside its use as a linear layer


def calibrate_layers(graph: Graph, context: PassContext) -> int:
    """Leaves to the pass "quantize" whatever has no inputs to learn from, such as an embedding table."""
    (bits, length), samples = read_options(context), context.options["calibration"]
    if samples is None:
        return 0
    if bits is None:
        raise VkcoreError("calibration= only guides quantizing. Pass quantize='int4' too, or leave it out.")
    readers = defaultdict(list)
    for family in find_families(graph, context, bits, length):
        if sources := dict.fromkeys(map(_all_positions, family[0].inputs)):
            inputs = _Inputs(family, len(sources))
            for source in sources:
                readers[source].append(inputs)
    count, shown = 0, None
    for done, (value, arrays) in enumerate(context.evaluate(graph, readers, samples, "calibration")):
        if (percent := 100 * done // len(readers) // _PERCENT_STEP * _PERCENT_STEP) != shown:
            context.progress(f"calibrating, {(shown := percent)}%")
        for inputs in readers[value]:
            inputs.add(arrays)
            if not inputs.missing and (feedback := inputs.finish()):
                weights = pack_family(context, partial(_pack, length=length, feedback=feedback), inputs.family)
                count += install(graph, context, inputs.family, weights)
                del feedback
        arrays.clear()  # Both of these are large, and would otherwise be held while the next layer runs.
    return count


def _pack(matrix: Matrix, length: int, feedback: Feedback) -> PackedWeight:
    return pack_losslessly(matrix.data, length) or quantize_with_feedback(matrix.data, matrix.bits, length, feedback)


def _all_positions(x: Value) -> Value:
    """A decoder's head reads only the last position, but any other could have been the last, so all of them count."""
    cut = x.made_by("aten.slice.Tensor")
    return cut.source if cut and cut["start"] == -1 and (cut["dim"] + 1) % x.rank else x


class _Inputs:
    """The second moments of what a family of matrices is multiplied with. They take memory only while they grow."""

    def __init__(self, family: list[Matrix], sources: int) -> None:
        self.family, self.missing = family, sources
        self._moments: Any = None
        self._count = 0

    def add(self, arrays: list[np.ndarray]) -> None:
        import torch

        depth = self.family[0].data.shape[1]
        if self._moments is None:
            self._moments = torch.zeros(depth, depth, dtype=torch.float32)
        batch, size = [], 0
        for left, array in enumerate(arrays, 1 - len(arrays)):
            batch.append(to_torch(array).reshape(-1, depth))
            if (size := size + len(batch[-1])) >= _BATCH or not left:
                rows = torch.cat(batch).float()
                self._moments.addmm_(rows.T, rows)
                self._count, batch, size = self._count + size, [], 0
        self.missing -= 1

    def finish(self) -> Feedback | None:
        """None if the samples gave the layers nothing but zeros, or no rows at all."""
        moments, self._moments = self._moments, None
        if not moments.diagonal().isfinite().all():
            raise VkcoreError(
                f"The calibration samples give {self.family[0].name} inputs that are not finite, or far too large. "
                "Calibrate with arguments like those that the model will get."
            )
        if any(matrix.is_table for matrix in self.family):  # Its rows are looked up too, and there all errors count.
            moments.diagonal().add_(_TABLE_SHARE * moments.diagonal().mean())
        return Feedback.of(moments, self._count) if moments.diagonal().any() else None
