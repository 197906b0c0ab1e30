import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import safetensors.torch
import torch
from vk_gguf import load_codec, load_model
from vk_llm import building
from vk_llm.cache_commands import list_models, remove
from vk_llm.commands import Precision, Quantize, generate
from vk_llm.file_source import FileSource, source_of

from vkcore import VkcoreError

COMMIT = "1" * 40


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("VKCORE_CHECK", "0")
    monkeypatch.setenv("VKCORE_CACHE", str(tmp_path / "compiled"))


@pytest.fixture
def run(capsys):
    def call(model, **options):
        generate(str(model), "Hi", max_tokens=6, **options)
        return capsys.readouterr()

    return call


@pytest.fixture(scope="module")
def answer(files):
    return eager_answer(load_model(files / "llama.gguf"), files)


def eager_answer(model, files):
    codec = load_codec(files / "llama.gguf")
    ids = torch.tensor([codec.encode_chat([{"role": "user", "content": "Hi"}])])
    text = "".join(codec.stream(model.generate(ids, max_new_tokens=6, do_sample=False)[0, -6:].tolist()))
    assert text
    return text


@pytest.fixture
def options_of(monkeypatch, run):
    """What a command passes to the compiler."""

    class Reached(Exception):
        pass

    def stop(model, **options):
        raise Reached(options)

    def call(model, **flags):
        monkeypatch.setattr(building, "compile_engine", stop)
        with pytest.raises(Reached) as caught:
            run(model, **flags)
        return caught.value.args[0].get("quantize"), caught.value.args[0]["precision"]

    return call


@pytest.fixture
def halves(variant, contents):
    matrices = {name: gguf.dequantize(*x) for name, x in contents("llama")[1].items() if x[0].ndim == 2}
    kinds = [gguf.GGMLQuantizationType.F16, gguf.GGMLQuantizationType.BF16] * len(matrices)
    stored = {name: (gguf.quantize(x, kind), kind) for (name, x), kind in zip(matrices.items(), kinds, strict=False)}
    return variant("llama", tensors=stored)


@pytest.fixture
def hub(files, variant, monkeypatch, tmp_path):
    """Serves the repository some/model. `hub.fetched` lists the files that were downloaded whole."""
    served = {f"Q4_0/{path.name.replace('split', 'M-Q4_0')}": path.read_bytes() for path in files.glob("split-*")}
    served["M-Q8_0.gguf"] = variant("llama", {"general.architecture": "mamba"}).read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name, headers = self.path.partition("/resolve/")[2].partition("/")[2], {"X-Repo-Commit": COMMIT}
            if "/some/model" not in self.path:
                return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
            if name:
                if self.command == "GET" and "Range" not in self.headers:
                    server.fetched.append(name)
                return self.answer(200, served[name], headers | {"ETag": hashlib.sha1(served[name]).hexdigest()})
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in served.items()
            ]
            info = {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in served]}
            self.answer(200, json.dumps(tree if "/tree/" in self.path else info).encode(), headers)

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for item in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*item)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched, address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"HF_ENDPOINT": address, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hub", "no_proxy": "*"}
        for name, value in (settings | {"HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_TELEMETRY": 1}).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield server
        server.shutdown()


def command(model, *flags):
    """Runs in a process of its own, since the hub's client reads its address once. Also gives what was imported."""
    words = [sys.executable, "-X", "importtime", "-m", "vkcore.cli", "generate", model, "Hi", "--max-tokens", "6"]
    result = subprocess.run([*words, *flags], capture_output=True, env=os.environ | {"PYTHONUTF8": "1"})
    lines = result.stderr.decode().splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")}
    text = re.sub(r"Validation Layer Info.*\n", "", result.stdout.decode())  # the layer's banner, if it is on
    return text, [line for line in lines if not line.startswith("import time")], imported


def test_a_split_file_is_compiled_once_and_then_starts_without_torch(run, files, answer, tmp_path, capsys):
    first, _, last = (shutil.copy(path, tmp_path) for path in sorted(files.glob("split-*")))
    assert run(first, precision=Precision.fp32).out == answer
    text, _, imported = command(first, "--precision", "fp32")
    assert text == answer and "numpy" in imported and not imported & {"torch", "transformers", "gguf"}
    Path(last).write_bytes(Path(last).read_bytes()[:-1])
    with pytest.raises(VkcoreError, match=r"00003-of-00003\.gguf is truncated"):
        run(first, precision=Precision.fp32)
    remove([os.path.relpath(first)])
    list_models(as_json=True)
    assert json.loads(capsys.readouterr().out) == []


def test_a_tag_fetches_only_its_files_and_then_needs_no_hub(hub, run, answer, monkeypatch):
    assert command("some/model:q4_0", "--precision", "fp32")[0] == answer
    assert sorted(hub.fetched) == [f"Q4_0/M-Q4_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr(FileSource, "fetch", lambda _: pytest.fail("the hub was asked"))
    again = run("some/model:q4_0", precision=Precision.fp32)
    assert again.out == answer and "Compiling" not in again.err
    fetch = "from vk_llm.file_source import source_of; print(source_of('some/model:Q4_0').fetch().name)"
    assert subprocess.check_output([sys.executable, "-c", fetch], text=True) == "M-Q4_0-00001-of-00003.gguf\n"
    assert "cannot be reached" in command("some/model:Q8_0")[1][-1]


@pytest.mark.parametrize(
    "model, message",
    [
        ("some/model:Q8_0", "unsupported architecture 'mamba'"),
        ("some/model:Q6_K", "Give one of Q4_0, Q8_0"),
        ("some/other:Q4_0", "no folder or hub model named some/other"),
    ],
)
def test_mistakes_on_the_hub_download_nothing(hub, model, message):
    text, (line,), _ = command(model)
    assert message in line and not text and not hub.fetched


def test_only_float_files_are_quantized(options_of, files, halves, capsys):
    assert options_of(files / "llama.gguf") == (None, "fp16")
    assert options_of(files / "llama.gguf", quantize=Quantize.int4, calibrate=True) == (None, "fp16")
    assert "already quantized" in capsys.readouterr().err
    assert options_of(halves) == (None, "fp16")
    assert options_of(halves, precision=Precision.fp32) == (None, "fp32")
    assert options_of(halves, quantize=Quantize.int8) == ("int8", "fp16")


def test_a_file_of_halves_can_be_quantized(run, halves, tmp_path):
    assert "CPU" not in run(halves, quantize=Quantize.int4).err
    (program,) = tmp_path.glob("compiled/llm/*/*.vkp")
    assert program.stat().st_size < 0.75 * halves.stat().st_size


def test_an_adapter_meets_rows_in_the_order_of_transformers(run, files, answer, tmp_path):
    torch.manual_seed(0)
    down, up, name = torch.randn(2, 64), torch.randn(64, 2), "base_model.model.model.layers.0.self_attn.q_proj"
    weights = {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    safetensors.torch.save_file(weights, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    model = load_model(files / "llama.gguf")
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda _, x, y: y + x[0] @ down.T @ up.T)
    ours = run(files / "llama.gguf", precision=Precision.fp32, lora=tmp_path).out
    assert ours == eager_answer(model, files) != answer


def test_a_file_is_known_by_its_content_and_a_link_by_its_own_name(files, tmp_path):
    blob = shutil.copy(files / "llama.gguf", tmp_path / "sha256-0123")
    (tmp_path / "link.gguf").symlink_to(blob)
    for path in (blob, tmp_path / "link.gguf"):
        source = source_of(str(path))
        assert source.name == str(path) and source.read(source.fetch()).is_quantized
    with pytest.raises(VkcoreError, match="There is no file absent"):
        source_of("absent.gguf")
