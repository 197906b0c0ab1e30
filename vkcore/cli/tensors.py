"""A program's inputs and outputs by name, and the files that hold them."""

import ast
import dataclasses
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError, first_line
from vkcore.files import atomic_write
from vkcore.program.dtypes import FLOATS, NUMPY
from vkcore.program.graph import Dim, Value
from vkcore.program.program import Program
from vkcore.program.signature import Tree
from vkcore.runtime.arguments import assemble

SUFFIXES = (".npy", ".npz", ".safetensors")
_SAFETENSORS_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


def _leaf_names(tree: Tree, path: tuple[Any, ...] = ()) -> Iterator[str]:
    if tree.kind == "leaf":
        yield ".".join(map(str, path))
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from _leaf_names(child, (*path, key))


def _by_name(tree: Tree, values: list[Value], root: tuple[str, ...] = ()) -> dict[str, Value]:
    named: dict[str, Value] = {}
    for name, value in zip(_leaf_names(tree, root), values, strict=True):
        while name in named:
            name += "_"
        named[name] = value
    return named


def named_inputs(program: Program) -> dict[str, Value]:
    """The program's inputs by name. Nested ones are named by their path, such as `batch.ids` or `images.0`."""
    return _by_name(program.signature.parameters, program.graph.inputs)


def named_outputs(program: Program) -> dict[str, Value]:
    results = program.signature.results
    return _by_name(results, program.graph.outputs, () if results.keys else ("output",))


def with_flat_results(program: Program) -> Program:
    """The same program, but returning its results as one flat tuple."""
    results = Tree("tuple", (Tree("leaf"),) * len(program.graph.outputs))
    return dataclasses.replace(program, signature=dataclasses.replace(program.signature, results=results))


def files_in(sources: Sequence[str]) -> list[str]:
    """Every path that these command-line inputs could mean."""
    return [*sources, *(source.partition("=")[2] for source in sources)]


def read_arguments(program: Program, sources: Sequence[str], *, make_up: bool = False) -> dict[str, Any]:
    """Keyword arguments for the model. With `make_up`, inputs that are not given get the example's sizes."""
    inputs = named_inputs(program)
    given: dict[str, Any] = {}
    unnamed = []
    for source in sources:
        name, equals, rest = source.partition("=")
        is_named = bool(equals) and (name in inputs or not Path(source).exists())
        items = [(name, _read_named(name, rest, inputs.get(name)))] if is_named else _read_file(Path(source))
        for key, content in items:
            if key is None:
                unnamed.append(content)
            elif key not in inputs or key in given:
                fault = "is given twice" if key in given else "is not an input"
                raise VkcoreError(f"{key!r} (from {source}) {fault}. The inputs are: {', '.join(inputs) or 'none'}.")
            else:
                given[key] = content
    left = [name for name in inputs if name not in given]
    if len(unnamed) > len(left):
        raise VkcoreError(f"Too many inputs were given. The model takes: {', '.join(inputs) or 'none'}.")
    given |= zip(left, unnamed, strict=False)
    if (missing := left[len(unnamed) :]) and not make_up:
        raise VkcoreError(f"No input was given for {', '.join(missing)}. `vkcore inspect` shows the signature.")
    given |= {name: _made_up(name, inputs[name]) for name in missing}
    leaves = [
        given[name].item() if value.is_scalar and np.ndim(given[name]) == 0 else given[name]
        for name, value in inputs.items()
    ]
    return assemble(program.signature.parameters, iter(leaves))


def _read_named(name: str, text: str, value: Value | None) -> np.ndarray:
    if text.lower().endswith(SUFFIXES):
        arrays = dict(enumerate(array for _, array in _read_file(Path(text))))
        if len(arrays) != 1:
            raise VkcoreError(f"{text} holds {len(arrays)} arrays, so it cannot be one input. Give it without {name}=.")
        return arrays[0]
    try:
        numbers = np.array(ast.literal_eval(text))
        if value is None:
            return numbers
        dtype = np.dtype(value.dtype) if value.is_scalar else NUMPY[value.dtype]
        converted = numbers.astype(dtype)
        if numbers.dtype.kind not in "biuf" or (dtype.kind in "biu" and not np.array_equal(converted, numbers)):
            raise ValueError
    except (ValueError, TypeError, SyntaxError, OverflowError) as error:
        kind = f"{value.dtype} " if value else ""
        raise VkcoreError(f"{name}= takes a .npy file, or {kind}numbers such as 3 or [[1,2]], not {text!r}.") from error
    is_one_number = numbers.ndim == 0 and all(dim == 1 for dim in value.shape)
    return converted.reshape((1,) * value.rank) if is_one_number else converted


def _read_file(path: Path) -> list[tuple[str | None, np.ndarray]]:
    """The file's arrays, each with its name. An array with the name None goes to the next input that is free."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise VkcoreError(f"Cannot read {path}: inputs are {', '.join(SUFFIXES)} files.")
    if not path.is_file():
        raise VkcoreError(f"There is no file {path}. Check the path.")
    try:
        if suffix == ".safetensors":
            return list(_read_safetensors(path))
        with open(path, "rb") as file:
            if suffix == ".npy":
                return [(None, _native(np.lib.format.read_array(file, allow_pickle=False)))]
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                is_positional = archive.files == [f"arr_{number}" for number in range(len(archive.files))]
                return [(None if is_positional else key, _native(archive[key])) for key in archive.files]
    except Exception as error:
        raise VkcoreError(f"Cannot read {path} as a {suffix} file: {first_line(error)}") from error


def _read_safetensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    # The library's own NumPy reader knows only the types that NumPy has built in, so this takes the raw bytes.
    from safetensors import deserialize

    for name, entry in sorted(deserialize(path.read_bytes()), key=lambda item: item[0]):
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise ValueError(f"{name} is {entry['dtype']}, which no program takes. Convert it to another dtype.")
        yield name, np.frombuffer(entry["data"], NUMPY[_SAFETENSORS_DTYPES[entry["dtype"]]]).reshape(entry["shape"])


def _native(array: np.ndarray) -> np.ndarray:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _made_up(name: str, value: Value) -> np.ndarray:
    """An input that most models accept: random floats, a mask that is all true, or indices that are all zero."""
    sizes = [dim.example if isinstance(dim, Dim) else dim for dim in ([value.size] if value.is_scalar else value.shape)]
    shape = [size for size in sizes if size is not None]
    if len(shape) < len(sizes):
        raise VkcoreError(f"The program keeps no example for {name}. Give it as {name}=FILE.npy or {name}=NUMBER.")
    if value.is_scalar:
        return np.array(shape[0])
    if value.dtype in FLOATS:
        return np.asarray(np.random.default_rng(0).random(shape, np.float32)).astype(NUMPY[value.dtype])
    return np.full(shape, value.dtype == "bool", NUMPY[value.dtype])


def check_format(path: Path, outputs: dict[str, Value]) -> None:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise VkcoreError(f"Cannot write {path}: outputs are {', '.join(SUFFIXES)} files.")
    if suffix == ".npy" and len(outputs) != 1:
        raise VkcoreError(f"The model has {len(outputs)} outputs, and a .npy file holds one. Use .npz or .safetensors.")
    for name, value in outputs.items():
        if suffix == ".safetensors" and not value.is_scalar and value.dtype not in _SAFETENSORS_DTYPES.values():
            raise VkcoreError(f"A {suffix} file cannot hold {name}, which is {value.dtype}. Use .npz.")
        if suffix != ".safetensors" and not value.is_scalar and NUMPY[value.dtype].isbuiltin != 1:
            raise VkcoreError(f"A {suffix} file cannot hold {name}, which is {value.dtype}. Use .safetensors.")


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    try:
        with atomic_write(path) as file:
            if path.suffix.lower() == ".safetensors":
                from safetensors.numpy import save

                file.write(save({name: np.asarray(array, order="C") for name, array in arrays.items()}))
            elif path.suffix.lower() == ".npy":
                np.save(file, next(iter(arrays.values())))
            else:
                # np.savez would take an output named "file" for its own parameter.
                with zipfile.ZipFile(file, "w") as archive:
                    for name, array in arrays.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.lib.format.write_array(member, array)
    except Exception as error:
        raise VkcoreError(f"Cannot write {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from error
