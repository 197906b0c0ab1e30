"""Core ATen is covered, and the docs say what the registry holds."""

import runpy
from pathlib import Path

import torch

from vkcore.compiler.capture.decompositions import table_for
from vkcore.program import aten
from vkcore.registry import selection
from vkcore.testing import assert_matches_eager

LEFT_OUT = ("backward", "_fft_", "aten.rand", "aten.nonzero.")
# The compiler answers these from the shapes, or has the host read one element.
SCALAR_QUERIES = ("aten.sym_", "aten._local_scalar_dense.")


def test_every_core_op_has_a_kernel_or_a_decomposition():
    registry = selection.for_compile(None, ())
    names = [name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    ops = [aten.lookup(name if name.count(".") > 1 else f"{name}.default") for name in names]
    core = [op for op in ops if op and torch.Tag.core in op.tags]
    assert len(core) > 150
    missing = {
        str(op)
        for op in core
        if str(op) not in registry.impls
        and op not in table_for(registry)
        and not any(part in str(op) for part in LEFT_OUT + SCALAR_QUERIES)
    }
    # These mutate, so no functional graph holds them. The next test runs them.
    assert missing == {"aten.atan2.out", "aten.resize_.default", "aten._native_batch_norm_legit.default"}


def test_core_ops_without_a_kernel_of_their_own_run_on_the_gpu():
    def function(x, vector, index):
        ops, mean, variance = torch.ops.aten, vector.clone(), vector.abs()
        return (
            (ops._cdist_forward(x, x + 1, 3.0, None), ops._pdist_forward(x, 2.0), ops.native_dropout(x, 0.5, False)),
            ops._embedding_bag(x, index, index[:2] * 2, False, 2)[0],
            (ops.atan2.out(x, vector, out=torch.empty(4, 3)), x.t().clone().resize_(2, 5), ops.var.dim(x, [0])),
            (ops._native_batch_norm_legit(x, None, None, mean, variance, True, 0.1, 1e-5)[0], mean, variance),
            (ops.squeeze.dim(x[:1], 0), ops.avg_pool1d(x[None], [2]), ops.adaptive_avg_pool1d(x[None], [2])),
        )

    assert_matches_eager(function, (torch.randn(4, 3), torch.randn(3), torch.tensor([0, 1, 3, 1, 2])))


def test_the_operator_table_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/operator_table.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run python scripts/operator_table.py"
