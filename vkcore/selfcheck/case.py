"""The file of one case: a program, its inputs, and a sample of eager PyTorch's results, in a compressed `.npz`."""

from __future__ import annotations

import json
import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from vkcore.errors import VkcoreError, first_line
from vkcore.files import atomic_write
from vkcore.program import container
from vkcore.program.dtypes import NAMES, NUMPY
from vkcore.program.program import Program

VERSION = 1
MEASURES = ("bandwidth", "flops")
# Data that repeats after one of these many elements is stored once. They are primes, so no tile's size divides them.
PERIODS = (211, 223, 227, 229, 233, 239, 241, 251, 257, 263, 269, 271, 277, 281, 283, 293)
_SAMPLE, _ENDS, _STEP = 1024, 64, 2_654_435_761  # The step is a prime, so the places that it visits do not repeat.


@dataclass(frozen=True)
class Header:
    inputs: list[tuple[str, list[int]]]  # the dtype and shape of each
    outputs: list[tuple[str, list[int]]]
    needs: list[str]  # the plugins that run the program
    tolerance: float
    feature: str  # the feature of its plugin that puts its kernels to use, or "" if there is no single one
    measures: str  # one of MEASURES, or ""

    @property
    def input_size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.inputs)


@dataclass(frozen=True)
class Case:
    header: Header
    program: Program
    inputs: list[np.ndarray]
    expected: list[np.ndarray]  # `sample` of each output


def describe(arrays: Sequence[np.ndarray]) -> list[tuple[str, list[int]]]:
    return [(NAMES[array.dtype], list(array.shape)) for array in arrays]


def sample(array: np.ndarray) -> np.ndarray:
    """All of a small array. Of a large one, both ends, where ragged tiles go wrong, and elements from all over."""
    flat = array.reshape(-1)
    if flat.size > _SAMPLE:
        spread = np.arange(1, 1 + _SAMPLE - 2 * _ENDS, dtype=np.int64) * _STEP % flat.size
        flat = np.concatenate([flat[:_ENDS], flat[spread], flat[-_ENDS:]])
    return flat if flat.dtype.isbuiltin == 1 else flat.astype(np.float32)  # An .npz cannot hold bfloat16.


def _pattern(array: np.ndarray) -> np.ndarray:
    """The bytes that give `array` when they are repeated."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    for length in (period * array.itemsize for period in PERIODS):
        if (
            np.array_equal(content[:64], content[length : length + 64])
            and (content[length:] == content[:-length]).all()
        ):
            return content[:length]
    return content


def write(path: Path, case: Case) -> None:
    arrays = {
        "header": np.frombuffer(json.dumps({"version": VERSION, **asdict(case.header)}).encode(), np.uint8),
        "program": np.frombuffer(container.to_bytes(case.program), np.uint8),
        **{f"input{number}": _pattern(array) for number, array in enumerate(case.inputs)},
        **{f"output{number}": array for number, array in enumerate(case.expected)},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def _member(path: Path, name: str) -> np.ndarray:
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> VkcoreError:
    return VkcoreError(f"{path.name} is damaged: {first_line(error)}. Install its plugin again.")


def read_header(path: Path) -> Header:
    content = _member(path, "header").tobytes()
    try:
        fields = json.loads(content)
        if (version := fields["version"]) > VERSION:
            raise VkcoreError(f"{path.name} has version {version}; this vkcore reads up to {VERSION}. Upgrade vkcore.")
        return Header(**{name: fields[name] for name in Header.__annotations__})
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from error


def read(path: Path) -> Case:
    header, inputs = read_header(path), []
    for number, (dtype, shape) in enumerate(header.inputs):
        pattern, count = _member(path, f"input{number}").view(NUMPY[dtype]), math.prod(shape)
        inputs.append(np.tile(pattern, -(-count // max(pattern.size, 1)))[:count].reshape(shape))
    program = container.from_bytes(_member(path, "program").tobytes(), path.name)
    return Case(header, program, inputs, [_member(path, f"output{number}") for number in range(len(header.outputs))])
