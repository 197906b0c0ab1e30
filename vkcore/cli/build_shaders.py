"""`vkcore build-shaders`."""

from pathlib import Path
from typing import Annotated

import typer

from vkcore.errors import VkcoreError


def build_shaders(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A .comp file, or a folder to search.")] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Build those that are up to date too.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Build nothing, and fail if any is out of date.")] = False,
) -> None:
    """Compile changed .comp shaders to SPIR-V, with glslc."""
    from vkcore.kernel import glsl

    sources = glsl.find_sources(path)
    if not sources:
        raise VkcoreError(f"There is no .comp file at {path}. Give a plugin's folder.")
    stale = [source for source in sources if (force and not check) or not glsl.is_current(source)]
    if check and stale:
        raise VkcoreError(f"Out of date: {', '.join(map(str, stale))}. Run `vkcore build-shaders`.")
    failures: dict[str, None] = {}
    for source in stale:
        try:
            glsl.build(source)
            print(f"Built {source.with_suffix('.spv')}")
        except VkcoreError as error:
            failures[str(error)] = None
    if failures:
        raise VkcoreError("\n".join(["Not every shader was built.", *failures]))
    if not stale:
        print(f"Up to date: {len(sources)} of {len(sources)} shaders.")
