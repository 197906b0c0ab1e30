"""Compares a model that is compiled at int4 with eager PyTorch on the weights that its codes stand for."""

import copy
import functools

from vk_linear4bit import dequantized

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def as_quantized(model, group_size=32):
    reference = copy.deepcopy(model)
    for weight in reference.parameters():
        if weight.ndim == 2 and weight.shape[1] % group_size == 0:
            weight.data = dequantized(weight, group_size).to(weight.dtype)
    return reference


def check(model, args, group_size=32, **options):
    reference = as_quantized(model, group_size)
    return assert_matches_elementwise(
        model, args, reference=reference, quantize="int4", group_size=group_size, **options
    )
