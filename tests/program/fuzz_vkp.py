"""Fuzzes the reader of .vkp files with repaired checksums, then loads and calls what it accepts.

    python tests/program/fuzz_vkp.py --runs 100000 tests/released/files/*.vkp             # guided by atheris
    python tests/program/fuzz_vkp.py --runs 1000 --seeded 1 tests/released/files/*.vkp    # repeatable; needs no atheris

Anything but a VkcoreError ends the run, as does passing the cap on memory or on the time for one file.
"""

import argparse
import collections
import contextlib
import faulthandler
import math
import random
import resource
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import xxhash

import vkcore
from vkcore.program import container, encoding, file_format, flatbuffer, graph, validate
from vkcore.program.dtypes import ITEMSIZE, NUMPY
from vkcore.registry import selection
from vkcore.runtime.arguments import assemble

MAX_SECONDS, MAX_MIB = 60, 3072
MAX_ELEMENTS = 1 << 20  # a larger program may be sound and merely slow, so it is read but not run
NUMBERS = (0, 1, 2, 3, 7, 8, 255, 65536, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, -1, -2, -(2**31), -(2**63))
outcomes = collections.Counter()


def split(content):
    """A file's FlatBuffer and data section."""
    _, _, _, graph_size, data_size = file_format.HEADER.unpack_from(content)
    return content[file_format.HEADER.size :][:graph_size], content[len(content) - data_size :]


def join(flat, data):
    """A file with the right sizes and checksum."""
    body = struct.pack("<QQ", len(flat), len(data)) + flat
    body += bytes(-(file_format.CHECKED_FROM + len(body)) % file_format.ALIGNMENT) + data
    return file_format.MAGIC + struct.pack("<QQ", file_format.VERSION, xxhash.xxh3_64_intdigest(body)) + body


def mutate_bytes(flat, rng):
    changed = bytearray(flat)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(changed)) & -4
        word = rng.choice([*NUMBERS, rng.randrange(len(changed)), int.from_bytes(changed[at : at + 4], "little") + 4])
        changed[at : at + 4] = (word % 2**32).to_bytes(4, "little") if rng.random() < 0.7 else rng.randbytes(4)
    return bytes(changed)


def mutate_tables(flat, rng):
    """A well-formed FlatBuffer with senseless fields, which gets much further than changed bytes do."""
    root, fields = flatbuffer.decode(flat), collections.defaultdict(list)

    def collect(item, name):
        for key in item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ():
            label = key if isinstance(key, str) else f"{name}[]"
            if item[key] or (label in ("integer", "number") and item.get("kind", 1) in (1, 3)):
                fields[label].append((item, key))
            collect(item[key], label)

    collect(root, "")
    likely = [name for name in ("integer", "integer", "integer", "number", "op", "dtype", "args[]") if name in fields]
    for _ in range(rng.randint(1, 2)):
        alike = fields[rng.choice(likely if rng.random() < 0.6 else sorted(fields))]
        (owner, key), (other, other_key) = rng.choice(alike), rng.choice(alike)
        with contextlib.suppress(IndexError):
            if type(owner[key]) is int:
                owner[key] = rng.choice([rng.choice(NUMBERS), owner[key] + rng.choice([-1, 1]), other[other_key]])
            elif isinstance(owner[key], list) and rng.random() < 0.5:
                owner[key] = rng.sample(owner[key] * 2, rng.randint(0, len(owner[key]) + 1))
            else:
                owner[key] = rng.choice(sorted(ITEMSIZE)) if key == "dtype" else other[other_key]
    return flatbuffer.encode(root)


def mutate(flat, rng):
    if rng.random() < 0.7:
        with contextlib.suppress(ValueError, TypeError, IndexError, RecursionError):  # not readable, or not writable
            return mutate_tables(flat, rng)
    return mutate_bytes(flat, rng)


def shape_of(value):
    return [max(dim.example or 0, 0) if isinstance(dim, graph.Dim) else dim for dim in value.shape]


def exercise(content):
    stage = "refused by the reader"
    try:
        program = container.from_bytes(content)
        stage = "too large to run"
        values = [value for method in program.compiled_methods for value in method.graph.values()]
        counts = [math.prod(max(size, 1) for size in shape_of(value)) for value in values]
        counts += [size * 4 for method in program.compiled_methods for *_, size in method.signature.buffer_sizes]
        if all(count <= MAX_ELEMENTS for count in counts):
            str(program.report)
            stage = "refused at load"
            with vkcore.load(program, check=True, isolate=True) as model:
                stage = "refused when called"
                for name, method, signature in program.compiled_methods:
                    leaves = (2 if v.is_scalar else np.ones(shape_of(v), NUMPY[v.dtype]) for v in method.inputs)
                    model.methods[name](**assemble(signature.parameters, leaves))
                model.reset()
                stage = "ran"
    except vkcore.VkcoreError as error:
        if str(error).startswith(("Overrun", "Missing barrier")):
            raise
    outcomes[stage] += 1


def peak_mib():
    if sys.platform == "linux":  # there ru_maxrss starts at the peak of the parent, such as pytest
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20


def run_seeded(seeds, runs, seed):
    for number in range(runs):
        rng = random.Random(f"{seed}:{number}")
        flat, data = rng.choice(seeds)
        faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
        try:
            exercise(join(mutate(flat, rng), data))
        except Exception as error:
            error.add_note(f"In run {number} of seed {seed}.")
            raise
    assert peak_mib() < MAX_MIB, f"it took {peak_mib()} MiB"
    print(dict(outcomes))


def run_guided(seeds, runs):
    import atheris

    for module in (file_format, encoding, flatbuffer, graph, validate):
        classes = [item for item in vars(module).values() if isinstance(item, type)]
        for function in (item for owner in (module, *classes) for item in vars(owner).values()):
            if hasattr(function, "__code__") and function.__code__.co_filename == module.__file__:
                atheris.instrument_func(function)

    # An input is the number of a seed, whose data section it takes, and then a FlatBuffer.
    def test(item):
        data = seeds[item[0] % len(seeds)][1] if item else b""
        exercise(join(item[1:], data))
        if outcomes.total() % 10000 == 0:
            print(dict(outcomes), flush=True)

    def mutator(item, max_size, seed):
        rng = random.Random(seed)
        if rng.random() < 0.97:
            return item[:1] + atheris.Mutate(item[1:], max_size - 1)
        # Most of the corpus is unreadable, so these start afresh.
        number = rng.randrange(len(seeds))
        return (bytes([number]) + mutate(seeds[number][0], rng))[:max_size]

    with tempfile.TemporaryDirectory() as corpus:
        for number, (flat, _) in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(bytes([number]) + flat)
        flags = [f"-runs={runs}", f"-timeout={MAX_SECONDS}", f"-rss_limit_mb={MAX_MIB}", "-max_len=32768"]
        atheris.Setup([sys.argv[0], *flags, corpus], test, custom_mutator=mutator)
        atheris.Fuzz()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--seeded", type=int, metavar="SEED")
    arguments = parser.parse_args()
    files = [split(path.read_bytes()) for path in arguments.files]
    with selection.only(selection.available().values()):
        if arguments.seeded is None:
            run_guided(files, arguments.runs)
        else:
            run_seeded(files, arguments.runs, arguments.seeded)
