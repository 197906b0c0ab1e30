"""Results of classes that export does not know, and Python numbers as arguments."""

import dataclasses
import math
import subprocess
import sys

import pytest
import torch
import transformers
from torch.export import Dim

import vkcore
from vkcore.testing import assert_matches_eager, assert_same, module_of


class Store:
    def __init__(self, x):
        self.keys, self.length, self.empty, self._private = [x + 1], x.shape[0], None, x
        self.dtype, self.maker, self.module, self.itself = x.dtype, Store, torch.nn.Linear(2, 2), self


@dataclasses.dataclass(slots=True)
class Pair:
    first: torch.Tensor
    store: Store


class Fields(dict):
    __getattr__ = dict.__getitem__


def test_objects_come_back_with_their_attributes():
    def function(x):
        return {"pair": Pair(x * 2, Store(x)), "fields": Fields(y=-x)}

    more = [(torch.randn(1),), (torch.randn(5),)]
    program = assert_matches_eager(function, (torch.randn(3),), more_args=more, dynamic_shapes=({0: Dim("n")},))
    with vkcore.load(program) as model:
        result = model(torch.ones(2))
    store = result["pair"].store
    assert type(result) is dict and vars(store).keys() == {"keys", "length", "empty"}
    assert (store.keys[0].tolist(), store.length, result["pair"].first.tolist()) == ([2, 2], 2, [2, 2])
    assert isinstance(result["fields"], dict) and result["fields"].y is result["fields"]["y"]
    with pytest.raises(AssertionError, match="keys"):
        assert_same(store, Store(torch.zeros(2)))


def test_an_object_with_nothing_to_return_is_refused():
    with pytest.raises(vkcore.VkcoreError, match="objects that hold them"):
        vkcore.compile(module_of(lambda x: (x, object())), (torch.ones(2),))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_stock_causal_model(kind, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, **sizes, head_dim=16, num_hidden_layers=1, vocab_size=50)
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(50, (1, 7))
    options = {"dynamic_shapes": ({1: Dim.AUTO},), "more_args": [(ids[:, :3],), (ids[:, :1],)]}
    assert_matches_eager(model, (ids,), **options).save(tmp_path / "model.vkp")
    assert b"transformers" not in (tmp_path / "model.vkp").read_bytes()
    code = (
        "import sys, numpy, vkcore; out = vkcore.load(sys.argv[1])(numpy.ones((1, 4), 'int64'));"
        "assert out.logits is out['logits'] is out[0] and out.loss is None and 'torch' not in sys.modules;"
        "assert out[1].layers[0].keys.shape == (1, 1, 4, 16)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.vkp"], check=True)


def test_python_numbers_stand_in_for_tensors_with_no_axes():
    def function(step, rate, flag):
        return step + 1, rate * 2, ~flag

    example = torch.tensor(3, dtype=torch.int16), torch.tensor(0.5).half(), torch.tensor(True)
    with vkcore.load(vkcore.compile(module_of(function), example, fallback=False)) as model:
        for rate in (7, 0.1, -math.inf):
            expected = function(torch.tensor(-999, dtype=torch.int16), torch.tensor(rate).half(), torch.tensor(False))
            assert_same(model(-999, rate, False), expected, tolerance=0)
        for bad, message in [
            ((1.5, 1, True), "step is a Python float"),
            ((True, 1, True), "step is a Python bool"),
            ((1, 1, 1), "flag is a Python int"),
            ((40_000, 1, True), "step does not fit in int16"),
            ((10**30, 1, True), "step does not fit"),
            ((1, 70_000, True), "rate does not fit in float16"),
            ((1, 10**400, True), "rate does not fit"),
        ]:
            with pytest.raises(vkcore.VkcoreError, match=message):
                model(*bad)
