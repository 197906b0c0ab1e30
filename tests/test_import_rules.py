"""The import rules of pyproject.toml, which scripts/lint enforces, cover every package and can fail."""

import graphlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

grimp = pytest.importorskip("grimp", reason="import-linter is not installed")
ROOT = Path(__file__).parent.parent
PACKAGES = [ROOT / "vkcore", *sorted(path.parent for path in ROOT.glob("plugins/*/vk_*/__init__.py"))]
NAMES = [package.name for package in PACKAGES]
RULES = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]
LINT = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"


def test_every_package_is_covered():
    contracts = {contract["type"]: contract for contract in RULES["contracts"]}
    assert RULES["root_packages"] == contracts["acyclic_siblings"]["ancestors"] == NAMES
    assert set(NAMES[1:]) <= set(contracts["forbidden"]["forbidden_modules"])


def test_no_circle_runs_through_a_packages_own_module():
    """The linter compares siblings, so it cannot see a circle between an `__init__.py` and a module beside it."""
    graph = grimp.build_graph(*NAMES, cache_dir=None)
    graphlib.TopologicalSorter(
        {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    ).prepare()


@pytest.mark.parametrize(
    ("path", "line", "rule"),
    [
        ("vkcore/program/dtypes.py", "if TYPE_CHECKING: from vkcore.program.graph import Node", "No circle"),
        ("vk_rope/kernel.py", "def late(): import vk_rope.rewrite", "No circle"),
        ("vkcore/compiler/partitioner.py", "import vkcore.runtime.arguments", "Imports point one way"),
        ("vkcore/runtime/model.py", "import vkcore.runtime.vulkan.binding", "Only vkcore.runtime.vulkan"),
        ("vk_aten/views.py", "import vkcore.runtime.vulkan.binding", "Only vkcore.runtime.vulkan"),
        ("vkcore/compiler/canonical.py", "import vk_rope", "The core imports no plugin"),
        ("vkcore/compiler/canonical.py", "from transformers.models import llama", "The core imports no plugin"),
    ],
)
def test_a_planted_import_breaks_its_rule(tmp_path, path, line, rule):
    for package in PACKAGES:
        shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("shaders", "__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with open(tmp_path / path, "a", encoding="utf-8") as file:
        file.write(f"\n{line}\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"}
    done = subprocess.run([sys.executable, "-c", LINT], cwd=tmp_path, env=environment, capture_output=True, text=True)
    broken = [text for text in done.stdout.splitlines() if text.endswith("BROKEN")]
    assert done.returncode == 1 and any(text.startswith(rule) for text in broken), done.stdout + done.stderr
