"""Small models of each family against Transformers, and the check that runs before they are compiled."""

import copy

import pytest
import torch
import transformers
from vk_llm import guard
from vk_llm.abilities import Abilities
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder
from vk_recurrent import stand_ins, torch_ops

import vkcore
from vkcore.compiler.capture import small_sizes
from vkcore.testing import assert_same

MECHANISMS = ["lfm2", "qwen3_5_text", "mamba", "falcon_h1"]
OTHERS = ["qwen3_next", "olmo_hybrid", "falcon_mamba", "jamba", "mamba2", "bamba", "granitemoehybrid", "nemotron_h"]
OTHERS += ["kimi_linear", "zamba2"]
CONTEXT = 48


@torch.no_grad()
def assert_decodes(program, reference, tolerance=None, **options):
    """A padded prompt, single steps, a second chunk, and then a new sequence that starts with a single token."""
    ids = torch.randint(3, 256, (1, 40))
    with vkcore.load(program, **options) as model:
        decoder = Decoder(model, context=CONTEXT, prepare=False)
        for start, end in [(0, 9), (9, 10), (10, 11), (11, 40), (0, 1), (1, 3)]:
            list(decoder.generate(ids[0, start:end].tolist(), 1, position=start))
            expected = reference(ids[:, :end], use_cache=False).logits[0, -1]
            assert_same(torch.tensor(decoder.logits()), expected, tolerance)


@pytest.mark.parametrize("kind", [*MECHANISMS, *(pytest.param(kind, marks=pytest.mark.slow) for kind in OTHERS)])
def test_a_family_runs_wholly_on_the_gpu(shrunk, kind, monkeypatch):
    model, trials = shrunk(kind), []
    monkeypatch.setattr(small_sizes, "agrees_at", lambda *args: trials.append(args))
    program = compile_decoder(model, context=CONTEXT, fallback=False)
    assert not trials, "the compiler ran the model itself, which takes a float32 copy of its weights"
    assert Abilities.read(program.metadata).pads and program.report.partitions == 1
    assert_decodes(program, model)


def test_a_bfloat16_checkpoint_in_halves_with_a_context_chosen_at_load(shrunk):
    model = shrunk("qwen3_5_text").bfloat16()
    program = compile_decoder(model, context=8, chunk=4, max_context=64, precision="fp16", fallback=False)
    assert_decodes(program, copy.deepcopy(model).float(), 2e-2, sizes={"context": CONTEXT})


def test_the_ops_run_in_pytorch_when_the_plugin_is_disabled(shrunk):
    model = shrunk("mamba")
    assert_decodes(compile_decoder(model, context=CONTEXT, disable=["vk-recurrent"]), model)


def forgetting(op):
    """Each op's last arguments are the state, the positions and the slots."""
    return lambda *args: op(*args[:-3], torch.zeros_like(args[-3]), *args[-2:])


def never_starting_over(op):
    return lambda *args: op(*args[:-2], args[-2] + 1, args[-1])


@pytest.mark.parametrize("fault", [forgetting, never_starting_over])
@pytest.mark.parametrize(
    "kind, op",
    [
        ("lfm2", "causal_convolution"),
        ("qwen3_5_text", "delta_rule"),
        ("mamba", "selective_scan"),
        ("bamba", "selective_scan"),
    ],
)
def test_a_stand_in_that_computes_something_else_is_not_trusted(shrunk, kind, op, fault, monkeypatch):
    monkeypatch.setattr(stand_ins, op, fault(getattr(torch_ops, op)))
    model = shrunk(kind)
    if fault is forgetting or op == "causal_convolution":
        with pytest.raises(vkcore.VkcoreError, match="its logits differ"):
            compile_decoder(model, context=CONTEXT)
        return
    # A step of one token clears the state itself, so that slow way is still right.
    with pytest.warns(UserWarning, match="only token by token"):
        program = compile_decoder(model, context=CONTEXT)
    assert_decodes(program, model)


@pytest.mark.usefixtures("shrunk")
@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba2", "falcon_h1", "zamba2"])
def test_a_model_of_full_size_has_a_twin(kind):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind))
    assert next(guard.verdicts(model, 2048, must_check=True)).convention.pads


def test_a_model_with_state_and_no_twin_is_refused(shrunk):
    config = shrunk("mamba").config

    class Wrapped(transformers.MambaForCausalLM):
        def __init__(self):
            super().__init__(config)

    with pytest.raises(vkcore.VkcoreError, match="no small copy of it could be built"):
        compile_decoder(Wrapped().eval(), context=CONTEXT)
