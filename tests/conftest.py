import re
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.export import Dim

import vkcore
from vkcore.testing import isolated_registry

# The fusing plugins are left out, so that these tests fail only for faults of the core.
PLUGINS = ("vk-aten", "vk-prepack", "vk-asserts", "vk-symint")


class Tally(nn.Module):
    """Weights, a dynamic size that two inputs share, an index that can be wrong, and a buffer."""

    def __init__(self):
        super().__init__()
        self.table, self.project = nn.Embedding(10, 8), nn.Linear(8, 8)
        self.register_buffer("total", torch.ones(8))

    def forward(self, ids, scale):
        rows = self.project(self.table(ids)) * scale
        self.total += rows.sum(0)
        return rows + self.total

    @staticmethod
    def inputs(count=3):
        return torch.randint(10, (count,)), torch.randn(count, 1)


@pytest.fixture(scope="session")
def _tally():
    torch.manual_seed(0)
    module, count = Tally().requires_grad_(False), Dim("count", min=1, max=64)
    with isolated_registry(*PLUGINS):
        return module, vkcore.compile(module, Tally.inputs(), dynamic_shapes=({0: count}, {0: count}), fallback=False)


@pytest.fixture
def eager(_tally):
    module = Tally().requires_grad_(False)
    module.load_state_dict(_tally[0].state_dict())
    return module


@pytest.fixture
def program(_tally):
    return _tally[1]


@pytest.fixture
def model(program):
    with vkcore.load(program) as loaded:
        yield loaded


@pytest.fixture
def saved(program, tmp_path):
    program.save(path := tmp_path / "tally.vkp")
    return path


@pytest.fixture
def basic_plugins():
    with isolated_registry(*PLUGINS):
        yield


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, and returns what it prints. `IDS, SCALE` are inputs for the saved program."""

    def run(source, *args, env=None, status=0):
        prelude = "import os, sys, numpy as np, vkcore\nIDS, SCALE = np.array([1, 2]), np.ones((2, 1), np.float32)\n"
        (script := tmp_path / "script.py").write_text(prelude + textwrap.dedent(source))
        done = subprocess.run([sys.executable, script, *args], env=env, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, done.stdout + done.stderr
        return re.sub(r"Validation Layer Info.*\n", "", done.stdout)  # the layer's banner, if it is on

    return run


@pytest.fixture
def install(tmp_path):
    """Writes a distribution into tmp_path/site as pip would, from its package's source and its entry points."""

    def write(name, source, entry_points, requires=("vkcore",)):
        site, module = tmp_path / "site", name.replace("-", "_")
        (site / module).mkdir(parents=True, exist_ok=True)
        if source is not None:
            (site / module / "__init__.py").write_text(source)
        record = site / f"{module}-1.0.dist-info"
        record.mkdir()
        lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0", *(f"Requires-Dist: {r}" for r in requires)]
        (record / "METADATA").write_text("\n".join(lines) + "\n")
        (record / "entry_points.txt").write_text(entry_points)
        return site / module

    return write
