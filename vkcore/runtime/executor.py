"""Runs a model's partitions on the device: finds or makes the recording, submits it, and collects the results."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.program.graph import Value
from vkcore.runtime.fault import Fault
from vkcore.runtime.host_copy import copy_into, copy_out
from vkcore.runtime.memory.device_tensor import DeviceTensor
from vkcore.runtime.memory.heap import Allocation
from vkcore.runtime.plan_cache import Entry, PlanCache
from vkcore.runtime.planning.lowering import Lowering
from vkcore.runtime.planning.plan import Plan
from vkcore.runtime.progress import Progress
from vkcore.runtime.recording import Recording, variants_of
from vkcore.runtime.workspace import Slot, Workspace

_CLOSING_SLICES = 5  # how long closing waits for the device, in slices of 50 ms, before a thread takes over
Host = MutableMapping[Value, Any]
# Runs a recording in place of the plain replay, and waits for it. The checking mode and the profiler are such.
Runner = Callable[[Workspace, Plan, Recording, Slot], None]


@dataclass(eq=False, repr=False)  # the recording's arrays show memory that closing frees, so they are never printed
class Submission:
    """One run of a partition that the device was given. Collecting it puts its outputs in `host`, or sets `error`."""

    plan: Plan
    recording: Recording
    slot: Slot
    host: Host
    device_outputs: dict[Value, DeviceTensor]
    error: Fault | None = None


class Executor:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.runner: Runner | None = None
        self.recordings_made = 0
        self._plans = PlanCache()
        self._running: list[Submission] = []  # oldest first

    def submit(self, lowering: Lowering, host: Host, external: Collection[Value], is_awaited: bool) -> Submission:
        """Start a partition. `external` has those of its inputs and outputs that are DeviceTensors.

        If the caller is about to wait for it anyway, this may return only when most of a long one is done.
        """
        running, slots = self._running, self.workspace.slots
        if len(running) == len(slots):
            self.collect(running[0])
        slot = slots[1 - running[0].slot.index if running else 0]
        entry = self._plan(lowering, host, external)
        recording = entry.recordings.get(slot.index) or self._record(entry, slot)
        slot.wait()
        for value, staged in recording.inputs:
            copy_into(staged, host[value])
        device_outputs = self._point_to_tensors(entry.plan, recording, slot, host) if external else {}
        submission = Submission(entry.plan, recording, slot, host, device_outputs)
        if self.runner:
            self.collect_all()
            self.runner(self.workspace, entry.plan, recording, slot)
        else:
            try:
                slot.submit(self.workspace.device, recording.commands, is_awaited)
            except VkcoreError as error:
                if len(recording.commands) > 1:  # Earlier pieces may have run.
                    raise Fault(str(error), entry.plan.writes_state) from error
                raise
        running.append(submission)
        return submission

    def collect(self, submission: Submission) -> None:
        """Wait for `submission` and for those before it, and take their results."""
        while submission in self._running:
            first = self._running[0]
            first.slot.fence.wait()
            for block in first.recording.downloads:
                block.refresh()
            status = first.recording.status
            if status is not None and status[0]:
                self._fail(first, *status.tolist())
                continue
            for value, staged in first.recording.outputs:
                first.host[value] = copy_out(staged)
            first.host.update(first.device_outputs)
            first.slot.external = {}
            self._running.pop(0)

    def collect_all(self) -> None:
        if self._running:
            self.collect(self._running[-1])

    def prepare(self, runs: Iterable[tuple[Lowering, Host, Collection[Value]]], progress: Progress | None) -> None:
        """Plan and record these runs for both slots, without submitting any. Their plans are never dropped."""
        workspace, device = self.workspace, self.workspace.device
        entries = [self._plan(*run, is_kept=True) for run in runs]
        variants = [variant for entry in entries for variant in variants_of(entry.plan, device).values()]
        pipelines = device.pipelines.prepare(variants, progress)  # held until the recordings hold them
        # Growing moves the memory and so voids every recording. It therefore comes first, for the largest plan first.
        for entry in sorted(entries, key=lambda entry: -sum(entry.plan.placements["arena"].sizes)):
            for slot in workspace.slots:
                workspace.make_room(entry.plan, slot, self._before_moving)
        for entry in entries:
            for slot in workspace.slots:
                if slot.index not in entry.recordings:
                    self._record(entry, slot)
        del pipelines

    def recover(self) -> None:
        """After an interruption at any point: let the device finish, and clear what the abandoned call left there."""
        self.workspace.transfer.abandon()
        self.collect_all()
        self._before_moving()
        self.workspace.clear_fault()

    def close(self) -> None:
        """Returns promptly even if the device is still at work, as it is after Ctrl-C."""
        if all(slot.drain(_CLOSING_SLICES) for slot in self.workspace.slots):
            self._free()
        else:
            threading.Thread(target=self._free, name="vkcore-close", daemon=True).start()

    def _free(self) -> None:
        for slot in self.workspace.slots:
            slot.drain()
        self._running.clear()
        self._plans.clear()
        self.workspace.close()

    def _fail(self, submission: Submission, word: int, value: int) -> None:
        """The fault stays raised until it is cleared here, so the calls queued behind this one fail with it."""
        message, wrote_state = submission.plan.explain_fault(word, value)
        submission.error = Fault(message, wrote_state)
        for later in self._running[1:]:
            later.slot.fence.wait()
            later.error = Fault(f"A call queued before this one failed: {message}", later.plan.writes_state)
        self._running.clear()
        self.workspace.clear_fault()

    def _point_to_tensors(self, plan: Plan, recording: Recording, slot: Slot, host: Host) -> dict[Value, DeviceTensor]:
        """Write the address of each DeviceTensor where the recording reads it. Returns the new ones, for outputs."""
        outputs, memories = {}, {}
        for value, pointer in recording.pointers:
            planned = plan.staged.external[value]
            if not isinstance(tensor := host.get(value), DeviceTensor):
                memory = Allocation(self.workspace.device, planned.storage.size)
                tensor = outputs[value] = DeviceTensor(memory, planned.shape, planned.dtype)
            memories[planned.storage] = tensor._memory
            pointer.view(np.uint64)[...] = tensor._memory.address
        slot.external = memories
        return outputs

    def _plan(self, lowering: Lowering, host: Host, external: Collection[Value], is_kept: bool = False) -> Entry:
        partition, workspace = lowering.partition, self.workspace
        shapes = [host[value].shape for value in partition.inputs if not value.is_scalar]
        # Scalars go by their repr, which tells -0.0 from 0.0 and finds NaN equal to itself.
        key = (lowering, external, *shapes, *[repr(host[value]) for value in partition.scalars])
        if (entry := self._plans.entries.get(key)) is None:
            limit = workspace.device.physical.max_allocation
            plan = Plan(lowering.lower(host, external), workspace.status.storage, limit, workspace.guard)
            entry = self._plans.add(key, plan)
        if is_kept:
            self._plans.keep(key)
        return entry

    def _record(self, entry: Entry, slot: Slot) -> Recording:
        workspace, plan = self.workspace, entry.plan
        workspace.make_room(plan, slot, self._before_moving)
        addresses, status = workspace.addresses(plan, slot), workspace.status.storage
        recording = Recording(plan, workspace.device, addresses, status, slot.blocks, workspace.tables)
        entry.recordings[slot.index] = recording
        self.recordings_made += 1
        return recording

    def _before_moving(self) -> None:
        """Recordings hold addresses, so before memory moves the device must finish, and they must all go."""
        for slot in self.workspace.slots:
            slot.wait()
        self._plans.forget_recordings()
