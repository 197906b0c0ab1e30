"""One model of each mechanism in vk-llm's engine, with several sequences at once."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import transformers
from vk_llm import export
from vk_llm.abilities import Abilities
from vk_llm.engine.layout import Layout
from vk_llm.engine_export import compile_engine
from vk_llm.states import READS_STATE

SCRIPTS = Path(__file__).parents[2] / "scripts"
largest_error = runpy.run_path(str(SCRIPTS / "engine_check.py"))["largest_error"]
MODELS = runpy.run_path(str(SCRIPTS / "shrunken_models.py"))
CONTEXT = 62
slow = partial(pytest.param, marks=pytest.mark.slow)


def compile_and_check(model, tolerance=1e-4, **options):
    program = compile_engine(
        model, context=CONTEXT, max_context=MODELS["POSITIONS"], chunk=16, fallback=False, **options
    )
    assert largest_error(program, model, CONTEXT, MODELS["VOCABULARY"]) < tolerance
    return program


def gathers_from_pools(program):
    sources = [node.source for node in program.graph.find("aten.index.Tensor")]
    return [source for source in sources if source.rank > 2 and not isinstance(source.shape[0], int) and source.mutable]


@pytest.mark.parametrize(
    ("kind", "precision"), [("gemma3_text", "fp16"), ("gpt_oss", "fp32"), slow("qwen3_moe", "fp32")]
)
def test_attention_reads_its_pages_where_they_lie(kind, precision):
    model = MODELS["shrunken"](kind)
    program = compile_and_check(model, 1e-2 if precision == "fp16" else 1e-4, precision=precision)
    assert program.report.ops["vk.paged_attention"] == model.config.num_hidden_layers
    assert "vk.rope" not in program.report.ops


@pytest.mark.skipif(not READS_STATE, reason="this Transformers is too old for models with state")
@pytest.mark.parametrize("kind", ["qwen3_5_text", "falcon_h1", slow("mamba")])
def test_each_sequence_has_a_state_of_its_own(kind):
    program = compile_and_check(MODELS["shrunken"](kind))
    assert Layout.read(program.metadata).state_bytes and not gathers_from_pools(program)


@pytest.mark.parametrize("kind", ["deepseek_v3", slow("bloom")])
def test_latent_attention_and_alibi_run_in_batches(kind):
    assert Layout.read(compile_and_check(MODELS["shrunken"](kind)).metadata).page_size


def test_a_model_that_allows_no_batch_takes_its_requests_in_turn():
    assert not Layout.read(compile_and_check(MODELS["shrunken"]("roformer")).metadata).page_size


def test_one_sequence_keeps_long_windows_in_rings(monkeypatch):
    monkeypatch.setattr(export, "_LONGEST_WITHOUT_RINGS", 0)
    model = MODELS["shrunken"]("gemma3_text")
    assert Abilities.read(compile_and_check(model, is_for_one=True).metadata).overwritten
    assert Layout.read(compile_and_check(model).metadata).page_size


def test_a_reply_that_crosses_the_switch_of_longrope():
    config = MODELS["shrunken"]("phi3").config
    config.original_max_position_embeddings = switch = CONTEXT // 2 + 4  # One of the prompts is a token shorter.
    config.rope_parameters |= {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    config.rope_parameters["original_max_position_embeddings"] = switch
    config.initializer_range = 0.1
    program = compile_and_check(transformers.AutoModelForCausalLM.from_config(config).eval())
    assert Abilities.read(program.metadata).steady_length == switch
