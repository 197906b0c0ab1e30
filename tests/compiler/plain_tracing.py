"""Compares the programs that compiling gives with and without its reuse of repeated work.

python tests/compiler/plain_tracing.py [OPERATOR ...] does so for PyTorch's operator database.
"""

import hashlib
import logging
import os
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import vkcore
from vkcore.program.graph import Value
from vkcore.testing import module_of


def fingerprint(program):
    """What the program computes, whatever its values are called and however it works out a size."""
    graph, known = program.graph, {}

    def digest(*parts):
        return hashlib.sha1(repr(parts).encode()).hexdigest()

    def describe(item):
        if isinstance(item, tuple):
            return tuple(map(describe, item))
        if not isinstance(item, Value):
            return repr(item)
        if item.size is not None:
            return item.size.expr
        if item not in known:
            source = graph.inputs.index(item) if item.data is None else np.asarray(item.data).tobytes()
            known[item] = digest(source, item.dtype, item.shape, item.mutable and item.name)
        return known[item]

    checks = set()
    for node in graph.nodes:
        call = digest(node.op, describe((node.args, node.norm, node.epilogue)))
        known |= {value: digest(call, number, value.dtype, value.shape) for number, value in enumerate(node.outputs)}
        if not node.outputs and node.op != "aten._assert_tensor_metadata.default":
            checks.add(node.args[1] if node.op == "sym.guard" else call)
    updates = {describe(target): describe(value) for target, value in graph.updates.items()}
    return describe(tuple(graph.outputs)), updates, checks, [symbol[1:] for symbol in program.signature.symbols]


@contextmanager
def plain_tracing():
    with mock.patch.dict(os.environ, VKCORE_PLAIN_TRACING="1"):
        yield


def both_ways(build):
    """The program, the plain one, and whether making the first one fell back on `run_decompositions`."""
    method = torch.export.ExportedProgram.run_decompositions
    with mock.patch.object(
        torch.export.ExportedProgram, "run_decompositions", autospec=True, side_effect=method
    ) as spy:
        program = build()
    with plain_tracing():
        return program, build(), spy.called


def assert_same_program(build):
    program, plain, fell_back = both_ways(build)
    assert not fell_back
    assert program.report.ops == plain.report.ops
    assert fingerprint(program) == fingerprint(plain)
    return program


def compare_operator(name, dtype=torch.float32, samples=4):
    """Returns "same", "fell back", "different" or "untraced". Each sample is called twice, to be reused."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "operators"))
    import op_db

    sys.path.pop(0)
    op = op_db.OPERATORS[name]
    plain_call = mock.patch.object(op_db.database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    with plain_call, warnings.catch_warnings(action="ignore"), torch.no_grad():
        cases = 2 * op_db.cases_of(op, dtype, samples, 0) if op.supports_dtype(dtype, "cpu") else []
        module = module_of(lambda groups: [case(*group) for case, group in zip(cases, groups, strict=True)])

        def build():
            try:
                return vkcore.compile(module, ([op_db.copies(case.tensors) for case in cases],))
            except vkcore.VkcoreError:
                return None

        program, plain, fell_back = both_ways(build)
    if not cases or plain is None:
        return "untraced"
    if program is None or fingerprint(program) != fingerprint(plain):
        return "different"
    return "fell back" if fell_back else "same"


if __name__ == "__main__":
    from torch.testing._internal.common_methods_invocations import op_db as operators

    logging.getLogger("torch").setLevel(logging.CRITICAL)
    for name in sys.argv[1:] or [op.full_name for op in operators]:
        print(compare_operator(name), name, flush=True)
