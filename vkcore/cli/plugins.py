"""`vkcore plugins`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from vkcore.cli import extensions
from vkcore.cli.output import print_table, printable
from vkcore.cli.parameters import Json

if TYPE_CHECKING:
    from vkcore.registry.discovery import Plugin

_NAMES_SHOWN = 4


def plugins(as_json: Json = False) -> None:
    """List the plugins, their state, and what each adds."""
    from vkcore.registry import selection
    from vkcore.registry.discovery import Plugin, normalize

    found = {name: _describe_plugin(plugin) for name, plugin in selection.available().items()}
    for extension in extensions.installed().values():
        for owner in extension.loaders:
            if normalize(owner) not in found:
                import importlib_metadata

                hookless = Plugin(normalize(owner), importlib_metadata.version(owner), [object])
                found[hookless.name] = _describe_plugin(hookless)
            entry = found[normalize(owner)]
            entry["adds"]["commands"].append(extension.name)
            if extension.problem and entry["state"] == "ok":
                entry["problem"] = f"its command {extension.name} is broken: {extension.problem}"
                entry["cure"] = f"Reinstall or uninstall {owner}."
    entries = [found[name] for name in sorted(found)]
    if as_json:
        print(json.dumps(entries, indent=2))
    elif not entries:
        print("No plugin is installed, so every op runs in PyTorch.")
    else:
        rows = [(entry["name"], entry["version"], entry["state"], _summary(entry["adds"])) for entry in entries]
        print_table("Plugins", ("name", "version", "state", "adds"), rows)
        for entry in entries:
            if entry["problem"]:
                print(printable(f"{entry['name']}: {entry['problem']}. {entry['cure']}"))


def _describe_plugin(plugin: Plugin) -> dict[str, Any]:
    from vkcore.records import Decomposition, Ephemeral, HostOp, OpImpl, Pass, Pattern
    from vkcore.registry import selection
    from vkcore.registry.discovery import Contents, normalize

    is_disabled = plugin.name in map(normalize, selection.disabled_by_environment())
    contents = Contents("disabled") if is_disabled else plugin.contents

    def names(kinds: Any, member: str) -> list[Any]:
        return [getattr(record, member) for record in contents.records if isinstance(record, kinds)]

    adds = {
        "ops": names(OpImpl | HostOp, "op"),
        "patterns": names(Pattern, "name"),
        "passes": names(Pass, "name"),
        "decompositions": names(Decomposition, "op"),
        "ephemeral ops": names(Ephemeral, "op"),
        "options": [option for options in names(Pass, "options") for option in options],
        "commands": [],
    }
    features = {f"{plugin.name}:{name}" for name in names(OpImpl | HostOp | Pattern | Pass, "name") if name}
    return {
        "name": plugin.name,
        "version": plugin.version,
        "state": contents.state,
        "problem": contents.problem,
        "cure": f"Uninstall it, or set VKCORE_DISABLE={plugin.name}." if contents.problem else "",
        "adds": {kind: sorted(set(items)) for kind, items in adds.items()},
        "features": sorted(features),
    }


def _summary(adds: dict[str, list[str]]) -> str:
    return "\n".join(
        f"{kind}: {', '.join(items)}" if len(items) <= _NAMES_SHOWN else f"{len(items)} {kind}"
        for kind, items in adds.items()
        if items
    )
