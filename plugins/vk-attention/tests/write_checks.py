"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_attention" / "checks"
PLUGINS = ["vk-aten", "vk-attention", "vk-fusion", "vk-prepack", "vk-rope", "vk-asserts"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


HEADS, KV_HEADS = 8, 2


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Cached(torch.nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.q_norm, self.k_norm = torch.nn.RMSNorm(shape[-1], 1e-5), torch.nn.RMSNorm(shape[-1], 1e-5)
        self.register_buffer("keys", periodic(*shape))
        self.register_buffer("values", periodic(*shape))

    def forward(self, q, k, v, cos, sin, mask, *places):
        q, k = rotate(self.q_norm(q).transpose(1, 2), cos, sin), rotate(self.k_norm(k).transpose(1, 2), cos, sin)
        return sdpa(q, *self.update(k, v.transpose(1, 2), *places), mask, enable_gqa=True)

    def update(self, k, v, positions):
        return self.keys.index_copy_(2, positions, k), self.values.index_copy_(2, positions, v)


class Paged(Cached):
    def update(self, k, v, pages, offsets, tables):
        self.keys[pages, :, offsets] = k.transpose(1, 2)
        self.values[pages, :, offsets] = v.transpose(1, 2)
        return [pool[tables].transpose(1, 2).flatten(2, 3) for pool in (self.keys, self.values)]


def step(starts, count, dim, keys):
    """The inputs that both layers take, and the positions."""
    positions, batch = torch.tensor(starts)[:, None] + torch.arange(count), len(starts)
    heads = [periodic(batch, count, number, dim) for number in (HEADS, KV_HEADS, KV_HEADS)]
    angles = periodic(batch, 1, count, dim)
    return (*heads, angles.cos(), angles.sin(), positions[:, None, :, None] >= torch.arange(keys)), positions


def write_cached(name, start, count, dim, keys, **options):
    inputs, positions = step([start], count, dim, keys)
    write(name, Cached(1, KV_HEADS, keys, dim), *inputs, positions[0], precision="fp16", **options)


def write_paged(name, starts, count):
    inputs, positions = step(starts, count, 64, 10 * 32)
    tables = torch.randperm(30)[: 10 * len(starts)].view(-1, 10).int()
    places = tables.gather(1, positions // 32).long(), positions % 32, tables
    write(name, Paged(30, KV_HEADS, 32, 64), *inputs, *places, precision="fp16", feature="paged-cache")


def qkv(heads, queries, keys, dim):
    return periodic(1, heads, queries, dim), periodic(1, 1, keys, dim), periodic(1, 1, keys, dim)


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True, enable_gqa=True)


def attend(q, k, v, mask=None):
    return sdpa(q, k, v, mask, enable_gqa=True)


torch.manual_seed(0)
write("one-query", attend, *qkv(4, 1, 50, 128))
write("one-query-split", attend, *(x.half() for x in qkv(4, 1, 1200, 64)), torch.arange(1200)[None] < 1100)
write("many-queries", causal, *qkv(3, 67, 67, 80))
write("many-queries-half", attend, *(x.half() for x in qkv(2, 70, 300, 128)), periodic(70, 300) < 1)
write_cached("cached-decode", 1100, 1, 64, 1200, feature="cache-write")
write_cached("cached-prompt", 30, 70, 64, 128, feature="cache-write")
write_paged("paged-decode", [3, 32, 299], 1)
write_paged("paged-prompt", [0, 130], 37)
