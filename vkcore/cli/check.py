"""`vkcore check`."""

from __future__ import annotations

import dataclasses
import json
import textwrap
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

import typer

from vkcore.cli.output import printable, size_text
from vkcore.cli.parameters import Device, Json
from vkcore.errors import VkcoreError

if TYPE_CHECKING:
    from vkcore.selfcheck.suite import Outcome

_WIDTH = 120


def check(device: Device = None, as_json: Json = False) -> None:
    """Test the kernels on this device, and print a report to paste into a bug report.

    It needs no PyTorch. For each failure it names the switch that avoids it, and it then exits with status 1.
    """
    from vkcore.runtime.vulkan.physical import choose_device
    from vkcore.selfcheck.suite import Suite, combined_switches
    from vkcore.selfcheck.system import describe_system

    start, chosen = time.monotonic(), choose_device(device)
    suite = Suite(chosen.index)
    if not suite.outcomes:
        raise VkcoreError("No installed plugin has any cases, so there is nothing to check. Install or upgrade some.")
    system = describe_system(chosen)
    if not as_json:
        _print_system(system)
    width = max(len(_name(outcome)) for outcome in suite.outcomes)
    for outcome in suite.run():
        if not as_json:
            _print_outcome(outcome, width)
    suite.find_switches()
    switches, seconds = combined_switches(suite.outcomes), time.monotonic() - start
    if as_json:
        cases = [dataclasses.asdict(outcome) for outcome in suite.outcomes]
        print(json.dumps(system | {"cases": cases, "switches": switches, "seconds": seconds}, indent=2))
    else:
        _print_summary(suite.outcomes, switches, seconds)
    if any(outcome.status == "fail" for outcome in suite.outcomes):
        raise typer.Exit(1)


def _line(start: str, text: str) -> None:
    lines = textwrap.wrap(text, max(_WIDTH - len(start), 40), break_long_words=False, break_on_hyphens=False)
    print(printable(start + f"\n{' ' * len(start)}".join(lines)).rstrip(), flush=True)


def _name(outcome: Outcome) -> str:
    return f"{outcome.plugin}/{outcome.case}"


def _print_system(system: dict[str, Any]) -> None:
    device = system["device"]
    rows = {
        "vkcore": f"{system['vkcore']}, Python {system['python']}, NumPy {system['numpy']}",
        "plugins": " ".join(f"{name}=={version}" for name, version in system["plugins"].items()),
        "OS": system["os"],
        "device": f"{device['name']}, {device['kind']}, {size_text(device['memory_bytes'])}",
        "driver": f"{device['driver']}, Vulkan {device['api_version']}",
        "features": " ".join(f"{name}={value}" for name, value in system["features"].items()),
        "switches": " ".join(f"{name}={value}" for name, value in system["environment"].items()) or "none",
    }
    for label, text in rows.items():
        _line(f"{label:10}", text)
    print()


def _print_outcome(outcome: Outcome, width: int) -> None:
    status = "FAIL" if outcome.status == "fail" else outcome.status
    error = "" if outcome.error is None else f"error {outcome.error:.0e} of {outcome.tolerance:.0e}"
    _line(f"{status}  {_name(outcome):{width}}  {error:20}  ", ", ".join(outcome.shaders) or outcome.problem)
    if outcome.shaders and outcome.problem:
        _line(" " * 6, outcome.problem)


def _print_summary(outcomes: list[Outcome], switches: list[str], seconds: float) -> None:
    print()
    for outcome in outcomes:
        if outcome.gb_per_s:
            _line(f"{outcome.gb_per_s:10,.1f} GB/s     ", _name(outcome))
        if outcome.tflops:
            _line(f"{outcome.tflops:10.3g} TFLOP/s  ", _name(outcome))
    for outcome in outcomes:
        if outcome.status == "fail":
            _line("", f"{_name(outcome)} {_advice(outcome)}")
    counts = Counter(outcome.status for outcome in outcomes)
    print(f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped, in {seconds:.0f} s.")
    if switches:
        _line("To avoid the failures, set: ", " ".join(switches))


def _advice(outcome: Outcome) -> str:
    if outcome.switch.startswith("VKCORE_DISABLE"):
        return f"fails whatever is hidden. Compile models with {outcome.switch}, which takes its ops away."
    if outcome.switch:
        return f"passes with {outcome.switch}."
    if outcome.tolerance is None:
        return "could not be read."
    return "passed when it ran again, so the fault comes and goes, and no switch was looked for."
