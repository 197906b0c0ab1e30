import functools

import torch

import vkcore
from vkcore.testing import assert_matches_eager, assert_same, module_of

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def test_tensors_made_from_dynamic_sizes():
    def function(x):
        n = x.shape[0]
        return torch.arange(n, -3, -2), torch.arange(0.5, n, 0.1), torch.full((n, 2), n), x * n, x.new_ones(n).bool()

    size = torch.export.Dim("size", max=900)
    assert_matches_elementwise(
        function, (torch.randn(4),), more_args=[(torch.randn(777),)], dynamic_shapes=({0: size},)
    )


def test_a_new_integer_needs_no_new_recording():
    def function(x, start):
        return torch.arange(start, start + 3) * 2, x * start, torch.full((2,), start), x.long() < start

    x = torch.randn(3) * 9
    program = vkcore.compile(module_of(function), (x, 4), dynamic_shapes=(None, torch.export.Dim.DYNAMIC))
    with vkcore.load(program, check=False) as model:
        recordings = []
        for start in (4, 5, 6, 7, 2**40 + 1):
            assert_same(model(x, start), function(x, start))
            recordings.append(model.stats["recordings"])
    assert recordings[-1] == recordings[1] and not program.report.cpu_ops
