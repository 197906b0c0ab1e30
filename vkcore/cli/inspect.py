"""`vkcore inspect`."""

from pathlib import Path
from typing import Annotated

import typer

import vkcore
from vkcore.cli.output import print_table, size_text
from vkcore.cli.parameters import Device, MethodName, ProgramPath, check_target, chosen_method, write_text


def inspect(
    path: ProgramPath,
    html: Annotated[Path | None, typer.Option(metavar="PAGE", help="Also write a page that draws the graph.")] = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Call it once at the example's sizes, to measure its device memory.")
    ] = False,
    device: Device = None,
    method: MethodName = None,
) -> None:
    """Show what a .vkp file takes, runs where, and why.

    Of a program with several methods, it shows the first, unless --method names another.
    """
    from vkcore.cli import summary, tensors
    from vkcore.cli.viewer import page
    from vkcore.program import container

    whole = container.read(path)
    program = chosen_method(whole, whole.name if method is None else method)
    if html:
        check_target(html, path)
    memory = [("file", size_text(path.stat().st_size))]
    if measure:
        with vkcore.load(program, device, check=False) as model:
            model(**tensors.read_arguments(program, [], make_up=True))
            memory.append(("on the device, with activations", size_text(model.stats["device_bytes"])))
    sections = [*summary.overview(whole, program.name), *summary.sections(program, memory)]
    if html:
        write_text(html, page.render(path.name, program, sections))
    print(summary.headline(program), end="\n\n")
    for section in sections:
        print_table(*section)
    if html:
        print(f"Wrote {html}.")
