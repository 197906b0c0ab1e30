import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from vk_llm.checkpoints import reader_for
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder

import vkcore
from vkcore.testing import assert_same

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


class Checkpoint:
    """A small model's files, whose tensors and settings a test changes before it loads them."""

    def __init__(self, folder, kind="llama", **fields):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **(SIZES | fields))
        self.folder, self.settings = folder, None
        self.reference = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        self.reference.save_pretrained(folder)
        self.tensors = {k: x.clone() for k, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
        (folder / "model.safetensors").unlink()

    def put_layer(self, name, path="model.layers.0.mlp.down_proj"):
        """Replaces a layer with one from the folder `layers`, and returns the weight that its writer reads back."""
        arrays = dict(np.load(Path(__file__).parent / "layers" / f"{name}.npz"))
        self.settings, expected = json.loads(arrays.pop("settings").item()), torch.from_numpy(arrays.pop("expected"))
        del self.tensors[f"{path}.weight"]
        self.tensors |= {f"{path}.{role}": torch.from_numpy(array).contiguous() for role, array in arrays.items()}
        return expected

    def save(self, shards=1):
        fields = json.loads((self.folder / "config.json").read_text())
        (self.folder / "config.json").write_text(json.dumps(fields | {"quantization_config": self.settings}))
        homes = {name: f"model-{at % shards}.safetensors" for at, name in enumerate(self.tensors)}
        for home in set(homes.values()):
            part = {name: tensor.contiguous() for name, tensor in self.tensors.items() if homes[name] == home}
            safetensors.torch.save_file(part, self.folder / (home if shards > 1 else "model.safetensors"))
        if shards > 1:
            (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
        return self

    def load(self):
        reader = reader_for("it", json.loads((self.folder / "config.json").read_text()))
        return reader.load(self.folder, transformers.AutoConfig.from_pretrained(self.folder), False)

    def assert_runs(self, model):
        """Compares the GPU's logits with the reference's, and returns the report."""
        program, prompt = compile_decoder(model, context=8, fallback=False), [5, 9, 70]
        with vkcore.load(program) as loaded:
            decoder = Decoder(loaded, context=8, prepare=False)
            first, _ = decoder.generate(prompt, 2)
            assert_same(torch.tensor(decoder.logits()), self.reference(torch.tensor([[*prompt, first]])).logits[0, -1])
        return program.report


@pytest.fixture
def checkpoint(tmp_path):
    return lambda *args, **fields: Checkpoint(tmp_path, *args, **fields)


@pytest.fixture(autouse=True)
def in_several_chunks(monkeypatch):
    monkeypatch.setattr("vk_checkpoints.matrix._CHUNK", 1)
