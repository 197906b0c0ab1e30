"""Whatever a release offered is still there: names, parameters, commands, flags, options and features.

surface.json lists them. Before a release, run this file as a script to add what is new. Never remove an entry.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from pathlib import Path

import pytest

from vkcore import cli
from vkcore.kernel.glsl import LIBRARY

LISTING = Path(__file__).with_name("surface.json")
MODULES = ["vkcore", "vkcore.plugin", "vkcore.testing", "vk_linear4bit", "vk_gguf"]
OTHER_NAMES = ["vk_llm.decoder.ContextFull", "vk_llm.decoder.Decoder", "vk_llm.export.compile_decoder"]
OTHER_NAMES += ["vk_llm.sampling.GREEDY", "vk_llm.sampling.Sampling", "vkcore.program.report.Report"]
OTHER_NAMES += ["vk_llm.abilities.Abilities", "vk_llm.lora.apply_adapter", "vk_llm.skeleton.Skeleton"]
# Only vkcore makes these, so their constructors are no part of the surface.
HANDED_OUT = {"Call", "Departure", "Match", "Model", "PassContext", "Program", "Report"}


def parameters(function):
    """Each as `name` or `name=default`, behind `*` if it can be passed only by name, as `*args` is."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception class has no signature
        return []
    marks = {"KEYWORD_ONLY": "*, ", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    defaults = {item: sorted(item.default) if isinstance(item.default, frozenset) else item.default for item in found}
    return [
        marks.get(item.kind.name, "") + item.name + ("" if default is item.empty else f"={default!r}")
        for item, default in defaults.items()
    ]


def python_names():
    names = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    for path in names + OTHER_NAMES:
        module, _, name = path.rpartition(".")
        item = getattr(importlib.import_module(module), name)
        is_called = inspect.isfunction(item) or (inspect.isclass(item) and name not in HANDED_OUT)
        yield path, parameters(item) if is_called else []
        if inspect.isclass(item) and not issubclass(item, Exception):
            fields = [field.name for field in dataclasses.fields(item)] if dataclasses.is_dataclass(item) else []
            for member in {
                *(member for base in item.__mro__ if "vk" in base.__module__ for member in vars(base)),
                *fields,
            }:
                if not member.startswith("_") or member in ("__call__", "__enter__", "__getitem__", "__contains__"):
                    found = getattr(item, member, None)
                    yield f"{path}.{member}", parameters(found) if inspect.isfunction(found) else []


def printed(*args):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        cli.main(args)
    return output.getvalue()


def commands():
    for name in re.findall(r"^  ([a-z][\w-]+)  ", printed("--help").partition("Commands:")[2], re.MULTILINE):
        yield f"command {name}", []
        for flags in re.findall(r"^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)", printed(name, "--help"), re.MULTILINE):
            yield from ((f"command {name} {flag}", []) for flag in re.findall(r"-[\w-]+", flags))


def plugins():
    for plugin in json.loads(printed("plugins", "--json")):
        yield from ((f"feature {feature}", []) for feature in plugin["features"])
        yield from ((f"option {option}", []) for option in plugin["adds"]["options"])
        yield from ((f"op {op}", []) for op in plugin["adds"]["ops"] if not op.startswith("aten."))


def glsl_names():
    for path in LIBRARY.glob("*.glsl"):
        names = re.findall(r"^(?:#define |\w+ (?=\w+\())(\w+)", path.read_text("utf-8"), re.MULTILINE)
        yield from ((f"glsl {path.name} {name}", []) for name in names if not re.match(r"(?i)vk_|\w+_GLSL", name))


def surface():
    return dict(sorted([*python_names(), *commands(), *plugins(), *glsl_names()]))


def still_accepts(old, new):
    """Whether every call that the `old` parameters took is taken by the `new`, with the same meaning."""
    positional = [[item for item in side if not item.startswith("*")] for side in (old, new)]
    added = [item for item in new if item not in old]
    is_optional = all("=" in item or re.match(r"\*\*?\w", item) for item in added)
    return positional[1][: len(positional[0])] == positional[0] and set(old) <= set(new) and is_optional


def test_nothing_was_dropped_or_changed():
    released, present = json.loads(LISTING.read_text("utf-8")), surface()
    assert [name for name in released if name not in present] == []
    assert {name: present[name] for name, old in released.items() if not still_accepts(old, present[name])} == {}


@pytest.mark.parametrize("new", [["y", "x"], ["x"], ["x", "y", "z"], ["x", "y=1", "*, k=3"], ["x", "*, y", "*, k=2"]])
def test_a_changed_signature_is_seen(new):
    assert still_accepts(["x", "y", "*, k=2"], ["x", "y", "z=0", "*, k=2", "*, more=None"])
    assert not still_accepts(["x", "y", "*, k=2"], new)


if __name__ == "__main__":
    entries = surface() | (json.loads(LISTING.read_text("utf-8")) if LISTING.exists() else {})
    lines = [f"{json.dumps(name)}: {json.dumps(item)}" for name, item in sorted(entries.items())]
    LISTING.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
