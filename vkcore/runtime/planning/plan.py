"""A partition at one set of shapes: scheduled, given memory, and ready to record."""

from __future__ import annotations

from vkcore.kernel.tensor import Storage
from vkcore.program.report import describe
from vkcore.runtime.planning import arena
from vkcore.runtime.planning.lowering import Lowered
from vkcore.runtime.planning.schedule import schedule
from vkcore.runtime.planning.templates import Step


class Plan:
    def __init__(self, lowered: Lowered, status: Storage, block_size: int, guard: int) -> None:
        self.staged = lowered.staged
        self.levels = schedule(lowered.steps, status)
        self.steps = [step for level in self.levels for step in level]
        self.writes_state = any(map(_writes_state, self.steps))
        self.spans = arena.lifetimes(self.levels)
        # By the kind of storage. All that crosses to or from the host is in use at once.
        self.placements = {"arena": arena.place(self.spans, block_size, guard)}
        for kind in ("input", "output"):
            staged = {x.storage: (0, 0) for x in self.staged.tensors() if x.storage.kind == kind}
            self.placements[kind] = arena.place(staged, block_size, guard)

    def explain_fault(self, word: int, value: int) -> tuple[str, bool]:
        """The message for a fault status, and whether a mutable buffer may have been written in spite of the fault."""
        if (number := ~word & 0xFFFFFFFF) >= len(self.steps):
            return "A shader wrote over the fault status. Load with check=True to find it.", self.writes_state
        failed = self.steps[number]
        depths = [depth for depth, level in enumerate(self.levels) for _ in level]
        written = any(
            _writes_state(step) and not (step.dispatch.guarded and depth > depths[number])
            for step, depth in zip(self.steps, depths, strict=True)
        )
        where = f"{describe(failed.node)}: " if failed.node else ""
        return f"{where}{failed.dispatch.fault.replace('{}', str(value))}.", written


def _writes_state(step: Step) -> bool:
    return "state" in [step.storages[at].kind for at in step.template.writes]
