"""The `vkcore` command. Its modules import NumPy, torch and Vulkan only inside a command, so that it starts fast."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from vkcore.cli import build_shaders, check, compile, devices, extensions, inspect, new_plugin, plugins, profile, run
from vkcore.cli.output import printable
from vkcore.errors import VkcoreError

_COMMANDS: dict[str, extensions.Command] = {
    "compile": compile.compile_model,
    "run": run.run,
    "inspect": inspect.inspect,
    "profile": profile.profile,
    "devices": devices.devices,
    "check": check.check,
    "plugins": plugins.plugins,
    "new-plugin": new_plugin.new_plugin,
    "build-shaders": build_shaders.build_shaders,
}


def main(args: Sequence[str] | None = None) -> None:
    """Run one command and exit: with status 1 for a VkcoreError, and 2 for a mistake in the arguments."""
    args = sys.argv[1:] if args is None else list(args)
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A file or pipe would get a code page, which lacks most letters.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_top)
    wanted = args[0] if args else ""
    if wanted not in _COMMANDS:
        found = {name: extension for name, extension in extensions.installed().items() if name not in _COMMANDS}
        for name in [wanted] if wanted in found else found:
            found[name].add_to(app)
    for name, function in _COMMANDS.items():
        app.command(name)(function)
    try:
        app(args, prog_name="vkcore")
    except VkcoreError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except MemoryError:
        _fail("The host is out of memory.")


def _fail(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(1)


def _show_version(asked: bool) -> None:
    if asked:
        import importlib_metadata

        print(f"vkcore {importlib_metadata.version('vkcore')}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run unmodified PyTorch models on a Vulkan GPU."""
