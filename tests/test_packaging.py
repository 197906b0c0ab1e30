import email
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

build = pytest.importorskip("hatchling.build", reason="scripts/setup installs the build backend")

ROOT = Path(__file__).parent.parent
PROJECTS = [ROOT, *sorted(path.parent for path in ROOT.glob("*/vk-*/pyproject.toml"))]


@pytest.mark.parametrize("project", PROJECTS, ids=["vkcore", *(project.name for project in PROJECTS[1:])])
def test_sdist_builds_a_whole_wheel(project, tmp_path, monkeypatch):
    package = project / tomllib.loads((project / "pyproject.toml").read_text())["project"]["name"].replace("-", "_")
    monkeypatch.chdir(project)
    sdist = build.build_sdist(str(tmp_path))
    with tarfile.open(tmp_path / sdist) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path / sdist.removesuffix(".tar.gz"))
    with zipfile.ZipFile(tmp_path / build.build_wheel(str(tmp_path))) as wheel:
        names = set(wheel.namelist())
        (record,) = {name.partition("/")[0] for name in names} - {package.name}
        metadata = email.message_from_bytes(wheel.read(f"{record}/METADATA"))
        assert wheel.read(f"{record}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()

    sources = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {path.relative_to(project).as_posix() for path in [*sources, package / "py.typed"]} <= names
    if project == ROOT:
        assert {f"vkcore/shaders/{path.name}" for path in (ROOT / "shaders").iterdir()} <= names
    assert metadata["License-Expression"] == "MIT" and metadata.get_payload().strip()
    always = [line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    assert not [line for line in always if line.startswith(("torch", "vkcore[compile]"))]
