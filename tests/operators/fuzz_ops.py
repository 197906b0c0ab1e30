"""Gives every GPU op senseless arguments, in one-op files that are loaded and called in the checking mode.

    python tests/operators/fuzz_ops.py --runs 10000 --seed 1
    python tests/operators/fuzz_ops.py --runs 10000 --seed 1 --eager --ops 'conv|pool'

A mutant must raise a VkcoreError or run cleanly. The checking mode does not see stray reads, so one that runs is run
again with other bytes in the guards and in unwritten memory, and must give the same bits.
"""

import argparse
import collections
import contextlib
import faulthandler
import itertools
import math
import os
import random
import re
import sys
import traceback
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
from op_seeds import SEEDS, Case, Given, Operand

import vkcore
from vkcore.kernel.tensor import dense_strides
from vkcore.plugin import FLOATS, GPU_DTYPES, Epilogue, Graph, Node, Norm, OpImpl, Tensor, Value, to_torch
from vkcore.program import aten, container
from vkcore.program.contents import PluginUse
from vkcore.program.dtypes import NAMES, NUMPY
from vkcore.program.program import Program
from vkcore.program.signature import Signature, Tree
from vkcore.registry import selection
from vkcore.registry.registry import Registry
from vkcore.runtime.memory import blocks
from vkcore.testing import assert_same

PLUGINS = "asserts aten attention conv fusion linalg linear4bit llm prepack rope squeeze symint complex float64 rnn"
MAX_SECONDS = 120
MAX_ELEMENTS = 1 << 19  # a larger tensor may be sound and merely slow
DTYPES = sorted(GPU_DTYPES)
SIZES = (0, 1, 1, 2, 3, 4, 4, 7, 8, 16, 17, 32, 64, 65, 130, 257, 1100, 9000)
WILD = (-1, -2, -9, 65536, 2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**40, 2**63 - 1, -(2**31), 1 - 2**32, -(2**63))
REALS = (0.0, -0.0, 0.5, 1.0, -1.5, 3.0, 1e-30, 1e30, 1e300, math.inf, -math.inf, math.nan)
ODD = (None, True, False, (), (1,), "", "1", "floor", "amax", "float64", 1j, 0, Operand(()), Operand((4,), "int64"))


def parts(item, path=()):
    """(path, part) for `item` and everything in it."""
    yield path, item
    for index, part in enumerate(item if isinstance(item, tuple) else ()):
        yield from parts(part, (*path, index))


def rebuilt(item, change, path=()):
    """`item` with `change(path, part)` for each part, innermost first."""
    if isinstance(item, tuple):
        inner = [rebuilt(part, change, (*path, index)) for index, part in enumerate(item)]
        item = type(item)(*inner) if isinstance(item, Norm | Epilogue) else tuple(inner)
    return change(path, item)


def fields(case):
    return case.args, case.norm, case.epilogue


def with_each(case, change):
    args, norm, epilogue = rebuilt(fields(case), change)
    return replace(case, args=args, norm=norm, epilogue=epilogue)


def with_one(case, rng, wanted, change):
    fitting = [path for path, part in parts(fields(case)) if (path == (0,) or path[1:]) and wanted(path, part)]
    chosen = rng.choice(fitting) if fitting else None
    return with_each(case, lambda path, part: change(part) if path == chosen else part)


def with_operand(case, rng, change):
    return with_one(case, rng, lambda _, part: isinstance(part, Operand), change)


def operands(case):
    return [part for _, part in parts(fields(case)) if isinstance(part, Operand)]


def resequenced(items, rng, extra):
    items, at = list(items), rng.randint(0, len(items))
    items[at : at + rng.randint(0, 1)] = rng.choice([[], [extra], items[at : at + 1] * 2])
    return tuple(items)


def resize_everywhere(case, rng):
    old, new = rng.choice([size for x in operands(case) for size in x.shape] or [1]), rng.choice(SIZES)
    numbers_too = rng.random() < 0.7

    def change(path, part):
        if isinstance(part, Operand):
            return replace(part, shape=tuple(new if size == old else size for size in part.shape))
        return new if numbers_too and path[:1] == (0,) and type(part) is int and part == old > 2 else part

    return with_each(case, change)


def retype_everywhere(case, rng):
    old = rng.choice([*case.dtypes, *(x.dtype for x in operands(case))])
    new = rng.choice(sorted(FLOATS) if old in FLOATS and rng.random() < 0.5 else DTYPES)

    def change(_, part):
        is_old = isinstance(part, Operand) and part.dtype == old
        return replace(part, dtype=new) if is_old else new if part == old else part

    return replace(with_each(case, change), dtypes=tuple(new if dtype == old else dtype for dtype in case.dtypes))


def retype_result(case, rng):
    chosen = rng.randrange(len(case.dtypes) or 1)
    return replace(case, dtypes=tuple(rng.choice(DTYPES) if at == chosen else x for at, x in enumerate(case.dtypes)))


def retype_operand(case, rng):
    return with_operand(case, rng, lambda x: replace(x, dtype=rng.choice(DTYPES)))


def reshape_operand(case, rng):
    return with_operand(case, rng, lambda x: replace(x, shape=resequenced(x.shape, rng, rng.choice(SIZES))))


def restride_operand(case, rng):
    layout = rng.choice(["permuted", "shifted", "spaced", "broadcast"])
    return with_operand(case, rng, lambda x: replace(x, layout=layout))


def move_operand(case, rng):
    return with_operand(case, rng, lambda x: replace(x, source=rng.choice(["constant", "prepacked", "buffer"])))


def spoil_operand(case, rng):
    return with_operand(case, rng, lambda x: replace(x, is_wild=True))


def change_number(case, rng):
    def change(number):
        if isinstance(number, Given):
            return Given(change(number.number))
        if isinstance(number, bool):
            return rng.choice([not number, Given(not number)])
        if isinstance(number, float):
            return rng.choice(REALS)
        near = number + rng.choice([-2, -1, 1, 2]) if abs(number) < 2**62 else 0
        return rng.choice([near, near, rng.choice(SIZES), rng.choice(WILD), rng.choice([float(near), Given(near)])])

    return with_one(case, rng, lambda _, part: isinstance(part, int | float | Given), change)


def change_length(case, rng):
    return with_one(case, rng, lambda _, part: type(part) is tuple, lambda items: resequenced(items, rng, 1))


def change_kind(case, rng):
    other = rng.choice([*ODD, *REALS[:4], Given(1), Given(0.5), *operands(case)])
    return with_one(case, rng, lambda path, _: path != (0,), lambda _: other)


def fuse(case, rng):
    like = rng.choice([*operands(case), Operand((1,))])
    extra = Operand(like.shape[rng.randint(0, len(like.shape)) :], rng.choice([like.dtype, *DTYPES]))
    if rng.random() < 0.3:
        return replace(case, norm=Norm(rng.choice([None, extra]), 1e-5))
    return replace(case, epilogue=Epilogue((("add", "", -1, -3),), (extra,), rng.random() < 0.3))


def halve(case, rng):
    return replace(case, precision="fp16")


MUTATIONS = {
    resize_everywhere: 8,
    change_number: 8,
    restride_operand: 4,
    retype_everywhere: 3,
    reshape_operand: 3,
    spoil_operand: 3,
    retype_result: 2,
    retype_operand: 2,
    move_operand: 2,
    change_kind: 2,
    change_length: 1,
    fuse: 1,
    halve: 1,
}


def content(x, shape, rng):
    """Integers are valid indices for the seeds, unless they are wild. Those of an int32 vector differ."""
    if x.dtype in FLOATS:
        array = rng.standard_normal(shape)
        array = np.where(rng.random(shape) < 0.3 * x.is_wild, rng.choice(REALS, shape), array)
    else:
        array = rng.permutation(shape[0]) if x.dtype == "int32" and len(shape) == 1 else rng.integers(0, 3, shape)
        array = rng.permutation(array.size).reshape(shape) if x.is_distinct else array
        wild = rng.choice([*WILD, *SIZES, *rng.integers(-(2**63), 2**63, 8)], shape)
        array = np.where(rng.random(shape) < rng.choice([0.1, 1]) * x.is_wild, wild, array)
    return np.asarray(array).astype(NUMPY[x.dtype])


def geometry(x):
    """The strides and offset of `x` in a flat tensor."""
    strides = dense_strides(x.shape)
    return {
        "permuted": (dense_strides(x.shape[::-1])[::-1], 0),
        "shifted": (strides, 1),
        "spaced": (tuple(2 * stride for stride in strides), 0),
        "broadcast": (tuple(stride * (axis % 2) for axis, stride in enumerate(strides, len(strides))), 0),
    }[x.layout]


def result_shapes(case, registry):
    """What the op's resize function says, so that a mutant gets as far as its shader."""

    def stand_in(path, part):
        if isinstance(part, Given):
            is_live = len(path) == 1 and path[0] in registry.impls[case.op][0][1].live_ints
            return Tensor.allocate((), "int64") if is_live and type(part.number) is int else part.number
        return Tensor.allocate(part.shape, part.dtype) if isinstance(part, Operand) else part

    with contextlib.suppress(Exception):
        result = registry.resizers[case.op][1].function(*rebuilt(case.args, stand_in))
        shapes = [list(map(int, shape)) for shape in (result if len(case.dtypes) != 1 else [result])]
        if case.epilogue and case.epilogue.paired:
            shapes[0][-1] //= 2
        if len(shapes) == len(case.dtypes) and all(0 <= size < 2**63 for shape in shapes for size in shape):
            return [tuple(shape) for shape in shapes]
    return [(1,)] * len(case.dtypes)


def build(case, shapes, registry, rng):
    """The program, its inputs, and the op's arguments as arrays."""
    graph, inputs, arrays = Graph(), {}, {}

    def add(op, args, *outputs, **fused):
        return graph.append(Node(op, tuple(args), outputs, place="gpu", **fused)).outputs

    def as_input(value, given):
        value.name = f"x{len(inputs)}"
        inputs[value.name] = given
        graph.inputs.append(value)
        return value

    def define(_, x):
        if isinstance(x, Given):
            value = as_input(Value(type(x.number).__name__, is_scalar=True), x.number)
            arrays[value] = x.number
            return value
        if not isinstance(x, Operand):
            return x
        strides, offset = (None, 0) if x.layout == "dense" else geometry(x)
        span = offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(x.shape, strides or (), strict=False))
        array = content(x, x.shape if strides is None else (span,), rng)
        value = Value(x.dtype, array.shape, f"c{len(arrays)}", array, mutable=x.source == "buffer")
        if x.source == "input":
            value = as_input(value.like(), array)
        elif x.source == "prepacked":
            (value,) = add("vk.prepack", [value], value.like())
        elif x.source == "buffer":
            graph.updates[value] = add("aten.alias.default", [value], value.like())[0]
        if strides is not None:
            (value,) = add("aten.as_strided.default", [value, x.shape, strides, offset], Value(x.dtype, x.shape))
            array = np.ndarray(
                x.shape, array.dtype, array, offset * array.itemsize, [s * array.itemsize for s in strides]
            )
        arrays[value] = array
        return value

    args, norm, epilogue = rebuilt(fields(case), define)
    graph.outputs = list(add(case.op, args, *map(Value, case.dtypes, shapes), norm=norm, epilogue=epilogue))
    for buffer, result in zip(reversed(graph.updates), reversed(graph.outputs), strict=False):
        if (buffer.dtype, buffer.shape) == (result.dtype, result.shape):  # so that it may be written in place
            graph.remove(graph.updates[buffer].producer)
            graph.updates[buffer] = result
    leaves = (Tree("leaf"),) * (len(inputs) + len(graph.outputs))
    parameters, results = Tree("dict", leaves[: len(inputs)], tuple(inputs)), Tree("list", leaves[len(inputs) :])
    uses = tuple(PluginUse(name, "", "needed", 0) for name in registry.plugins)
    program = Program(graph, Signature(parameters, (), results, (), ()), case.precision, uses, (), ())
    return program, inputs, rebuilt(args, lambda _, part: arrays[part] if isinstance(part, Value) else part)


def call(file, inputs, poison):
    with (
        mock.patch.object(blocks, "POISON", poison),
        vkcore.load(container.from_bytes(file), check=True) as model,
    ):
        return [x if isinstance(x, np.ndarray) else aten.from_torch(x) for x in model(**inputs)]


def repeats_a_slot(case, arrays):
    """Writes to the same slot race with each other. vk.cache_slots never repeats a slot, but a mutated case may."""
    if not case.op.startswith("vk.cached_attention"):
        return False
    return len(set(arrays[8])) < len(arrays[8])


def has_reference(case):
    """Whether PyTorch is a usable reference. It may hang on extreme numbers, and leaves some results undefined."""
    numbers = [part.number if isinstance(part, Given) else part for _, part in parts(case.args)]
    is_mild = all(abs(number) <= max(SIZES) for number in numbers if isinstance(number, int | float))
    is_open = any(word in case.op for word in ("empty", "searchsorted"))
    is_open |= "grid_sampler" in case.op and case.dtypes != ("float32",)  # it rounds positions to their dtype
    is_open |= "topk" in case.op and case.args[4:] != (True,)
    is_plain = not (case.norm or case.epilogue or is_open or any(x.is_wild for x in operands(case)))
    return case.op.startswith("aten.") and is_mild and is_plain


def matches_eager(case, arrays, results):
    """False if PyTorch refuses the arguments, or gives other types than the file states."""
    try:
        expected = aten.run(aten.lookup(case.op), arrays)
    except Exception:
        return False
    if [(NAMES[x.dtype], x.shape) for x in expected] != [(NAMES[x.dtype], x.shape) for x in results]:
        return False
    is_rough = case.precision == "fp16" or {"float16", "bfloat16"} & {*case.dtypes, *(x.dtype for x in operands(case))}
    has_open_ties = case.op.startswith(("aten.topk.", "aten.sort.")) and case.args[1] is not True
    count = 1 if has_open_ties else len(results)
    ours, theirs = ([to_torch(x) for x in group[:count]] for group in (results, expected))
    assert_same(ours, theirs, 5e-2 if is_rough else 1e-3)
    return True


def compare_apart(case, arrays, results):
    """In a child process, since PyTorch crashes on some of these arguments."""
    if not (child := os.fork()):
        status = 2
        try:
            status = int(not matches_eager(case, arrays, results))
        except AssertionError as error:
            print(f"Differs: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status != 2, "PyTorch gives another result"
    return status == 0


def exercise(case, registry, seed, eager):
    shapes = result_shapes(case, registry)
    sizes = [math.prod(max(size, 1) for size in x.shape) for x in operands(case)]
    if max(sizes, default=0) > MAX_ELEMENTS or any(MAX_ELEMENTS < math.prod(shape) < 2**31 for shape in shapes):
        return "too large to run"
    program, inputs, arrays = build(case, shapes, registry, np.random.default_rng(seed))
    file = container.to_bytes(program)
    try:
        results = call(file, inputs, blocks.POISON)
    except vkcore.VkcoreError as error:
        if str(error).startswith(("Overrun", "Missing barrier", "A shader wrote")):
            raise
        return "refused"
    again = results if repeats_a_slot(case, arrays) else call(file, inputs, 0)
    assert [x.tobytes() for x in results] == [x.tobytes() for x in again], "a stray read, or an unwritten result"
    return "matched eager" if eager and has_reference(case) and compare_apart(case, arrays, results) else "ran"


def mutant(families, number, seed):
    rng = random.Random(f"{seed}:{number}")
    case = rng.choice(families[number % len(families)])
    for mutation in rng.choices(list(MUTATIONS), list(MUTATIONS.values()), k=rng.randint(1, 3)):
        case = mutation(case, rng)
    return case


def check_seeds(registry):
    """Every op has a seed, and every seed passes its op's checks: if not, its mutants would test nothing."""
    cases: list[Case] = list(itertools.chain(*SEEDS))
    on_gpu = {op for op, impls in registry.impls.items() if any(isinstance(impl, OpImpl) for _, impl in impls)}
    assert not (missing := on_gpu ^ {case.op for case in cases}), f"op_seeds.py disagrees about {sorted(missing)}"
    for case in cases:
        program = build(case, result_shapes(case, registry), registry, np.random.default_rng(0))[0]
        vkcore.load(program).close()


def main(options, registry):
    check_seeds(registry)
    families = [cases for cases in ([c for c in family if re.search(options.ops, c.op)] for family in SEEDS) if cases]
    outcomes = collections.Counter()
    for number in range(options.first, options.first + options.runs):
        case = mutant(families, number, options.seed)
        if options.verbose:
            print(number, case, flush=True)
        faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
        try:
            outcomes[exercise(case, registry, number, options.eager)] += 1
        except Exception:
            outcomes["failed"] += 1
            print(f"Run {number}: {case}\n{traceback.format_exc(limit=-2)}", file=sys.stderr, flush=True)
        if outcomes.total() % 250 == 0 or outcomes.total() == options.runs:
            print(dict(outcomes), flush=True)
    return outcomes["failed"] > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the number of the first run")
    parser.add_argument("--ops", default="", help="only the ops whose names match this regular expression")
    parser.add_argument("--eager", action="store_true", help="also compare with PyTorch, where it takes the arguments")
    parser.add_argument("--verbose", action="store_true", help="print each mutant before it runs, to find a crash")
    warnings.simplefilter("ignore")
    shipped = [selection.available()[f"vk-{name}"] for name in PLUGINS.split()]
    with selection.only(shipped):
        sys.exit(main(parser.parse_args(), Registry(shipped)))
