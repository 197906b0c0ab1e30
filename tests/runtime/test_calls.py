"""What a call accepts, refuses and returns."""

import collections
import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import vkcore
from vkcore import VkcoreError
from vkcore.testing import assert_matches_eager, assert_same, module_of

pytestmark = pytest.mark.usefixtures("basic_plugins")
IDS, SCALE = torch.tensor([1, 2, 3]), torch.ones(3, 1)


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((IDS,), {}, "takes 2 arguments"),
        ((IDS, SCALE, SCALE), {}, "takes 2 arguments"),
        ((IDS, SCALE), {"ids": IDS}, "takes 2 arguments"),
        ((IDS,), {"scales": SCALE}, "takes 2 arguments"),
        (([1, 2, 3], SCALE), {}, "ids must be a torch tensor or a NumPy array, not a list"),
        ((IDS, None), {}, "not a NoneType"),
        ((IDS.int(), SCALE), {}, "ids has dtype int32"),
        ((IDS.numpy().astype(">i8"), SCALE), {}, "ids has dtype >i8"),
        ((IDS.numpy().astype(object), SCALE), {}, "ids has dtype object"),
        ((IDS, SCALE.to_sparse()), {}, "must be a dense"),
        ((IDS, SCALE.to("meta")), {}, "holds data"),
        ((IDS, nn.UninitializedParameter()), {}, "holds data"),
        ((np.ma.masked_equal(IDS.numpy(), 2), SCALE), {}, "ids has masked elements"),
        ((IDS[None], SCALE), {}, "ids has rank 2"),
        ((IDS, torch.ones(3, 2)), {}, r"scale has shape \[3, 2\]"),
        ((IDS, torch.ones(4, 1)), {}, r"scale.shape\[0\] is 4, but must be 3 to agree with ids.shape\[0\]"),
        ((IDS[:0], SCALE[:0]), {}, "below its lower bound of 1"),
        ((IDS.repeat(22), SCALE.repeat(22, 1)), {}, "above its upper bound of 64"),
        ((torch.tensor([1, 10, 3]), SCALE), {}, "10"),
        ((torch.tensor([1, -1, 3]), SCALE), {}, "-1"),
        ((torch.tensor([1, 2**40, 3]), SCALE), {}, str(2**40)),
    ],
)
def test_a_refused_call_names_its_cause_and_changes_nothing(model, eager, args, kwargs, cause):
    assert_same(model(IDS, SCALE), eager(IDS, SCALE))
    with pytest.raises(VkcoreError, match=cause) as caught:
        model(*args, **kwargs)
    assert "reset" not in str(caught.value)
    assert_same(model(scale=SCALE, ids=IDS), eager(IDS, SCALE))


def test_a_closed_model_refuses_everything(model):
    pending = model.submit(IDS, SCALE)
    model.close()
    model.close()
    for use in (lambda: model(IDS, SCALE), model.reset, lambda: model.read_buffer("total"), pending.result):
        with pytest.raises(VkcoreError, match="closed"):
            use()


def test_buffers_persist_and_reset(model, eager):
    fresh = copy.deepcopy(eager)
    for count in (1, 64, 3):
        args = eager.inputs(count)
        assert_same(model(*args), eager(*args))
    assert_same(torch.from_numpy(model.read_buffer("total")), eager.total)
    model.reset()
    assert_same(model(IDS, SCALE), fresh(IDS, SCALE))


def test_results_belong_to_the_caller_and_follow_the_kind_of_the_inputs(model, eager):
    backwards = IDS.numpy()[::-1]
    first, expected = model(backwards, np.broadcast_to(np.float32(1), (3, 1))), eager(IDS.flip(0), SCALE)
    model(IDS, SCALE)
    model.close()
    assert isinstance(first, np.ndarray) and first.flags.writeable
    assert_same(torch.from_numpy(first), expected)


def test_inputs_of_any_layout_or_subclass(model, eager):
    scale = torch.randn(3, 1)
    packed = np.zeros((3, 1), [("flag", "u1"), ("scale", "f4")])
    packed["scale"] = scale
    for given in (packed["scale"], np.ma.array(scale.numpy()), nn.Parameter(scale), torch._neg_view(-scale)):
        assert_same(model(IDS, given), eager(IDS, scale))


def test_queued_calls_run_in_order(program, eager):
    calls = [eager.inputs(count) for count in (2, 2, 2, 64, 5, 2, 2, *range(1, 40))]
    expected = [eager(*args) for args in calls]
    with vkcore.load(program, check=False) as model:
        pending = []
        for ids, scale in calls:
            pending.append(model.submit(ids, scale))
            scale.zero_()
        assert_same([item.result() for item in reversed(pending)], expected[::-1])


def test_a_call_queued_behind_a_fault_fails_too_and_changes_nothing(program, eager):
    with vkcore.load(program, check=False) as model:
        bad, behind = model.submit(IDS + 10, SCALE), model.submit(IDS, SCALE)
        with pytest.raises(VkcoreError, match="queued before"):
            behind.result()
        with pytest.raises(VkcoreError, match="embedding"):
            bad.result()
        assert_same(model(IDS, SCALE), eager(IDS, SCALE))


def test_a_fault_after_a_write_says_so_and_reset_recovers():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(4))

        def forward(self, at, x):
            self.cache.index_put_((at,), x)
            return x[self.cache.long()]

    at = torch.tensor([0, 2])
    with vkcore.load(vkcore.compile(Late(), (at, torch.ones(2)), fallback=False)) as model:
        with pytest.raises(VkcoreError, match=r"already written.*reset\(\)"):
            model(at, torch.tensor([1.0, 7.0]))
        model.reset()
        assert_same(model(at + 1, torch.tensor([0.0, 1.0])), Late()(at + 1, torch.tensor([0.0, 1.0])))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.gather(0, i),
        lambda x, i: x[i],
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.scatter(0, i, x[:2]),
        lambda x, i: x.index_put((i,), x[:2]),
        lambda x, i: nn.functional.embedding(i, x[:, None]),
    ],
)
def test_indices_computed_on_the_gpu_are_checked(function):
    x, good = torch.randn(5), torch.tensor([0, 2])
    with vkcore.load(vkcore.compile(module_of(lambda x, i: function(x, i * 2)), (x, good), fallback=False)) as model:
        for bad in (3, -3, 2**31, 2**61):
            with pytest.raises(VkcoreError, match=str(2 * bad)):
                model(x, torch.tensor([0, bad]))
        assert_same(model(x, good), function(x, good * 2))


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


torch.export.register_dataclass(Batch, serialized_type_name="tests.Batch")


def test_nested_inputs_and_outputs():
    def function(items, batch, mode, *, named):
        a, (b, c) = items
        pair = Pair(a + named["u"], [b, None, 3])
        return {"pair": pair, "batch": Batch(batch.y * c, batch.x), 7: (mode, a, a)}

    x = torch.randn(6, 2)
    args, kwargs = ([x[0], (x[1], x[2])], Batch(x[3], x[4]), "fast"), {"named": {"u": x[5]}}
    with vkcore.load(vkcore.compile(module_of(function), args, kwargs, fallback=False)) as model:
        result = model(*args, **kwargs)
        assert_same(result, function(*args, **kwargs))
        assert result["pair"]._fields == Pair._fields and isinstance(result["batch"], Batch)
        result[7][1].zero_()
        assert result[7][2].all() and x.all()
        wrong = {
            "items must be a list of 2": ((x[0], *args[1:]), kwargs),
            r"items\[1\] must be a tuple of 2": (([x[0], (x[1],)], *args[1:]), kwargs),
            "batch must be a Batch": ((args[0], x, "fast"), kwargs),
            "mode was fixed at 'fast'": ((*args[:2], "slow"), kwargs),
            "named must be a dict with the keys": (args, {"named": {"v": x[5]}}),
        }
        for cause, (bad_args, bad_kwargs) in wrong.items():
            with pytest.raises(VkcoreError, match=cause):
                model(*bad_args, **bad_kwargs)


def test_plain_integers():
    program = vkcore.compile(module_of(lambda x, n: (x + n, n * n)), (IDS, 4), dynamic_shapes=(None, Dim.DYNAMIC))
    with vkcore.load(program) as model:
        assert_same(model(IDS, np.int32(9)), (IDS + 9, 81))
        for bad, cause in ((2.0, "Python int"), (True, "Python int"), (2**63, "64 bits"), (2**40, "64 bits")):
            with pytest.raises(VkcoreError, match=cause):
                model(IDS, bad)


def test_mutated_inputs():
    def function(x, y):
        x[0].add_(y[1])
        return x * y

    x, y = torch.randn(2, 3), torch.randn(2, 3)
    with vkcore.load(assert_matches_eager(function, (x, y))) as model:
        strided, expected = torch.zeros(3, 4), torch.zeros(3, 4)
        assert_same((model(strided.t()[::2], y), strided), (function(expected.t()[::2], y), expected))
        array = np.zeros((2, 3), np.float32)
        model(array, y.numpy())
        assert array[0].tolist() == y[1].tolist()
        array.flags.writeable = False
        for bad, cause in (((array, y), "read-only"), ((x[0].expand(2, 3), y), "broadcast"), ((x, x), "shares memory")):
            with pytest.raises(VkcoreError, match=cause):
                model(*bad)


class AcrossFallbacks(nn.Module):
    """A float64 tanh runs in PyTorch, so each `detour` ends a partition."""

    def __init__(self):
        super().__init__()
        for name in ("early", "late", "host", "left", "right"):
            self.register_buffer(name, torch.randn(4))

    def forward(self, x, at):
        def detour(y):
            return y.double().tanh().float()

        self.early.index_put_((at,), x[:1])
        y = detour(self.early + self.late)
        self.host.copy_(detour(self.host) + y)
        self.late.mul_(detour(y * 2))
        left = self.left.clone()
        self.left.copy_(self.right)
        self.right.copy_(left)
        return self.late + self.early * self.host + self.left, self.late


def test_buffers_across_cpu_fallbacks():
    args, *more = [(torch.randn(4), torch.tensor([at])) for at in (0, 3, 1, 3)]
    program = assert_matches_eager(AcrossFallbacks(), args, more_args=more, fallback=True)
    assert program.report.partitions > 1
    with vkcore.load(program) as model:
        first = model(*args)
        model(*more[0])
        model.reset()
        assert_same(model(*args), first)


def test_a_failure_in_pytorch_is_a_vkcore_error():
    program = vkcore.compile(module_of(lambda x, i: x[i] + 1), (torch.ones(4, dtype=torch.float64), IDS))
    with vkcore.load(program) as model, pytest.raises(VkcoreError, match=r"aten.index.*out of bounds"):
        model(torch.ones(4, dtype=torch.float64), IDS + 5)


def test_load_refuses_what_is_no_program_or_device(program):
    with pytest.raises(VkcoreError, match="not a Linear"):
        vkcore.load(nn.Linear(1, 1))
    for device in (99, -1, "no such card", 0.5):
        with pytest.raises(VkcoreError, match="No device matches"):
            vkcore.load(program, device)


def test_cpu_ops_ignore_the_callers_autocast_and_take_fields_of_records():
    layer, records = torch.nn.Linear(3, 2).requires_grad_(False), np.ones(3, [("flag", "u1"), ("x", "f4")])
    expected = layer(torch.ones(3))
    with vkcore.load(vkcore.compile(layer, (torch.ones(3),), plugins=[])) as model, torch.autocast("cpu"):
        assert_same(torch.from_numpy(model(records["x"])), expected)
