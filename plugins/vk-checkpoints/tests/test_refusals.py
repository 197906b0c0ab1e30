import pytest
import torch
from vk_llm.checkpoints import reader_for

from vkcore import VkcoreError

LAYER = "model.layers.0.mlp.down_proj"
ROTATION = {"config_groups": {"u": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("method", "settings", "named"),
    [
        ("awq", {"version": "GEMV"}, "version='GEMV'"),
        ("awq", {"bits": 8}, "bits=8"),
        ("awq", {"backend": "llm-awq"}, "backend"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"dynamic": {".*": {"bits": 5}}}, "bits=5"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("fp8", {"expert_dtype": "fp4"}, "expert_dtype"),
        ("fp8", {"weight_block_size": [0, 128]}, "weight_block_size"),
        ("compressed-tensors", {"format": "marlin-24"}, "marlin-24"),
        ("compressed-tensors", {"format": "dense", "config_groups": {"a": {"weights": {"num_bits": 4}}}}, "dense"),
        ("compressed-tensors", {"config_groups": {"a": {"weights": {"type": "codebook"}}}}, "codebook"),
        ("compressed-tensors", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed-tensors", {"transform_config": ROTATION}, "transforms"),
    ],
)
def test_a_variant_is_refused_by_its_config(method, settings, named):
    with pytest.raises(VkcoreError, match=f"{named}.* not supported. Choose"):
        reader_for("it", {"quantization_config": {"quant_method": method, **settings}})


@pytest.fixture
def files(checkpoint, monkeypatch):
    """A GPTQ checkpoint, whose weights must not be read."""
    monkeypatch.setattr("vk_llm.skeleton.Skeleton.fill", lambda *args, **options: pytest.fail("long work began"))
    files = checkpoint()
    files.put_layer("gptq_4bit_v2")
    return files


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{LAYER}.qzeros", None, "lacks its qzeros"),
        (f"{LAYER}.g_idx", None, "lacks its g_idx"),
        (f"{LAYER}.qweight", None, "lacks weights .*down_proj.weight"),
        ("model.norm.weight", None, "lacks weights .* model.norm.weight"),
        (f"{LAYER}.g_idx", lambda x: x + 1, "groups that have no scale"),
        (f"{LAYER}.scales", lambda x: x / 0, "not finite"),
        (f"{LAYER}.scales", lambda x: x[:, :32], "has the shape"),
        (f"{LAYER}.qweight", lambda x: x.short(), "is int16"),
        ("model.layers.0.mlp.up_proj.weight", lambda x: x[1:], "do not fit"),
        (f"{LAYER}.bias", lambda _: torch.ones(64), "no place"),
        (f"{LAYER}.smoothing", lambda _: torch.ones(128), "smoothing are not supported"),
        ("model.layers.0.mlp.act_fn.scales", lambda _: torch.ones(128), "scaled activation"),
    ],
)
def test_bad_tensors(name, change, message, files):
    old = files.tensors.pop(name, None)
    files.tensors |= {name: change(old)} if change else {}
    with pytest.raises(VkcoreError, match=message):
        files.save().load()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model-1.safetensors", lambda data: data[:-1], "model-1.safetensors is truncated"),
        ("model-1.safetensors", lambda data: b"", "model-1.safetensors is truncated"),
        ("model-1.safetensors", None, "model-1.safetensors is missing"),
        ("model.safetensors.index.json", lambda data: data[:-9], "not an index"),
        ("model.safetensors.index.json", None, "has neither"),
    ],
)
def test_bad_files(name, change, message, files):
    path = files.save(shards=2).folder / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(VkcoreError, match=message):
        files.load()


@pytest.mark.parametrize(("parts", "message"), [(["w1", "w3"], "activation order"), (["w1"], "only some")])
def test_experts_that_cannot_be_one_matrix(parts, message, checkpoint):
    files = checkpoint("mixtral", hidden_size=128, intermediate_size=64, num_local_experts=1, num_experts_per_tok=1)
    for part in parts:
        files.put_layer("gptq_4bit_v2", f"model.layers.0.block_sparse_moe.experts.0.{part}")
    with pytest.raises(VkcoreError, match=message):
        files.save().load()


@pytest.mark.parametrize(
    ("value", "scales", "message"),
    [(torch.nan, (1, 1), "not finite"), (1, (3, 3), "does not explain"), (1, None, "no scales")],
)
def test_bad_float8(value, scales, message, checkpoint):
    files = checkpoint()
    files.settings = {"quant_method": "fp8"}
    files.tensors[f"{LAYER}.weight"] = torch.full((64, 128), value).to(torch.float8_e4m3fn)
    files.tensors |= {f"{LAYER}.weight_scale_inv": torch.ones(scales)} if scales else {}
    with pytest.raises(VkcoreError, match=message):
        files.save().load()
