"""Makes an environment with one plugin's wheel, what it declares, pytest, and this environment's torch.

Usage: clean_environment.py NEW_ENVIRONMENT WHEEL_FOLDER PLUGIN_FOLDER
"""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename


def share(name: str, site: Path) -> None:
    """Link an installed distribution, and those that it needs, into `site`."""
    shared = distribution(name)
    tops = {file.parts[0] for file in shared.files or ()} - {"..", "__pycache__"}
    new = [top for top in tops if not (site / top).exists()]
    for top in new:
        (site / top).symlink_to(str(shared.locate_file(top)))
    for needed in map(Requirement, (shared.requires or ()) if new else ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            share(needed.name, site)


def run(*command: object) -> None:
    result = subprocess.run([sys.executable, "-m", *map(str, command)], capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)


def main(home: Path, wheel_folder: Path, plugin: Path) -> None:
    venv.create(home, symlinks=True)
    share("torch", Path(sysconfig.get_path("purelib", "venv", {"base": home})))

    project = tomllib.loads((plugin / "pyproject.toml").read_text())["project"]
    run("build", "--no-isolation", "--wheel", "--outdir", home, plugin)
    wheels = {parse_wheel_filename(path.name)[0]: path for path in (*wheel_folder.glob("*.whl"), *home.glob("*.whl"))}
    # Tied to these files, so that pip never takes a package of the same name from an index.
    constraints = home / "constraints.txt"
    constraints.write_text("".join(f"{name} @ {path.resolve().as_uri()}\n" for name, path in wheels.items()))
    extra = "[test]" if "test" in project.get("optional-dependencies", {}) else ""
    wanted = canonicalize_name(project["name"]) + extra
    run("pip", "--python", home / "bin/python", "install", "--no-compile", "-c", constraints, wanted, "pytest")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
