import copy

import numpy as np
import pytest
import torch
from vk_llm.skeleton import Skeleton
from vk_llm.step import Probe

from vkcore import VkcoreError
from vkcore.plugin import PackedWeight


def stored(llama):
    return {key: x for key, x in llama.state_dict().items() if key != "lm_head.weight"}


def test_a_filled_skeleton_is_the_model(llama, eager_greedy):
    skeleton = Skeleton(copy.deepcopy(llama.config))
    assert all(weight.is_meta for weight in skeleton.model.parameters())
    for key, x in stored(llama).items():
        skeleton.fill(key, x)
    model = skeleton.finish()
    assert model.lm_head.weight.data_ptr() == llama.lm_head.weight.data_ptr()
    logits = model.float()(torch.tensor([[5, 6, 7]])).logits[0, -1]
    torch.testing.assert_close(logits, eager_greedy([5, 6, 7], 1)[1])


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(
    "change, message",
    [
        ({"model.norm.weight": None}, "Tiny lacks weights.*model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight has the shape \[3\], not \[64\]"),
        ({"model.norm.bias": torch.ones(64)}, "model.norm.bias, for which"),
    ],
)
def test_weights_that_do_not_fit_are_named(llama, change, message, is_early):
    weights = {key: x for key, x in (stored(llama) | change).items() if x is not None}
    skeleton = Skeleton(copy.deepcopy(llama.config), "Tiny")
    with pytest.raises(VkcoreError, match=message):
        if is_early:
            skeleton.check({key: x.shape for key, x in weights.items()})
        else:
            for key, x in weights.items():
                skeleton.fill(key, x)
            skeleton.finish()


def test_probing_widens_no_packed_weight(llama, monkeypatch):
    skeleton = Skeleton(copy.deepcopy(llama.config))
    for key, x in stored(llama).items():
        if x.ndim == 2 and "up_proj" not in key:
            packed = PackedWeight.pack(np.ones(x.shape, np.uint8), np.ones((len(x), 1), np.float16), bits=4)
            skeleton.fill(key, packed, columns=np.arange(x.shape[1])[::-1])
        else:
            skeleton.fill(key, x)
    monkeypatch.setattr(PackedWeight, "dequantize", lambda _: pytest.fail("a weight was widened"))
    probe = Probe.of(skeleton.finish())
    assert (probe.vocabulary, probe.layers[0].keys.shape) == (258, (1, 2, 1, 16))
