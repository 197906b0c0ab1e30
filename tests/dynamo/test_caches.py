"""A cache stays on the device between calls, and whatever else writes to the caller's tensor is seen."""

import numpy as np
import pytest
import torch

import vkcore
from vkcore.testing import assert_same

SHAPE = (2, 256, 64)


def step(cache, place, row):
    cache.index_copy_(1, place, row)
    place.add_(1)
    return (cache * row).sum(-1)


def compiled(function, **options):
    return torch.compile(function, backend="vkcore", fullgraph=True, options={"fallback": False} | options)


def run_steps(function, cache, edit=lambda cache: None, eager=step, count=4):
    """Steps beside eager PyTorch, with an edit of both caches after the second."""
    reference, places = cache.clone(), [torch.tensor([0]), torch.tensor([0])]
    for number in range(count):
        row = torch.randn(2, 1, 64)
        assert_same(function(cache, places[0], row), eager(reference, places[1], row))
        assert torch.equal(cache, reference)
        if number == 1:
            edit(cache), edit(reference)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_is_sent_once_until_something_else_writes_to_it(mode, uploads):
    edits = [
        lambda cache: cache[1, 200, 3].add_(9),
        lambda cache: cache.data[1, 200, 3].add_(9),
        lambda cache: np.from_dlpack(cache)[1, 200:, 3].fill(9),
        lambda cache: cache.untyped_storage().fill_(0),
        lambda cache: cache.set_(cache * 2),
    ]
    function = compiled(step)
    with mode():
        run_steps(function, torch.randn(SHAPE))
        assert uploads == [SHAPE]
        for edit in edits:
            uploads.clear()
            run_steps(function, torch.randn(SHAPE), edit)
            assert uploads == [SHAPE] * 2


def test_memory_that_numpy_or_another_process_holds_is_sent_every_time(uploads):
    function, cache = compiled(step), torch.randn(SHAPE)
    array = cache.numpy()
    run_steps(function, cache, lambda edited: (array if edited is cache else edited.numpy())[0, 99].fill(5))
    run_steps(function, torch.from_numpy(array.copy()))
    run_steps(function, torch.randn(SHAPE).share_memory_())
    run_steps(function, torch.randn(3, *SHAPE)[1])
    run_steps(compiled(step, hash_weights=True), torch.randn(SHAPE))
    assert not uploads


def test_a_cache_that_the_graph_also_writes_in_another_way(uploads):
    def decaying(cache, place, row):
        cache[0].mul_(0.5)
        return step(cache, place, row)

    run_steps(compiled(decaying), torch.randn(SHAPE), eager=decaying)
    assert not uploads


def test_two_writes_keep_their_order_and_their_rows(uploads):
    def twice(cache, place, row):
        row = row.clone()
        cache.index_copy_(1, place + 1, row)
        row.neg_()
        return step(cache, place, row) + step(cache, place, row * 2)

    run_steps(compiled(twice), torch.randn(SHAPE), eager=twice)
    assert uploads == [SHAPE]


def test_graphs_share_a_cache_that_one_of_them_made(uploads):
    def begin(row):
        cache = row.new_zeros(SHAPE)
        cache.index_copy_(1, torch.arange(1) + 9, row)
        return cache

    row, total = torch.randn(2, 1, 64), compiled(lambda cache: cache.sum(1))
    cache = compiled(begin)(row)
    assert_same((total(cache), total(cache)), (row[:, 0], row[:, 0]))
    run_steps(compiled(step), cache)
    assert_same(total(cache), cache.sum(1))
    assert uploads == [SHAPE]


def test_a_failed_call_leaves_the_cache_as_it_was():
    function, cache = compiled(step), torch.randn(SHAPE)
    run_steps(function, cache)
    before = cache.clone()
    with pytest.raises(vkcore.VkcoreError, match="range"):
        function(cache, torch.tensor([256]), torch.randn(2, 1, 64))
    assert torch.equal(cache, before)
    run_steps(function, cache)
