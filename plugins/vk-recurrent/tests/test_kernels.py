"""Each kernel against its op in PyTorch, and those ops against the plain formulas. No model library is needed."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from vk_recurrent.torch_ops import causal_convolution, delta_rule, selective_scan

import vkcore
from vkcore.plugin import tuning
from vkcore.runtime.profiling import profile
from vkcore.testing import assert_matches_eager, assert_same, module_of

# The start and the padding of each sequence's chunk, by the chunk's rows.
CHUNKS = {
    21: [(0, 0), (7, 0), (0, 5), (3, 19)],
    37: [(0, 0), (7, 8), (0, 13), (3, 36)],  # enough for the delta rule to take blocks of tokens
    1: [(0, 0), (9, 0), (1, 0), (2**40, 0)],
    2: [(0, 0), (1, 1), (0, 1), (4, 0)],
}


def positions_of(rows, chunks):
    return torch.stack([start + (torch.arange(rows) - padding).clamp(min=0) for start, padding in chunks])


def state_for(positions, *shape):
    """What a sequence at position 0 finds in its state must not matter, even if it is NaN."""
    state = torch.randn(len(positions), *shape)
    state[positions[:, 0] == 0] = torch.nan
    return state


def convolution_case(channels, taps, has_bias=True, silu=True):
    weight, bias = torch.randn(channels, taps), torch.randn(channels) if has_bias else None

    def inputs(positions):
        return torch.randn(*positions.shape, channels + 3), state_for(positions, channels, taps), positions

    return lambda x, *rest: causal_convolution(x[..., 3:], weight, bias, silu, *rest), inputs


def delta_case(key_heads, heads, key_size, value_size, normalize=True, one_decay=True, offset=0):
    sizes = [offset, key_heads * key_size, key_heads * key_size, heads * value_size]

    def run(x, *rest):
        q, k, v = x.split(sizes, -1)[1:]
        q, k, v = q.unflatten(-1, (key_heads, -1)), k.unflatten(-1, (key_heads, -1)), v.unflatten(-1, (heads, -1))
        return delta_rule(q, k, v, *rest[:2], normalize, *rest[2:])

    def inputs(positions):
        x = torch.randn(*positions.shape, sum(sizes)) * (3 if normalize else key_size**-0.5)
        log_decay = -torch.rand(*positions.shape, heads, *([] if one_decay else [key_size])) / 4
        beta = torch.rand(*positions.shape, heads)
        return x, log_decay, beta, state_for(positions, heads, key_size, value_size), positions

    return run, inputs


def scan_case(groups, heads, head_size, size, one_decay=True, offset=0):
    a, d = -torch.rand(heads, *([] if one_decay else [size])), torch.randn(heads)
    sizes = [offset, groups * size, groups * size, heads * head_size]

    def run(x, *rest):
        b, c, x = x.split(sizes, -1)[1:]
        return selective_scan(x, rest[0], a, *(v.unflatten(-1, (groups, -1)) for v in (b, c)), d, *rest[1:])

    def inputs(positions):
        state = state_for(positions, heads, *([head_size] if head_size > 1 else []), size)
        return torch.randn(*positions.shape, sum(sizes)), torch.rand(*positions.shape, heads), state, positions

    return run, inputs


CASES = {
    "convolution": lambda: convolution_case(131, 4),
    "plain convolution": lambda: convolution_case(5, 3, has_bias=False, silu=False),
    "convolution of one tap": lambda: convolution_case(3, 1),
    "longest convolution": lambda: convolution_case(3, 16),
    "delta rule": lambda: delta_case(1, 2, 128, 20),
    "delta rule at odd sizes": lambda: delta_case(2, 6, 7, 5, normalize=False),
    "delta rule off its alignment": lambda: delta_case(1, 1, 24, 1, offset=1),
    "delta rule with a decay for each element": lambda: delta_case(2, 2, 20, 8, one_decay=False),
    "delta rule with shared keys of no unit length": lambda: delta_case(2, 6, 40, 12, normalize=False),
    "largest delta rule": lambda: delta_case(1, 1, 256, 4),
    "mamba": lambda: scan_case(1, 132, 1, 16, one_decay=False),
    "mamba at odd sizes": lambda: scan_case(1, 3, 1, 1, one_decay=False),
    "mamba-2": lambda: scan_case(2, 4, 6, 128),
    "mamba-2 at odd sizes": lambda: scan_case(3, 3, 5, 37),
    "largest mamba-2, off its alignment": lambda: scan_case(1, 1, 3, 256, offset=2),
}
ONE_OF_EACH = [lambda: convolution_case(2, 4), lambda: delta_case(1, 1, 4, 2), lambda: scan_case(1, 1, 2, 4)]


@pytest.mark.parametrize("name", CASES)
def test_steps_and_prompts_match_pytorch(name):
    run, inputs = CASES[name]()
    first, *more = (inputs(positions_of(rows, chunks)) for rows, chunks in CHUNKS.items())
    length = {1: Dim("rows", min=1, max=64)}
    shapes = (length, (*[length] * (len(first) - 3), None, length))
    assert_matches_eager(run, first, more_args=more, dynamic_shapes=shapes)


@pytest.mark.parametrize("case", [*ONE_OF_EACH[1:], lambda: delta_case(1, 1, 4, 4)])
def test_a_scan_that_takes_several_dispatches(case, monkeypatch):
    monkeypatch.setattr(tuning, "LONGEST_LOOP", 80)
    run, inputs = case()
    assert_matches_eager(run, inputs(positions_of(37, [*CHUNKS[37], (0, 8), (0, 7), (0, 20)])))


def test_blocks_of_tokens_forget_at_once_and_see_no_later_token():
    run, inputs = delta_case(1, 2, 8, 4)
    x, log_decay, *rest = args = inputs(positions_of(37, [(5, 0)]))
    log_decay[0, 10], log_decay[0, 19, 0], x[0, 31] = -torch.inf, -200, torch.nan
    with vkcore.load(vkcore.compile(module_of(run), args, fallback=False)) as model:
        assert_same(model(*args)[0][:, :31], run(x, log_decay, *rest)[0][:, :31])
        shaders = {step.shader for step in profile(model, args, {}, 1)}
        assert "delta_blocks" in shaders or model._session.device.physical.features.subgroup_size < 8


@pytest.mark.parametrize("case", [*ONE_OF_EACH, lambda: delta_case(1, 1, 4, 4)])
def test_states_in_a_pool_go_from_one_slot_to_another(case, monkeypatch):
    monkeypatch.setattr(tuning, "LONGEST_LOOP", 80)
    run, inputs = case()
    slots, calls = torch.tensor([[0, 5, 2], [0, 6, 6], [0, 5, 0], [0, 99, 3]])[:, 1:], []
    for rows, chunks in CHUNKS.items():
        *tensors, state, positions = inputs(positions_of(rows, chunks))
        calls.append((*tensors, torch.randn(8, *state.shape[1:]), positions, slots))
    length = {1: Dim("rows", min=1, max=64)}
    shapes = (length, (*[length] * (len(tensors) - 1), None, length, None))
    assert_matches_eager(run, calls[0], more_args=calls[1:], dynamic_shapes=shapes)
    *tensors, pool, positions, _ = calls[0]
    (y, pooled), (expected, states) = run(*calls[0]), run(*tensors, pool[[5, 6, 5, 7]], positions)
    assert_same((y, pooled[[2, 6, 0, 3]], pooled[[1, 4, 5, 7]]), (expected, states, pool[[1, 4, 5, 7]]))


def test_a_prompt_longer_than_a_driver_lets_a_loop_run():
    """With no decay, the state is the running sum of x."""
    rows, a = 70_001, torch.zeros(1)
    x, ones = torch.randint(-3, 4, (1, rows, 1)).float(), torch.ones(1, rows, 1, 1)
    args = (x, ones[..., 0], a, ones, ones, a, torch.zeros(1, 1, 1), torch.arange(rows)[None])
    assert_matches_eager(selective_scan, args, reference=lambda x, *_: (x.cumsum(1), x.sum(1, keepdim=True)))


class Stateful(torch.nn.Module):
    def __init__(self, run, state):
        super().__init__()
        self.run = run
        self.register_buffer("state", state)

    def forward(self, *args):
        y, state = self.run(*args[:-1], self.state, args[-1])
        self.state.copy_(state)
        return y


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_a_buffer_is_updated_in_place_and_results_repeat(case):
    run, inputs = case()
    *tensors, state, positions = inputs(positions_of(12, [(0, 0)]))
    halves = [tuple(x[:, rows].contiguous() for x in (*tensors, positions)) for rows in (slice(6), slice(6, 12))]
    program = vkcore.compile(Stateful(run, state), halves[0], fallback=False)
    with vkcore.load(program) as model:
        results = [torch.cat([model(*half) for half in halves], 1) for _ in range(2)]
        assert_same((results[0], torch.as_tensor(model.read_buffer("state"))), run(*tensors, state, positions))
        assert torch.equal(*results)
        copies = [step for step in profile(model, halves[0], {}, 1) if step.shader.startswith("copy")]
        assert 2 * state.nbytes not in [step.bytes for step in copies]


def test_the_convolution_is_that_of_pytorch():
    x, weight, bias = torch.randn(1, 9, 5), torch.randn(5, 4), torch.randn(5)
    y, state = causal_convolution(x, weight, bias, False, torch.randn(1, 5, 4), torch.arange(9)[None])
    assert_same((y.mT, state), (F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], bias, groups=5), x.mT[..., -4:]))


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_padding_repeats_the_first_result_and_leaves_the_state_alone(case):
    run, inputs = case()
    *tensors, state, positions = inputs(positions_of(5, [(3, 0)]))
    padded = [0, 0, 0, 1, 2, 3, 4]
    y, after = run(*tensors, state, positions)
    assert_same(run(*(x[:, padded] for x in tensors), state, positions[:, padded]), (y[:, padded], after))


def test_a_state_too_large_for_registers_runs_in_pytorch():
    run, inputs = scan_case(1, 1, 2, 257)
    with pytest.raises(vkcore.VkcoreError, match="fixed size of 1 to 256"):
        vkcore.compile(module_of(run), inputs(positions_of(2, [(0, 0)])), fallback=False)


def test_arguments_that_do_not_fit_are_refused():
    run, inputs = delta_case(1, 2, 4, 2)
    *tensors, state, positions = inputs(positions_of(3, [(0, 0)]))
    args = (*tensors, state[:, :1], positions)
    with pytest.raises(vkcore.VkcoreError, match=r"state has shape \[1, 1, 4, 2\]"):
        vkcore.load(vkcore.compile(module_of(run), args, fallback=False))(*args)
