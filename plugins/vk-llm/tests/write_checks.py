"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import numpy as np
import torch
from vk_llm.batch_sampler import BatchSampler
from vk_llm.sampling import GREEDY, Sampling
from vk_llm.slot_sampling import settings_row
from vk_llm.torch_op import sample

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_llm" / "checks"
PLUGINS = ["vk-llm"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


VOCABULARY = 50_257
SAMPLINGS = [GREEDY, Sampling(1.0, seed=1), Sampling(2.0, 40, seed=2), Sampling(1.5, 0, 0.9, seed=3)]


def draw(logits, *settings):
    return [sample(logits, words) for words in settings]


torch.manual_seed(0)
logits = periodic(VOCABULARY) * 2
words = [torch.frombuffer(bytearray(sampling.encode(7)), dtype=torch.int64) for sampling in SAMPLINGS]
write("sample", draw, logits, *words)
rows = np.stack([settings_row(one, slot, logprobs=None, is_masked=False) for slot, one in enumerate(SAMPLINGS)])
rows[:, 0] = 7
write("sample-batch", BatchSampler(VOCABULARY, 4), periodic(4, VOCABULARY) * 2, torch.from_numpy(rows))
