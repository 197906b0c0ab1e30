import functools

import torch
import torch.nn.functional as F

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)

PLUGINS = ["vk-conv"]


def test_fold():
    def function(blocks, unbatched):
        return F.fold(blocks, (7, 8), (2, 3), (2, 1), (1, 0), (2, 3)), F.fold(unbatched, (4, 5), 2)

    program = assert_matches_elementwise(function, [torch.randn(2, 18, 8), torch.randn(8, 12)], plugins=PLUGINS)
    assert program.report.ops == {"aten.col2im.default": 2}
