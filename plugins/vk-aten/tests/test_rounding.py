"""Numbers that lie halfway between two results, which drivers round in different ways."""

import math

import torch

import vkcore
from vkcore.testing import module_of


def test_every_tie_and_its_neighbours_round_as_in_pytorch():
    def rounded(x):
        return x.half(), x.bfloat16(), x.round()

    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.half).float()
    integers = torch.cat([torch.arange(100.0), 2.0**23 + torch.arange(-4, 4)])
    ties = torch.cat([(halves[1:] + halves[:-1]) / 2, integers + 0.5, torch.tensor([65520.0])])
    x = torch.cat([ties, *(ties.nextafter(torch.tensor(end)) for end in (0.0, math.inf))])
    x = torch.cat([x, -x])
    with vkcore.load(vkcore.compile(module_of(rounded), (x,), fallback=False)) as model:
        for ours, theirs in zip(model(x), rounded(x), strict=True):
            assert torch.equal(ours.view(torch.int16), theirs.view(torch.int16))
