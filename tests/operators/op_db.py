"""Judges vkcore by PyTorch's own operator database: `python tests/operators/op_db.py --help`."""

import argparse
import gc
import logging
import multiprocessing
import os
import random
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

import vkcore
from vkcore.testing import module_of

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int64": torch.int64,
    "bool": torch.bool,
}
OPERATORS = {op.full_name: op for op in database.op_db}
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2}  # relative and absolute; 1e-4 for the other floats
# `compile` refuses these with a message: a view of memory outside its input, and a dtype that NumPy lacks.
REFUSED = {"as_strided.partial_views": "outside the elements"}
REFUSED |= dict.fromkeys(("chalf", "complex", "view_as_complex"), "complex32")
SAMPLES = 6
TIME_LIMIT = 600  # seconds for one operator, after which it counts as crashed


@dataclass
class Verdict:
    name: str
    dtype: str
    samples: int = 0  # that exported
    cpu_ops: set = field(default_factory=set)
    wrong: list = field(default_factory=list)
    crashed: list = field(default_factory=list)
    refused: list = field(default_factory=list)


class Case:
    """One sample, with eager's answer."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.nesting = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        state = torch.get_rng_state()
        self.expected = self(*copies(self.tensors))
        is_uninitialised = "empty" in op.name or op.name in ("resize_", "resize_as_")  # torch 2.11 has no flag for it
        self.is_arbitrary = getattr(op, "has_nondeterministic_output", is_uninitialised) or not torch.equal(
            state, torch.get_rng_state()
        )

    def arguments(self, tensors):
        tensors = iter(tensors)
        return self.nesting.unflatten([next(tensors) if torch.is_tensor(leaf) else leaf for leaf in self.leaves])

    def __call__(self, *tensors):
        first, args, kwargs = self.arguments(tensors)
        return pytree.tree_leaves(self.op.op(first, *args, **kwargs))

    def without_ties(self, results):
        """PyTorch leaves the order of equal elements open, so compare the elements that the indices pick."""
        x, args, kwargs = self.arguments(self.tensors)
        if self.op.name not in ("sort", "argsort", "topk", "kthvalue") or kwargs.get("stable") or not x.dim():
            return results
        position = int(self.op.name in ("topk", "kthvalue"))
        axis = args[position] if len(args) > position else kwargs.get("dim", -1)
        indices = results[-1] if results[-1].dim() == x.dim() else results[-1].unsqueeze(axis)
        assert indices.sort(axis).values.diff(dim=axis).all(), "an index is repeated"
        results = [*results[:-1], x.gather(axis, indices).view(results[-1].shape)]
        is_sorted = self.op.name != "topk" or (args[3] if len(args) > 3 else kwargs.get("sorted", True))
        return results if is_sorted else [result.sort(axis).values for result in results]

    def check(self, results):
        pairs = zip(self.without_ties(results), self.without_ties(self.expected), strict=True)
        for number, (ours, theirs) in enumerate(pairs):
            if not torch.is_tensor(theirs):
                assert ours == theirs or (ours != ours and theirs != theirs), f"{ours!r} is not {theirs!r}"
                continue
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{ours.dtype}{list(ours.shape)} is wrong"
            if self.is_arbitrary:
                continue
            is_exact = not (theirs.is_floating_point() or theirs.is_complex())
            tolerance = 0 if is_exact else TOLERANCES.get(theirs.dtype, 1e-4)
            try:
                torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
            except AssertionError:
                if is_exact or not self.is_as_accurate(number, ours, theirs, tolerance):
                    raise

    def is_as_accurate(self, number, ours, theirs, tolerance):
        """Where rounding errors cancel or pile up, float64 judges: ours may be off by four times eager's worst."""
        try:
            exact = self(*(x.double() if x.is_floating_point() else x for x in copies(self.tensors)))[number]
        except RuntimeError:
            return False
        slack = 4 * float((theirs - exact).abs().nan_to_num(0, 0, 0).max())
        close = torch.isclose(ours.to(exact.dtype), exact, tolerance, tolerance + slack, equal_nan=True)
        return bool((close | torch.isclose(ours, theirs, tolerance, tolerance, equal_nan=True)).all())


def copies(tensors):
    """With the same strides and storage, and none of them the same object."""

    def copy(x):
        storage = x.untyped_storage().clone()
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    return [copy(x) for x in tensors]


def cases_of(op, dtype, limit, seed):
    samples = list(op.sample_inputs("cpu", dtype))
    random.Random(f"{seed} {op.full_name}").shuffle(samples)
    cases = []
    for sample in samples:
        try:
            case = Case(op, sample)
        except Exception:
            continue  # eager refuses it, or it is sparse
        if all(x.layout == torch.strided for x in case.expected if torch.is_tensor(x)):
            cases.append(case)
        if len(cases) == limit > 0:
            break
    return cases


def run_together(cases, verdict):
    """Compiling has a large fixed cost, so samples share a module until one of them fails."""
    module = module_of(lambda groups: [case(*group) for case, group in zip(cases, groups, strict=True)])
    try:
        exported = torch.export.export(module, ([copies(case.tensors) for case in cases],))
    except Exception:
        return run_apart(cases, verdict) if len(cases) > 1 else None
    try:
        program = vkcore.compile(exported)
        with vkcore.load(program) as model:
            results = model([copies(case.tensors) for case in cases])
    except Exception as error:
        if len(cases) > 1:
            return run_apart(cases, verdict)
        if runs_in_pytorch(exported, cases[0]):
            verdict.samples += 1
            is_known = verdict.name in REFUSED and REFUSED[verdict.name] in str(error)
            (verdict.refused if is_known else verdict.crashed).append(summary(error))
        return None
    verdict.samples += len(cases)
    verdict.cpu_ops |= set(program.report.cpu_ops)
    for case, result in zip(cases, results, strict=True):
        try:
            case.check(result)
        except (AssertionError, ValueError, RuntimeError) as error:
            shown = pytree.tree_map_only(torch.Tensor, lambda x: f"T{list(x.shape)}", case.arguments(case.tensors))
            verdict.wrong.append(f"{shown}: {summary(error)}")


def run_apart(cases, verdict):
    for case in cases:
        run_together([case], verdict)


def runs_in_pytorch(exported, case):
    """An export counts only if PyTorch itself can make it functional and run it."""
    try:
        exported.run_decompositions().module()([copies(case.tensors)])
    except Exception:
        return False
    return True


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def judge(name, dtype, limit=SAMPLES, seed=0):
    op, verdict = OPERATORS[name], Verdict(name, dtype)
    # The database reseeds around random ops, which would hide that they are random.
    plain_call = mock.patch.object(database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    no_cuda = mock.patch.object(torch.cuda, "is_available", lambda: False)  # or some samples move tensors there
    with plain_call, no_cuda, warnings.catch_warnings(action="ignore"), torch.no_grad():
        cases = cases_of(op, DTYPES[dtype], limit, seed) if op.supports_dtype(DTYPES[dtype], "cpu") else []
        for start in range(0, len(cases), 32):
            run_together(cases[start : start + 32], verdict)
    return verdict


def serve(pipe):
    torch.set_num_threads(1)
    logging.disable()
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stderr.fileno())  # a failed export prints its partial graph
        while task := pipe.recv():
            pipe.send(judge(*task))


def in_workers(tasks, count):
    """The verdicts, as they come. A worker that dies or hangs costs one operator, and is replaced."""
    context, tasks, busy, idle = multiprocessing.get_context("fork"), tasks[::-1], {}, []
    while tasks or busy:
        while tasks and len(busy) < count:
            if not idle:
                ours, theirs = context.Pipe()
                idle.append((ours, context.Process(target=serve, args=(theirs,), daemon=True)))
                idle[0][1].start()
                theirs.close()
            pipe, worker = idle.pop()
            busy[pipe] = worker, tasks[-1], time.monotonic()
            pipe.send(tasks.pop())
        for worker, _, start in busy.values():
            if time.monotonic() - start > TIME_LIMIT:
                worker.kill()
        for pipe in wait(list(busy), timeout=5):
            worker, task, _ = busy.pop(pipe)
            try:
                yield pipe.recv()
                idle.append((pipe, worker))
            except (EOFError, OSError):
                worker.join()
                yield Verdict(*task[:2], samples=1, crashed=[f"the process ended with code {worker.exitcode}"])


def main():
    parser = argparse.ArgumentParser(description="Compare vkcore with eager PyTorch over PyTorch's operator database.")
    parser.add_argument("operators", nargs="*", help="default: all")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["fp32", "fp16", "int64", "bool"])
    parser.add_argument("--samples", type=int, default=SAMPLES, help="for each operator and dtype; 0 for all")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="a line for each operator, with what stays on the CPU")
    options = parser.parse_args()
    if unknown := set(options.operators) - OPERATORS.keys():
        parser.error(f"the database has no operator {', '.join(sorted(unknown))}")
    names = options.operators or OPERATORS
    tasks = [(name, dtype, options.samples, options.seed) for name in names for dtype in options.dtypes]
    torch.set_num_threads(1)
    vkcore.compile(torch.nn.ReLU(), (torch.ones(1),))  # so that the workers inherit PyTorch's lazy imports
    gc.freeze()
    counts = {dtype: Counter() for dtype in options.dtypes}
    for verdict in in_workers(tasks, options.workers):
        on_gpu = verdict.samples and not (verdict.cpu_ops or verdict.crashed or verdict.refused)
        counts[verdict.dtype].update(
            exported=int(verdict.samples > 0),
            samples=verdict.samples,
            on_gpu=int(on_gpu),
            wrong=int(bool(verdict.wrong)),
            crashed=int(bool(verdict.crashed)),
            refused=int(bool(verdict.refused)),
        )
        for kind, problems in (("WRONG", verdict.wrong), ("CRASHED", verdict.crashed), ("REFUSED", verdict.refused)):
            if problems:
                print(kind, verdict.name, verdict.dtype, f"({len(problems)} samples)", problems[0], flush=True)
        if options.verbose and verdict.samples:
            print("gpu" if on_gpu else "cpu", verdict.name, verdict.dtype, *sorted(verdict.cpu_ops), flush=True)
    for dtype, count in counts.items():
        print(
            f"{dtype}: {count['exported']} operators exported ({count['samples']} samples), {count['on_gpu']} wholly "
            f"on the GPU ({count['on_gpu'] / max(count['exported'], 1):.1%}), {count['wrong']} wrong, "
            f"{count['crashed']} crashed, {count['refused']} refused"
        )
    return int(any(count["wrong"] or count["crashed"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
