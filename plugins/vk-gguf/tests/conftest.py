"""files/ holds tiny models that llama.cpp's tools wrote, and what llama.cpp makes of them. files/make.py made both."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

FILES = Path(__file__).with_name("files")
EXPECTED = FILES / "expected.json"


def write(path, keys, tensors):
    """`tensors` maps each name to a float array, or to a pair of bytes and their type. None leaves an item out."""
    out = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            out.add_key_value(key.replace("*", keys["general.architecture"]), value, kind)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            out.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            out.add_tensor(name, np.asarray(tensor, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


_contents = {}


def contents_of(file):
    if file not in _contents:
        reader = gguf.GGUFReader(FILES / f"{file}.gguf")
        prefix = re.compile(rf"^{reader.fields['general.architecture'].contents()}\.")
        keys = {prefix.sub("*.", key): x.contents() for key, x in reader.fields.items() if not key.startswith("GGUF.")}
        _contents[file] = keys, {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    return _contents[file]


def write_variant(path, file, keys=None, tensors=None, layers=None):
    """Copies one of the files with changes. In a key, * stands for the architecture. Added layers repeat the first."""
    old_keys, old_tensors = map(dict, contents_of(file))
    if layers:
        count, old_keys["*.block_count"] = old_keys["*.block_count"], layers
        for layer in range(count, layers):
            source = f"blk.{layer % count}."
            old_tensors |= {n.replace(source, f"blk.{layer}."): x for n, x in old_tensors.items() if source in n}
    return write(path, old_keys | (keys or {}), old_tensors | (tensors or {}))


def pytest_generate_tests(metafunc):
    for kind in ("model_case", "tokenizer_case"):
        if kind in metafunc.fixturenames:
            cases = json.loads(EXPECTED.read_text("utf-8"))[kind]
            metafunc.parametrize(kind, cases.values(), ids=list(cases))


@pytest.fixture(scope="session")
def files():
    return FILES


@pytest.fixture(scope="session")
def expected():
    return json.loads(EXPECTED.read_text("utf-8"))


@pytest.fixture(scope="session")
def logits():
    return np.load(FILES / "logits.npz")


@pytest.fixture
def variant(tmp_path):
    return lambda file, *args, **changes: write_variant(tmp_path / "variant.gguf", file, *args, **changes)


@pytest.fixture(scope="session")
def contents():
    return contents_of
