import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from vkcore.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def refusal(self):
        assert self.status == 1 and self.err.startswith("error: ") and self.err.count("\n") == 1, self
        return self.err


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, args)))
        return Result(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter that also sees what is in ./site."""

    def run(*args, **variables):
        path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path} | variables
        done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, env=environment)
        return Result(done.returncode, done.stdout, done.stderr)

    return run
