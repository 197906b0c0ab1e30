"""Shares the rows of a packed weight between the threads of a mat-vec. `tuning.PackedMatvec` explains the numbers."""

from dataclasses import dataclass
from typing import NamedTuple

from vkcore.plugin import Features, WeightFormat, tuning


class MatvecShape(NamedTuple):
    workgroup: int
    lanes: int  # How many lanes share a row of the weight.
    rows: int  # How many rows each lane works on at once.
    unroll: int  # How many loads a lane has in flight for each row.
    turns: int  # How many batches of rows a workgroup takes, if all of x fits shared memory.


@dataclass(frozen=True)
class Product:
    """`tokens` rows of input, and a weight of `cols` rows, each of `blocks` blocks."""

    features: Features
    tokens: int
    cols: int
    blocks: int
    format: WeightFormat
    paired: bool
    with_dot: bool

    def shape(self) -> MatvecShape:
        if shape := self._all_at_once():
            return shape
        if self.paired and self._share * self._lane_counts[0] > self._most_threads:
            # Pairs have no registers for more loads in flight, so they need as many threads as they can get.
            return max(map(self._evenly, reversed(self._lane_counts[:2])), key=lambda shape: shape.workgroup)
        return self._in_steps()

    @property
    def _tuned(self) -> tuning.PackedMatvec:
        return self.features.tuning.packed_matvec

    @property
    def _rows(self) -> int:
        return 2 if self.paired else 1

    @property
    def _share(self) -> int:
        """The rows, or pairs of them, for each compute unit."""
        return max(-(-self.tokens * self.cols // (self._rows * self.features.compute_units)), 1)

    @property
    def _most_threads(self) -> int:
        return min(self._tuned.resident_threads, self.features.max_workgroup)

    @property
    def _lane_counts(self) -> list[int]:
        """How many lanes may share a row, from the most to the fewest."""
        counts = [min(self._tuned.lanes, self.features.subgroup_size)]
        while counts[-1] > self._tuned.fewest_lanes:
            counts.append(counts[-1] // 2)
        return counts

    def _blocks_each(self, lanes: int) -> int:
        return -(-self.blocks // lanes)

    def _workgroup_for(self, threads: int) -> int:
        subgroup = self.features.subgroup_size
        return max(-(-threads // subgroup) * subgroup, min(self._tuned.workgroups))

    def _has_registers(self, threads: int, held_blocks: int) -> bool:
        tuned, words = self._tuned, self.format.bits + 1
        words += tuned.factor_registers * bool(self.format.has_offsets or self.format.factor_size)
        others = tuned.other_registers if self.with_dot else tuned.other_float_registers
        return others + held_blocks * words <= min(tuned.registers // threads, tuned.thread_registers)

    def _all_at_once(self) -> MatvecShape | None:
        """If the whole weight fits the device's registers, there is only one wait for memory."""
        tuned, lanes = self._tuned, self._lane_counts[0]
        for fewer in self._lane_counts[1:]:
            if self._blocks_each(fewer) <= tuned.lane_blocks and self._share * fewer >= min(tuned.workgroups):
                lanes = fewer
        workgroup, each = self._workgroup_for(self._share * lanes), self._blocks_each(lanes)
        fits = workgroup <= self._most_threads and self._has_registers(workgroup, each * self._rows)
        return MatvecShape(workgroup, lanes, self._rows, each, 1) if fits and each <= tuned.most_lane_blocks else None

    def _evenly(self, lanes: int) -> MatvecShape:
        """One workgroup for each compute unit."""
        turns = min(-(-self._share * lanes // self._most_threads), self._tuned.most_turns)
        workgroup = min(self._workgroup_for(-(-self._share // turns) * lanes), self._most_threads)
        return MatvecShape(workgroup, lanes, self._rows, self._tuned.crowded_unroll, turns)

    def _in_steps(self) -> MatvecShape:
        tuned, lanes = self._tuned, self._lane_counts[0]
        if self._share * self._rows >= tuned.wide_rows_per_unit:
            busy = (n for n in self._lane_counts if n < self.blocks >= tuned.busy_lanes * n * self._blocks_each(n))
            lanes = next(busy, self._lane_counts[-1])
        most = min(self._most_threads, self._share * lanes / tuned.occupancy)
        workgroup = next((size for size in tuned.workgroups if size <= most), min(tuned.workgroups))
        each = self._blocks_each(lanes)
        is_long = not self.paired and (each == tuned.long_unroll or each >= tuned.long_lane_blocks)
        if workgroup == tuned.resident_threads and (self.paired or self.format.bits > tuned.most_unrolled_bits):
            unroll = tuned.crowded_unroll
        elif is_long and self._has_registers(tuned.resident_threads, 2 * tuned.long_unroll):
            unroll = tuned.long_unroll
        else:
            unroll = min(tuned.unroll, each)
        batches = self.tokens * -(-self.cols // (workgroup // lanes * self._rows))
        turns = -(-batches // (tuned.resident_threads // workgroup * self.features.compute_units))
        return MatvecShape(workgroup, lanes, self._rows, unroll, max(min(turns, tuned.most_turns), 1))
