"""Several methods over one copy of the weights and buffers, and buffers whose size `load` chooses."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import vkcore
from vkcore import VkcoreError
from vkcore.testing import assert_same

WIDTH = 512
X, Y = torch.ones(6, WIDTH), torch.ones(2, WIDTH)


class Coder(nn.Module):
    """`encode` fills a memory that `decode` only reads. Both use one large weight."""

    def __init__(self):
        super().__init__()
        self.shared, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)
        self.register_buffer("memory", torch.zeros(6, WIDTH))
        self.calls = torch.zeros(())  # a plain attribute, and not a buffer
        self.requires_grad_(False)

    def encode(self, x):
        self.memory.copy_(self.shared(x))
        self.calls = self.calls + 1

    def decode(self, y, scale=1.0):
        return functional.linear(self.shared(y), self.memory) * scale + self.calls

    def total(self):
        return self.memory.sum(0)

    def store(self, x):
        self.memory.copy_(x)

    def recall(self):
        return self.memory


METHODS = {
    "encode": dict(args=(X,)),
    "decode": dict(args=(Y,), kwargs={"scale": 0.5}, dynamic_shapes={"y": {0: Dim("rows", max=9)}, "scale": None}),
}


@pytest.fixture(scope="module")
def coder():
    torch.manual_seed(0)
    more = {"store": dict(args=(X,)), "recall": {}, "head": dict(args=(Y,))}
    return (module := Coder()), vkcore.compile(module, methods=METHODS | more, fallback=False, metadata={"a": "é"})


@pytest.mark.parametrize("source", ["memory", "file", "pickle"])
def test_methods_share_their_weights_and_buffers(coder, source, tmp_path):
    eager, program = copy.deepcopy(coder[0]), coder[1]
    program.save(path := tmp_path / "coder.vkp")
    weight_bytes = eager.shared.weight.nbytes
    assert weight_bytes < path.stat().st_size < 1.1 * weight_bytes
    with vkcore.load({"memory": program, "file": path, "pickle": pickle.loads(pickle.dumps(program))}[source]) as model:
        assert weight_bytes < model.stats["device_bytes"] < 1.2 * weight_bytes
        assert (list(model.methods), dict(model.metadata)) == ([*METHODS, "store", "recall", "head"], {"a": "é"})
        for rows in (2, 5, 1):
            x, y = torch.randn(6, WIDTH), torch.randn(rows, WIDTH)
            assert model.methods["encode"](x) is eager.encode(x)
            assert_same(model.methods["decode"](y, scale=0.5), eager.decode(y, scale=0.5))
        assert_same(torch.from_numpy(model.read_buffer("memory")), eager.memory)
        assert_same(model.methods["head"](Y), eager.head(Y))
        model.methods["store"](x)
        assert_same(model.methods["recall"](), x, 0)
        model.reset()
        assert not model.methods["decode"](y, scale=0.5).any()


def test_a_method_keeps_its_model_alive_and_has_a_report(coder):
    module, program = coder
    assert_same(vkcore.load(program).methods["head"](Y), module.head(Y))
    assert program.methods["head"].report.ops["aten.linear.default"] == 1 < program.report.ops["aten.linear.default"]
    assert {node.scope for node in program.methods["head"].graph.nodes} <= {"head", ""}


@pytest.mark.parametrize(("more", "dtype"), [({}, "float16"), ({"total": {}}, "float32")])
def test_a_buffer_is_halves_only_if_every_method_allows_it(more, dtype):
    module = Coder()
    with vkcore.load(vkcore.compile(module, methods=METHODS | more, precision="fp16", fallback=False)) as model:
        model.methods["encode"](x := torch.randn(6, WIDTH)), module.encode(x)
        assert_same(model.methods["decode"](x, scale=0.5), module.decode(x, scale=0.5), 5e-3)
        assert model.read_buffer("memory").dtype == dtype


def test_a_buffer_that_a_cpu_op_reads_is_shared_too():
    class Spectral(Coder):
        def total(self):
            return self.memory.double().sum()

    module = Spectral()
    with vkcore.load(vkcore.compile(module, methods=METHODS | {"total": {}})) as model:
        model.methods["encode"](X), module.encode(X)
        assert_same(model.methods["total"](), module.total(), 1e-4)
        assert_same(model.methods["decode"](Y, scale=0.5), module.decode(Y, scale=0.5))


def test_calling_the_wrong_way_is_refused(coder):
    with vkcore.load(coder[1]) as model:
        with pytest.raises(VkcoreError, match=r"model.methods\[NAME\], of: encode, decode"):
            model(X)
        with pytest.raises(VkcoreError, match="no method 'code'"):
            model.methods["code"]
        with pytest.raises(VkcoreError, match=r"y.shape\[0\] is 10"):
            model.methods["decode"](torch.ones(10, WIDTH), scale=0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(methods={}), "an entry for each method"),
        (dict(methods={"absent": {}}), "no method or submodule named 'absent'"),
        (dict(methods={"encode": (X,)}), "takes a dict"),
        (dict(methods={"encode": dict(args=X)}), "must be a tuple"),
        (dict(methods=METHODS, args=(X,)), "its own args"),
        (dict(methods=METHODS, metadata={"a": 1}), "all text"),
        (dict(methods=METHODS, dynamic_buffers={"absent": {0: Dim("n")}}), "no such buffer"),
        (dict(methods=METHODS, dynamic_buffers={"memory": {0: Dim.AUTO}}), "named Dims"),
    ],
)
def test_compiling_the_wrong_way_is_refused(arguments, message):
    with pytest.raises(VkcoreError, match=message):
        vkcore.compile(Coder(), **arguments)


def test_state_in_a_plain_attribute_is_shared_and_state_in_a_list_is_refused():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.history = torch.zeros(3), [torch.zeros(3)]

        def keep(self, x):
            self.last = x * 2

        def file(self, x):
            self.history[0] = x * 2

        def forward(self, x):
            return x + self.last + self.history[0]

    module, example = Plain(), dict(args=(x := torch.randn(3),))
    with vkcore.load(vkcore.compile(module, methods={"keep": example, "forward": example}, fallback=False)) as model:
        model.methods["keep"](x)
        assert_same(model(x), x * 3)
    assert not module._buffers and not module.last.any()
    with pytest.raises(VkcoreError, match=r"file replaces self.history\[0\]"):
        vkcore.compile(module, methods={"file": example, "forward": example})


class Ring(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("rows", torch.zeros(size, 4))
        self.register_buffer("ages", torch.zeros(size))

    def forward(self, x, place):
        self.rows.index_copy_(0, place, x)
        self.ages = self.ages + torch.arange(self.ages.shape[0])
        return self.rows.mean(0), self.ages * 2


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    size, stages = Dim("size", min=2, max=100), []
    buffers, example = {"rows": {0: size}, "ages": {0: size}}, (torch.ones(1, 4), torch.tensor([0]))
    program = vkcore.compile(Ring(5), example, dynamic_buffers=buffers, fallback=False, progress=stages.append)
    assert stages[0] == "tracing" and len(stages) == len(set(stages)) > 3
    program.save(path := tmp_path_factory.mktemp("ring") / "ring.vkp")
    return path


@pytest.mark.parametrize("size", [None, 2, 100])
def test_load_chooses_the_size_of_dynamic_buffers(ring, size):
    eager = Ring(size or 5)
    with vkcore.load(ring, sizes=size and {"size": size}) as model:
        for place in (0, len(eager.rows) - 1):
            args = torch.randn(1, 4), torch.tensor([place])
            assert_same(model(*args), eager(*args))
        assert_same(torch.from_numpy(model.read_buffer("rows")), eager.rows)
        with pytest.raises(VkcoreError, match="out of range"):
            model(args[0], args[1] + 1)


@pytest.mark.parametrize(
    ("sizes", "message"), [({"size": 101}, "from 2 to 100"), ({"n": 3}, "It has: size"), (7, "dict")]
)
def test_a_size_that_the_program_lacks_is_refused(ring, sizes, message):
    with pytest.raises(VkcoreError, match=message):
        vkcore.load(ring, sizes=sizes)


def test_a_dynamic_buffer_must_start_as_zeros():
    (module := Ring(5)).ages[2] = 1
    with pytest.raises(VkcoreError, match="only zeros"):
        vkcore.compile(module, (torch.ones(1, 4), torch.tensor([0])), dynamic_buffers={"ages": {0: Dim("n")}})
