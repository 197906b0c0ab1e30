"""`vkcore profile`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import vkcore
from vkcore.cli.output import print_table, size_text
from vkcore.cli.parameters import Device, Inputs, Json, MethodName, ProgramPath, check_target, chosen_method, write_text

if TYPE_CHECKING:
    from vkcore.runtime.profiling import Timing

_COSTS = (">us", ">share", ">moved", ">GB/s")


def profile(
    path: ProgramPath,
    inputs: Inputs = None,
    dispatches: Annotated[bool, typer.Option("--dispatches", help="List every dispatch too.")] = False,
    trace: Annotated[Path | None, typer.Option(help="Write a JSON trace that Perfetto opens.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Each time is the median of this many calls.")] = 10,
    device: Device = None,
    as_json: Json = False,
    method: MethodName = None,
) -> None:
    """Time each dispatch on the GPU, and sum by op.

    Inputs that are not given are made up, at the sizes of the example.
    """
    from vkcore.cli import tensors
    from vkcore.program import container
    from vkcore.runtime import profiling

    program = chosen_method(container.read(path), method)
    if trace:
        check_target(trace, path, *tensors.files_in(inputs or []))
    arguments = tensors.read_arguments(program, inputs or [], make_up=True)
    with vkcore.load(program, device, check=False) as model:
        timings = profiling.profile(model, (), arguments, repeats)
    if trace:
        write_text(trace, json.dumps(_trace(path.name, timings)))
    if as_json:
        print(json.dumps([_fields(timing) for timing in timings], indent=2))
        return
    total = sum(timing.microseconds for timing in timings)
    if dispatches:
        rows = [(one.op, one.shader, one.scope, one.groups, *_costs([one], total)) for one in timings]
        print_table("Dispatches", ("op", "shader", "module", ">groups", *_COSTS), rows)
    by_op: dict[str, list[Timing]] = {}
    for timing in timings:
        by_op.setdefault(timing.op, []).append(timing)
    slowest_first = sorted(by_op.items(), key=lambda item: -sum(timing.microseconds for timing in item[1]))
    sums = [(op, len(group), *_costs(group, total)) for op, group in [*slowest_first, ("total", timings)]]
    print_table("GPU time by op", ("op", ">dispatches", *_COSTS), sums)
    print("Each dispatch runs alone here. GB/s counts the whole of each tensor that it declares.")
    if trace:
        print(f"Wrote {trace}: open it at https://ui.perfetto.dev.")


def _speed(size: int, microseconds: float) -> float:
    return size / microseconds / 1000 if microseconds else 0.0


def _costs(timings: list[Timing], total: float) -> tuple[str, ...]:
    time, size = sum(timing.microseconds for timing in timings), sum(timing.bytes for timing in timings)
    return f"{time:,.1f}", f"{time / (total or 1):.1%}", size_text(size), f"{_speed(size, time):,.2f}"


def _fields(timing: Timing) -> dict[str, Any]:
    return dataclasses.asdict(timing) | {"gb_per_s": _speed(timing.bytes, timing.microseconds)}


def _trace(name: str, timings: list[Timing]) -> dict[str, Any]:
    """The timings in Chrome's trace format, with each dispatch starting where the last one ended."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "args": {"name": name}},
        {"ph": "M", "name": "thread_name", "args": {"name": "GPU"}},
    ]
    start = 0
    for timing in timings:
        # Perfetto counts whole nanoseconds. Rounding to them here keeps neighbouring slices from overlapping.
        length = round(timing.microseconds * 1000)
        span = {"ts": start / 1000, "dur": max(length - 1, 0) / 1000}
        events.append({"ph": "X", "name": timing.op, "cat": timing.shader, **span, "args": _fields(timing)})
        start += length
    return {"traceEvents": [event | {"pid": 1, "tid": 1} for event in events], "displayTimeUnit": "ns"}
