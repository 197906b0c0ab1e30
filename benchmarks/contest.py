"""Times vkcore and a peer on the networks of `networks.py`.

Every contender prepares in a process of its own, all at once. Then they are timed in turn.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from networks import build, results_of

TOLERANCE = 1e-2  # of the largest value that eager PyTorch gives in fp32
Run = Callable[[], Any]
# Prepares a network at a batch size. It gives a call to time, and one that makes a closing remark.
Contender = Callable[[str, int, argparse.Namespace], tuple[Run, Callable[[], str]]]


class Row(NamedTuple):
    batch: int
    peer: Contender


def compile_with_reference(name: str, batch: int) -> tuple[Any, dict[str, np.ndarray], list[np.ndarray]]:
    """The program, its inputs, and eager's results in float32, which come from CUDA where there is one."""
    import torch

    import vkcore

    module, inputs = build(name, batch)
    program = vkcore.compile(module, (), inputs, precision="fp16", fallback=False)
    device, torch.backends.cudnn.allow_tf32 = "cuda" if torch.cuda.is_available() else "cpu", False
    output = module.to(device)(**{key: x.to(device) for key, x in inputs.items()})
    return program, {key: x.numpy() for key, x in inputs.items()}, [x.cpu().numpy() for x in results_of(output)]


def kept(name: str, batch: int, folder: Path) -> tuple[Path, dict[str, np.ndarray], list[np.ndarray]]:
    """The same from files in `folder`, which are made if they are missing."""
    program, inputs, results = (folder / f"{name}-{batch}{end}" for end in (".vkp", ".npz", "-results.npz"))
    if not results.exists():
        folder.mkdir(parents=True, exist_ok=True)
        compiled, arrays, expected = compile_with_reference(name, batch)
        compiled.save(program)
        np.savez(inputs, **arrays)
        np.savez(results, *expected)
    return program, dict(np.load(inputs)), list(np.load(results).values())


def with_vkcore(name: str, batch: int, options: argparse.Namespace) -> tuple[Run, Callable[[], str]]:
    import vkcore

    program, arrays, expected = kept(name, batch, options.keep) if options.keep else compile_with_reference(name, batch)
    model = vkcore.load(program, check=False)

    def remark() -> str:
        pairs = zip(results_of(model(**arrays)), expected, strict=True)
        error = np.max([np.abs(actual - want).max() / np.abs(want).max() for actual, want in pairs])
        if not error <= TOLERANCE:
            raise ValueError(f"it differs from eager by {error:.1e} of the largest value")
        tensors = {key: model.to_device(array) for key, array in arrays.items()}
        model.on_device(**tensors)  # The first such call is planned anew.
        on_device = median_milliseconds(lambda: model.on_device(**tensors), options.seconds / 2)
        text = f"{on_device:.2f} ms without copies, error {error:.1e}"
        return "\n".join([text, *profile_lines(model, arrays)]) if options.profile else text

    return lambda: model(**arrays), remark


def profile_lines(model: Any, arrays: dict[str, np.ndarray]) -> Iterator[str]:
    """The time by op, and then by shape: dispatches with the same shader, size and traffic share a line."""
    from vkcore.runtime.profiling import profile

    timings = profile(model, (), arrays, repeats=5)
    by_op: dict[str, list[Any]] = {}
    by_shape: dict[str, list[Any]] = {}
    for item in timings:
        op = f"{item.op.removeprefix('aten.').removesuffix('.default')} ({item.shader})"
        by_op.setdefault(op, []).append(item)
        by_shape.setdefault(f"{item.groups:6} groups {item.bytes >> 10:7} KiB {op}", []).append(item)
    yield f"  {len(timings)} dispatches, {sum(item.microseconds for item in timings):.0f} us with a barrier after each"
    for table in (by_op, by_shape):
        totals = {label: sum(item.microseconds for item in items) for label, items in table.items()}
        for label in sorted(totals, key=totals.__getitem__, reverse=True):
            count, example = len(table[label]), f" as in {table[label][0].scope}" if table is by_shape else ""
            yield f"  {totals[label]:7.0f} us = {count:3} x {totals[label] / count:7.1f} {label}{example}"
        yield ""


def median_milliseconds(run: Run, seconds: float) -> float:
    """The first half of the time lets the clocks rise."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[len(times) // 2 :])


def contend(contender: Contender, name: str, batch: int, options: argparse.Namespace, parent: Connection) -> None:
    """Sends None when ready and, once told to go, the time and a remark. A failure is sent as text."""
    try:
        run, remark = contender(name, batch, options)
        run()
        parent.send(None)
        parent.recv()
        parent.send((median_milliseconds(run, options.seconds), remark()))
    except Exception as error:
        parent.send(f"{type(error).__name__}: {error}")


def answer(child: Connection, deadline: float) -> Any:
    try:
        return child.recv() if child.poll(max(0.0, deadline - time.monotonic())) else "it took too long"
    except (EOFError, OSError):
        return "its process died"


def parse(description: str, rows: dict[str, Row]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(rows), help=", ".join(rows))
    parser.add_argument("--profile", action="store_true", help="print the GPU time of vkcore's dispatches")
    parser.add_argument("--no-peers", action="store_true", help="time vkcore alone")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the compiled models, or has them already")
    parser.add_argument("--prepare", action="store_true", help="fill that folder and the pipeline cache; time nothing")
    parser.add_argument("--seconds", type=float, default=0.6, help="how long to time each contender")
    parser.add_argument("--timeout", type=float, default=600, help="seconds allowed for preparing, and for each timing")
    options = parser.parse_args()
    if unknown := set(options.models) - set(rows):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    if options.prepare and not options.keep:
        parser.error("--prepare needs --keep")
    return options


def main(description: str, rows: dict[str, Row]) -> int:
    options, context, children = parse(description, rows), multiprocessing.get_context("spawn"), {}
    for name in options.models:
        batch, peer = rows[name]
        for contender in (with_vkcore,) if options.no_peers or options.prepare else (with_vkcore, peer):
            ours, theirs = context.Pipe()
            process = context.Process(target=contend, args=(contender, name, batch, options, theirs), daemon=True)
            process.start()
            theirs.close()
            children[name, contender] = process, ours
    deadline = time.monotonic() + options.timeout
    results = {key: answer(child, deadline) for key, (_, child) in children.items()}
    for key, (process, _) in children.items():
        if results[key] is not None:
            process.kill()  # so that it cannot disturb the others

    for key, (process, child) in children.items():
        if results[key] is None and not options.prepare:
            child.send(None)
            results[key] = answer(child, time.monotonic() + options.timeout)
        process.kill()
        process.join()
        (name, contender), result = key, results[key]
        if isinstance(result, str):
            line = f"failed: {result}"
        else:
            line = "{:8.2f} ms  {}".format(*result) if result else "prepared"
        print(f"{name:14} {contender.__name__.removeprefix('with_'):11}{line}", flush=True)
    for name in options.models:
        own, peer = results[name, with_vkcore], results.get((name, rows[name].peer))
        if isinstance(own, tuple) and isinstance(peer, tuple):
            print(f"{name}: vkcore takes {own[0] / peer[0]:.2f}x its peer's time ({peer[0] / own[0]:.2f}x as fast)")
    return any(isinstance(result, str) for result in results.values())
