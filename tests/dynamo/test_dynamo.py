"""torch.compile(module, backend="vkcore")."""

import copy
import gc

import pytest
import torch
from torch import nn

import vkcore
from vkcore.dynamo import watch
from vkcore.runtime.vulkan.device import open_device
from vkcore.testing import assert_same


def on_vulkan(model, **arguments):
    return torch.compile(model, backend="vkcore", **{"options": {"fallback": False}} | arguments)


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 6), nn.Linear(6, 3)

    def forward(self, x):
        y = self.first(x).relu()
        torch._dynamo.graph_break()
        return {"y": self.second(y).view(x.shape[0] * 3), "rows": x.shape[0]}


@torch.no_grad()
def test_graph_breaks_and_changing_shapes(programs):
    model = Broken()
    compiled = on_vulkan(model)
    for rows in (2, 5, 7, 33, 2):
        x = torch.randn(rows, 8)
        assert_same(compiled(x), model(x))
    assert [program.report.partitions for program in programs] == [1] * 4  # two graphs, fixed and then dynamic
    assert_same(compiled(x[:1]), model(x[:1]))


@torch.no_grad()
def test_weights_are_never_stale(programs):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    compiled, x = on_vulkan(model), torch.randn(3, 4)
    edits = [
        lambda: None,
        lambda: model[0].weight.data[1, 2].add_(1),
        lambda: model[1].running_mean.numpy().fill(2),
        lambda: model.load_state_dict({name: item + 1 for name, item in model.state_dict().items()}),
        lambda: setattr(model[0].bias, "data", torch.randn(4)),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(4, 4))),
        lambda: model[0].weight.mul_(2),
    ]
    for edit in edits:
        edit()
        for _ in range(2):
            assert_same(compiled(x), model(x))
    assert len(programs[0].graph.inputs) == 1, "weights that stand still are compiled in"
    count = len(programs)
    for edit in edits:
        edit()
        assert_same(compiled(x), model(x))
    assert len(programs) == count, "weights that keep changing stop causing compiles"


LARGE_EDITS = {
    "one element": lambda weight: weight[3, 5].add_(1),
    "all, through data": lambda weight: weight.data.add_(0.1),
    "all, through NumPy": lambda weight: weight.detach().numpy().fill(1),
    "other memory": lambda weight: setattr(weight, "data", weight.data * 2),
}


@pytest.mark.parametrize("edit", LARGE_EDITS)
@pytest.mark.parametrize("is_transposed", [False, True])
@torch.no_grad()
def test_a_large_weight_is_not_hashed_and_its_changes_are_seen(edit, is_transposed, monkeypatch, programs):
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(3, 64)
    model[0].weight.data = model[0].weight.data.T if is_transposed else model[0].weight.data
    compiled = on_vulkan(model)
    compiled(x)
    with monkeypatch.context() as patch:
        patch.setattr(watch, "digest_of", None)
        assert_same(compiled(x), model(x))
    model[0].weight.mul_(1)
    compiled(x)
    assert len(programs) == 1, "writing the same values is no change"
    LARGE_EDITS[edit](model[0].weight)
    assert_same(compiled(x), model(x))


@torch.no_grad()
def test_hash_weights_sees_one_element_written_through_data():
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(3, 64)
    compiled = on_vulkan(model, options={"hash_weights": True, "fallback": False})
    compiled(x)
    model[0].weight.data[0, 1] += 1
    assert_same(compiled(x), model(x))


@torch.no_grad()
def test_all_graphs_share_one_copy_of_the_weights_and_give_their_reports(programs):
    class Twice(nn.Linear):
        def forward(self, x):
            y = super().forward(x).tanh()
            torch._dynamo.graph_break()
            return super().forward(y)

    gc.collect()
    model, reports, used = Twice(2048, 2048), [], open_device(None).heap_use
    before = sum(used)
    compiled = on_vulkan(model, options={"report": reports.append, "check": False, "fallback": False})
    for rows in (2, 3, 1):
        assert_same(compiled(x := torch.randn(rows, 2048)), model(x))
    assert [report.partitions for report in reports] == [1] * 6
    assert model.weight.nbytes < sum(used) - before < 2 * model.weight.nbytes
    assert all(value.data is None or value.data.size <= 2048 for one in programs for value in one.graph.values())


@torch.no_grad()
def test_two_modules_that_share_a_graph_keep_their_own_weights():
    models, x = [nn.Sequential(nn.Linear(4, 4)) for _ in range(2)], torch.randn(3, 4)
    compiled = on_vulkan(lambda model, x: model(x))
    for model in models + models[:1]:
        assert_same(compiled(model, x), model(x))


@torch.no_grad()
def test_writes_reach_the_modules_buffers_and_the_callers_tensors():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))
            self.scale = nn.Parameter(torch.randn(3))

        def forward(self, x):
            self.total += x.mul_(self.scale)
            return self.total * 2

    model, x = Counter(), torch.randn(3)
    reference, y = copy.deepcopy(model), x.clone()
    compiled = on_vulkan(model)
    for _ in range(3):
        assert_same((compiled(x), x, model.total), (reference(y), y, reference.total))


def test_views_and_layouts_survive_a_graph_break():
    def function(x):
        row, doubled = x[0], x.t() * 2
        column = doubled.add_(1).split(1, dim=1)[1]
        torch._dynamo.graph_break()
        row.add_(1)
        column.zero_()
        return doubled.t().view(-1)

    x = torch.randn(3, 4)
    y = x.clone()
    assert_same((on_vulkan(function)(x), x), (function(y), y))


def test_a_returned_input_is_written_once():
    def function(x):
        return x.add_(1).view(-1), x * 2

    x = torch.zeros(2, 3)
    flat, doubled = on_vulkan(function)(x)
    assert flat.data_ptr() == x.data_ptr()
    assert_same((x, doubled), (torch.ones(2, 3), torch.full((2, 3), 2.0)))


def test_changing_numbers():
    def function(x, count, scale):
        return x[:count] * scale + count

    compiled, x = on_vulkan(function, options={}), torch.randn(9)
    for count, scale in ((4, 0.5), (5, 1.5), (2, -3.0), (1, 2.0), (20, 2.0)):
        assert_same(compiled(x, count, scale), function(x, count, scale))


def test_backward_is_refused():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4, requires_grad=True)
    y = on_vulkan(model)(x)
    assert_same(y.detach(), model(x).detach())
    with pytest.raises(vkcore.VkcoreError, match="inference"):
        (y + x).sum().backward()


def test_a_bad_index_is_reported_and_the_next_call_works():
    model = nn.Sequential(nn.Embedding(5, 4))
    compiled = on_vulkan(model, dynamic=True)
    with torch.inference_mode():
        with pytest.raises(vkcore.VkcoreError, match="range"):
            compiled(torch.tensor([1, 7]))
        assert_same(compiled(torch.tensor([1, 4, 0])), model(torch.tensor([1, 4, 0])))


def test_unknown_options_are_refused():
    with pytest.raises(vkcore.VkcoreError, match="Unknown option: speed"):
        on_vulkan(lambda x: x + 1, options={"speed": 11})(torch.ones(2))


def test_every_mode_is_taken_and_an_unknown_one_is_refused():
    x = torch.randn(3)
    for mode in torch._inductor.list_mode_options():
        assert_same(torch.compile(lambda x: x + 1, backend="vkcore", mode=mode)(x), x + 1)
    with pytest.raises(Exception, match="Unknown mode: 'fastest'"):
        torch.compile(lambda x: x + 2, backend="vkcore", mode="fastest")(x)


@torch.no_grad()
def test_each_of_many_like_blocks_is_compiled_once_and_freed_with_its_module(programs):
    gc.collect()
    used, x = open_device(None).heap_use, torch.randn(3, 1024)
    blocks, before = [nn.Sequential(nn.Linear(1024, 1024)) for _ in range(6)], sum(used)
    compiled = on_vulkan(lambda block, x: block(x))
    for _ in range(3):
        assert_same([compiled(block, x) for block in blocks], [block(x) for block in blocks])
    assert [len(program.graph.inputs) for program in programs] == [1] * 6
    held = sum(used) - before
    del blocks[1:]
    gc.collect()
    assert sum(used) - before <= held - 5 * blocks[0][0].weight.nbytes


@torch.no_grad()
def test_a_new_module_on_every_call_stops_causing_compiles(programs):
    compiled, x = on_vulkan(lambda block, x: block(x)), torch.randn(3, 4)
    for _ in range(12):
        block = nn.Sequential(nn.Linear(4, 4))
        assert_same(compiled(block, x), block(x))
    assert len(programs) <= 6
