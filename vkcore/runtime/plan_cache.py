"""The plans that a model keeps, with their recordings, within a fixed budget."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

from vkcore.runtime.planning.plan import Plan
from vkcore.runtime.recording import Recording

MAX_PLANS = 256
MAX_STEPS = 32_768  # the dispatches of all those plans together, which is what their memory grows with


@dataclass(eq=False)
class Entry:
    plan: Plan
    recordings: dict[int, Recording] = field(default_factory=dict)  # by the index of the staging slot

    def forget_recordings(self) -> None:
        while self.recordings:
            self.recordings.popitem()[1].close()


class PlanCache:
    """When it is full, a plan chosen at random makes room.

    Dropping the oldest would be worse: a program that cycles through one shape too many would never find a plan.
    """

    def __init__(self) -> None:
        self.entries: dict[Any, Entry] = {}
        self._droppable: dict[Any, int] = {}  # the number of steps of each plan that `keep` has not pinned
        self._random = random.Random(0)

    def add(self, key: Any, plan: Plan) -> Entry:
        droppable = self._droppable
        while droppable and (len(droppable) >= MAX_PLANS or sum(droppable.values()) + len(plan.steps) > MAX_STEPS):
            del droppable[dropped := self._random.choice(list(droppable))]
            self.entries.pop(dropped).forget_recordings()
        entry = self.entries[key] = Entry(plan)
        droppable[key] = len(plan.steps)
        return entry

    def keep(self, key: Any) -> None:
        """Never drop this plan."""
        self._droppable.pop(key, None)

    def forget_recordings(self) -> None:
        for entry in self.entries.values():
            entry.forget_recordings()

    def clear(self) -> None:
        self.forget_recordings()
        self._droppable.clear()
        self.entries.clear()
