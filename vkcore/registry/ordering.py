"""The order of passes."""

from vkcore.errors import VkcoreError
from vkcore.records import PHASES, Pass


def order_passes(passes: list[tuple[str, Pass]]) -> list[tuple[str, Pass]]:
    """Sort (plugin, pass) pairs by phase, then by `before` and `after`, then by name."""
    by_name: dict[str, tuple[str, Pass]] = {}
    for plugin, item in passes:
        if item.phase not in PHASES:
            raise VkcoreError(f"Pass {item.name} of {plugin} has phase {item.phase!r}; use one of {PHASES}.")
        if item.name in by_name:
            raise VkcoreError(f"{by_name[item.name][0]} and {plugin} both add a pass {item.name}. Disable one.")
        by_name[item.name] = plugin, item
    waits = {name: set(item.after) & set(by_name) for name, (_, item) in by_name.items()}
    for name, (_, item) in by_name.items():
        for later in set(item.before) & set(by_name):
            waits[later].add(name)
    ordered = []
    for phase in PHASES:
        left = {name for name, (_, item) in by_name.items() if item.phase == phase}
        while left:
            ready = [name for name in left if not waits[name] & set(waits)]
            if not ready:
                stuck = sorted(left.union(*(waits[name] & set(waits) for name in left)))
                names = ", ".join(f"{name} ({by_name[name][0]})" for name in stuck)
                raise VkcoreError(f"The order of these passes has a cycle: {names}. Disable one of their plugins.")
            first = min(ready)
            ordered.append(by_name[first])
            left.remove(first)
            del waits[first]
    return ordered
