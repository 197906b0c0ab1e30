"""Saving, and reading files that are damaged or make no sense."""

import ast
import functools
import os
import runpy
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import vkcore
from vkcore import VkcoreError
from vkcore.program import container, flatbuffer
from vkcore.testing import assert_same, module_of

HERE = Path(__file__).parent
FUZZER = runpy.run_path(str(HERE / "fuzz_vkp.py"))
split, join = FUZZER["split"], FUZZER["join"]


def test_every_truncation_and_every_flipped_byte_is_refused(saved):
    content = saved.read_bytes()
    for at in range(len(content)):
        flipped = bytearray(content)
        flipped[at] ^= 1 << at % 8
        for damaged in (content[:at], bytes(flipped)):
            with pytest.raises(VkcoreError, match=r"damaged|not a \.vkp|format version"):
                container.from_bytes(damaged)


def test_what_is_no_vkp_file(saved, tmp_path):
    content = saved.read_bytes()
    files = {"not a .vkp": b"", "is not a .vkp file": b"PK\3\4" * 50, "extended": content + b"\0"}
    files["format version 3.*Upgrade vkcore"] = content[:8] + struct.pack("<Q", 3) + content[16:]
    for cause, bad in files.items():
        saved.write_bytes(bad)
        with pytest.raises(VkcoreError, match=cause):
            vkcore.load(saved)
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "absent", "nul\0"):
        with pytest.raises(VkcoreError, match="Cannot open"):
            vkcore.load(path)


def node(root, op):
    return next(item for item in root["nodes"] if op in item["op"])


def weight(root):
    return next(item for item in root["values"] if item["name"] == "project.weight" and item["data"])


def make_cycle(root):
    first, last = node(root, "embedding"), root["nodes"][-1]
    first["args"][0]["integer"] = last["outputs"][0]


def nest(root, depth):
    for _ in range(depth):
        root["results"] = {"kind": "tuple", "children": [root["results"]], "content": {}}


def as_cpu_op(name):
    return lambda root: node(root, "mul").update(op=name, place="cpu")


SENSELESS = {
    "outside the file": lambda root: weight(root)["data"].update(offset=2**40),
    "does not fit its shape": lambda root: weight(root)["shape"][0].update(number=2**40),
    "larger than 1 TiB": lambda root: (
        weight(root)["shape"][0].update(number=2**40),
        weight(root)["data"].update(count=1),
    ),
    "cannot run": lambda root: node(root, "linear")["args"][1].update(
        integer=node(root, "linear")["args"][2]["integer"]
    ),
    "does not exist": lambda root: root["outputs"].append(10**6),
    "cycle": make_cycle,
    "defined twice": lambda root: root["nodes"].append(root["nodes"][-1]),
    "never defined": lambda root: root["nodes"].remove(node(root, "linear")),
    "more than 32 dimensions": lambda root: root["values"][root["outputs"][0]].update(shape=[{"number": 1}] * 33),
    "nested more than 32 deep": functools.partial(nest, depth=33),
    "nested too deeply": functools.partial(nest, depth=100),
    "not a pure tensor op": as_cpu_op("aten.from_file.default"),
    "is refused: it is not a pure": as_cpu_op("aten._print.default"),
    "changes its arguments": as_cpu_op("aten.mul_.Tensor"),
    "PyTorch has no op os.system": as_cpu_op("os.system"),
    "something other than numbers": as_cpu_op("sym.mul"),
}


@pytest.mark.parametrize("cause", SENSELESS)
def test_senseless_contents_with_a_valid_checksum(saved, cause):
    flat, data = split(saved.read_bytes())
    SENSELESS[cause](root := flatbuffer.decode(flat))
    saved.write_bytes(join(flatbuffer.encode(root), data))
    with pytest.raises(VkcoreError, match=cause):
        vkcore.load(saved)


def test_a_huge_count_is_refused_without_work(saved):
    flat, data = split(saved.read_bytes())
    count = struct.pack("<I", len(flatbuffer.decode(flat)["values"]))
    with pytest.raises(VkcoreError, match="more items than its size allows"):
        container.from_bytes(join(flat.replace(count, b"\xff\xff\xff\x7f"), data))


def test_a_seeded_slice_of_the_fuzzer():
    command = [
        sys.executable,
        HERE / "fuzz_vkp.py",
        "--runs",
        "400",
        "--seeded",
        "1",
        *sorted(HERE.parent.glob("released/files/*.vkp")),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    outcomes = ast.literal_eval(done.stdout.splitlines()[-1])
    assert min(outcomes[stage] for stage in ("refused by the reader", "refused at load", "ran")) > 10


def test_a_loaded_model_no_longer_needs_its_file(basic_plugins, tmp_path):
    class Uses(torch.nn.Linear):
        def forward(self, x):
            self.total += super().forward(x)
            return self.total.double() @ self.wide

    module, x, path = Uses(4, 1 << 15).requires_grad_(False), torch.ones(4), tmp_path / "model.vkp"
    module.register_buffer("total", torch.randn(1 << 15))
    module.register_buffer("wide", torch.randn(1 << 15, dtype=torch.float64))
    vkcore.compile(module, (x,)).save(path)
    with vkcore.load(path) as model:
        path.write_bytes(b"")
        model.reset()
        assert_same(model(x), module(x))


def test_equal_weights_are_stored_once_and_empty_caches_not_at_all(basic_plugins):
    class Twins(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("first", torch.randn(1 << 16))
            self.register_buffer("second", self.first.clone())
            self.register_buffer("cache", torch.zeros(1 << 16))

        def forward(self, x):
            return self.cache.add_(x * self.first + self.second).sum()

    assert 4 << 16 < len(container.to_bytes(vkcore.compile(Twins(), (torch.ones(1),)))) < 5 << 16


def test_the_same_model_gives_the_same_bytes_in_another_process(python, tmp_path):
    script = """
        import torch

        def compile_sample():
            torch.manual_seed(0)
            layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
            sizes = {"src": {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=99)}}
            return vkcore.compile(layer, (torch.randn(3, 5, 16),), dynamic_shapes=sizes, precision="fp16")

        if __name__ == "__main__":
            compile_sample().save(sys.argv[1])
    """
    python(script, tmp_path / "other.vkp", env=os.environ | {"PYTHONHASHSEED": "12345"})
    here = runpy.run_path(str(tmp_path / "script.py"))["compile_sample"]()
    assert container.to_bytes(here) == (tmp_path / "other.vkp").read_bytes()
    assert container.to_bytes(container.read(tmp_path / "other.vkp")) == container.to_bytes(here)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_the_old_file_whole(python, saved, is_killed):
    script = f"""
        import resource, signal
        from vkcore.program import container

        program = container.read(sys.argv[1])
        program.notes = ("changed",)
        if {is_killed}:
            signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            program.save(sys.argv[1])
        except vkcore.VkcoreError as error:
            print(error)
    """
    before = saved.read_bytes()
    printed = python(script, saved, status=-signal.SIGKILL * is_killed)
    assert saved.read_bytes() == before
    assert is_killed or "Any earlier file there is unchanged" in printed
    leftovers = list(saved.parent.glob("*.partial"))
    assert len(leftovers) == is_killed
    for leftover in leftovers:
        os.utime(leftover, (0, 0))
        container.read(saved).save(saved)
        assert not leftover.exists()


def test_saving_keeps_links_and_modes_and_refuses_what_is_no_file(program, saved, tmp_path):
    saved.chmod(0o600)
    (link := tmp_path / "link.vkp").symlink_to(saved)
    program.save(link)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "absent" / "model.vkp", None):
        with pytest.raises(VkcoreError, match=r"Cannot save|takes a path"):
            program.save(path)


def test_the_deepest_nesting_that_compiles_can_be_read_back():
    def nested(depth):
        return vkcore.compile(
            module_of(lambda x: functools.reduce(lambda y, _: [y], range(depth), x)), (torch.ones(1),)
        )

    container.from_bytes(container.to_bytes(nested(32)))
    with pytest.raises(VkcoreError, match="nested more than 32 deep"):
        nested(33)
