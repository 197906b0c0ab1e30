import http.server
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import transformers
from vk_llm import building, console, entries, guard
from vk_llm.cache_commands import list_models, remove
from vk_llm.commands import Precision, Quantize, chat, generate
from vk_llm.recipe import Recipe
from vk_llm.source import Source, fingerprint

from vkcore import VkcoreError

COMMAND = [sys.executable, "-m", "vkcore.cli", "generate"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, llama, tokenizer):
    path = tmp_path_factory.mktemp("model")
    llama.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


@pytest.fixture
def copied(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / "model"))


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("VKCORE_CHECK", "0")
    monkeypatch.setenv("VKCORE_CACHE", str(tmp_path_factory.getbasetemp() / "compiled"))


@pytest.fixture
def expected(tokenizer, eager_greedy):
    def answer(*turns, count=8):
        messages = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        return tokenizer.decode(eager_greedy(prompt, count)[0])

    return answer


@pytest.fixture
def run(capsys):
    def call(model, prompt="Hi", max_tokens=8, **options):
        generate(str(model), prompt, max_tokens=max_tokens, **options)
        return capsys.readouterr()

    return call


def feed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))


def recipe_for(folder, **options):
    return Recipe(Source.of(folder), "none", None, trust_remote_code=False, **options)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_only_the_new_text_goes_to_stdout(run, folder, expected, tokenizer, eager_greedy):
    result = run(folder, "Привет 世界")
    assert result.out == expected("Привет 世界") and "tokens/s" in result.err
    assert run(folder, raw=True).out == tokenizer.decode(eager_greedy(tokenizer("Hi").input_ids, 8)[0])


def test_a_hit_imports_neither_torch_nor_transformers(run, folder, expected):
    run(folder)
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], folder, "--max-tokens", "8"]
    result = subprocess.run(command, input=b"\xef\xbb\xbfHi\r\nthere\r\n", capture_output=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    text = re.sub(r"Validation Layer Info.*\n", "", result.stdout.decode())  # the layer's banner, if it is on
    assert text == expected("Hi\nthere")
    assert "numpy" in imported and not imported & {"torch", "transformers", "huggingface_hub"}


def test_seed(run, folder):
    first, again, other = (run(folder, temperature=3.0, top_k=50, top_p=0.9, seed=seed).out for seed in (1, 1, 2))
    assert first == again != other


def test_stop_strings_a_penalty_and_a_schema(run, folder, expected, tmp_path):
    text = expected("Hi")
    assert run(folder, stop=["absent", text[4:7]]).out == text[: text.index(text[4:7])]
    assert len(set(run(folder, repetition_penalty=1e3, max_tokens=20).out)) == 20 > len(set(expected("Hi", count=20)))
    assert run(folder, temperature=5.0, min_p=1.0).out == text
    (tmp_path / "schema.json").write_text('{"enum": ["жук", "кот"]}\r\n', "utf-16")
    assert json.loads(run(folder, json_schema=tmp_path / "schema.json", max_tokens=60).out) in ("жук", "кот")


def test_template_options(run, copied, expected):
    template = (copied / "chat_template.jinja").read_text()
    shown = "{{ message.content }}{{ note }}{{ '!' if loud }}"
    (copied / "chat_template.jinja").write_text(template.replace("{{ message.content }}", shown))
    assert run(copied, template_option=["note=a=b", "loud=False"]).out == expected("Hia=b")
    assert run(copied, template_option=["loud=true"]).out == expected("Hi!")


def test_calibrate_samples_text_and_shows_its_progress(run, folder):
    result = run(folder, quantize=Quantize.int4, calibrate=True)
    assert result.out.strip() and "sampling text" in result.err and "calibrating, 0%" in result.err


@pytest.mark.slow
def test_int4_has_its_own_entry(run, folder):
    run(folder)
    assert len(run(folder, quantize=Quantize.int4).out) == 8
    (small,), (large,) = (
        Path(os.environ["VKCORE_CACHE"]).glob(f"llm/{Path(folder).name}-{kind}-*/*.vkp") for kind in ("int4", "none")
    )
    assert small.stat().st_size < 0.6 * large.stat().st_size
    load = "import sys, vkcore; vkcore.load(sys.argv[1]); sys.exit('ml_dtypes' in sys.modules)"  # a slow import
    subprocess.run([sys.executable, "-c", load, small], check=True)


def test_each_precision_has_its_own_entry(run, folder, expected, monkeypatch, tmp_path, capsys):
    run(folder)
    monkeypatch.setenv("VKCORE_CACHE", str(shutil.copytree(os.environ["VKCORE_CACHE"], tmp_path / "cache")))
    assert "Compiling" in run(folder, precision=Precision.fp16).err
    for precision in (None, Precision.fp32, Precision.fp16):
        assert "Compiling" not in run(folder, precision=precision).err
    half, full = sorted(tmp_path.glob(f"cache/llm/{Path(folder).name}-none-*/*.vkp"))
    assert [entries.find(recipe_for(folder, precision=x), full.name[:16]).path for x in (None, "fp16")] == [full, half]
    list_models()
    assert "fp16, fp32" in capsys.readouterr().out


def test_calibration_and_an_adapters_files_are_part_of_the_key(folder, tmp_path):
    recipes = [recipe_for(folder, **options) for options in ({}, {"calibrate": True}, {"lora": tmp_path})]
    assert len(set(map(entries.home_of, recipes))) == 3
    before = entries.key_of(recipes[-1], Path(folder))
    (tmp_path / "adapter_model.safetensors").write_text("new")
    assert entries.key_of(recipes[-1], Path(folder)) != before


def test_another_context_compiles_and_stores_nothing(run, folder, expected):
    run(folder)
    for context in (24, 61):
        result = run(folder, context=context)
        assert result.out == expected("Hi") and "Compiling" not in result.err
    with pytest.raises(VkcoreError, match="context of 12 tokens is full"):
        run(folder, context=12)
    assert len(list(Path(os.environ["VKCORE_CACHE"]).glob(f"llm/{Path(folder).name}-none-*/*.vkp"))) == 1


def test_the_default_context_is_one_that_the_model_is_right_for(run, copied, expected, monkeypatch):
    monkeypatch.setattr(guard, "CONVENTIONS", tuple(way for way in guard.CONVENTIONS if not way.takes_length))
    rates = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1] * 8, "long_factor": [3] * 8}
    rates |= {"original_max_position_embeddings": 40, "attention_factor": 1.0, "factor": 2.4}
    edit_json(copied / "config.json", rope_parameters=rates)
    with pytest.raises(VkcoreError, match="context of at most 40"):
        run(copied, context=41)
    first = run(copied)
    assert first.out == expected("Hi") and "checking the architecture" in first.err and "tracing" in first.err
    with pytest.raises(VkcoreError, match="the context holds 40"):
        run(copied, "x" * 50)
    with pytest.raises(VkcoreError, match="context of at most 40"):
        run(copied, context=41)


def test_cache_list_and_remove(run, folder, monkeypatch, tmp_path, capsys):
    def listed():
        capsys.readouterr()
        list_models(as_json=True)
        return json.loads(capsys.readouterr().out)

    run(folder)
    (home,) = Path(os.environ["VKCORE_CACHE"]).glob(f"llm/{Path(folder).name}-none-*")
    monkeypatch.setenv("VKCORE_CACHE", str(tmp_path))
    assert listed() == []
    shutil.copytree(home, tmp_path / "llm" / home.name)
    (tmp_path / "llm/Old-Model-int4-0123").mkdir()
    (tmp_path / "llm/Old-Model-int4-0123/4567.vkp").write_bytes(b"from a version that wrote no label")
    ours, old = listed()
    assert (ours["model"], ours["quantize"], ours["contexts"]) == (folder, "none", [[3, 96]])
    assert ours["bytes"] > next(home.glob("*.vkp")).stat().st_size and old["model"] == "Old-Model"
    list_models()
    assert re.search(f"{re.escape(folder)} +none +3-96 +[\\d.]+ kB", capsys.readouterr().out)
    for arguments, message in [
        ((), "either"),
        (([folder, "a/b"],), "not hold a/b"),
        (([folder], Quantize.int4), "int4"),
    ]:
        with pytest.raises(VkcoreError, match=message):
            remove(*arguments)
    assert len(listed()) == 2
    remove([os.path.relpath(folder)])
    assert listed() == [old] and Path(folder, "config.json").exists()
    remove(everything=True)
    assert listed() == [] and not list(tmp_path.glob("llm/*/*.vkp"))


def test_a_full_context_keeps_the_text(run, folder, expected, capsys):
    with pytest.raises(VkcoreError, match=r"context of 96 tokens is full.*--context"):
        run(folder, "x" * 85, max_tokens=50)
    assert capsys.readouterr().out == expected("x" * 85, count=4)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": " \n"}, "empty"),
        ({"prompt": "x" * 200}, "208 tokens; the context holds 96"),
        ({"prompt_file": Path("other")}, "two prompts"),
        ({"raw": True, "system": "Be brief."}, "--raw skips"),
        ({"template_option": ["thinking"]}, "NAME=VALUE"),
        ({"json_schema": Path(__file__)}, "Cannot read the schema"),
        ({"calibrate": True}, "Add --quantize"),
        ({"lora": Path("absent")}, "absent is not a folder"),
        ({"context": 97}, "only 96 positions"),
        ({"temperature": -1.0}, "temperature"),
        ({"device": "no such card"}, "No device matches"),
    ],
)
def test_mistakes(run, folder, options, message):
    with pytest.raises(VkcoreError, match=message):
        run(folder, **options)


def test_a_dynamic_rotary_embedding_allows_a_context_past_the_trained_length(run, copied, tokenizer):
    edit_json(copied / "config.json", rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    prompt = "Twenty letters long." * 6
    model = transformers.AutoModelForCausalLM.from_pretrained(copied, dtype="float32")
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    reply = tokenizer.decode(model.generate(ids, max_new_tokens=8)[0, ids.shape[1] :])
    assert run(copied, prompt, raw=True, context=200).out == reply
    with pytest.raises(VkcoreError, match="the context holds 96"):
        run(copied, prompt, raw=True)


def test_chat_remembers_and_reuses_its_cache(folder, expected, monkeypatch, capsys):
    feed(
        monkeypatch,
        b"\xef\xbb\xbfHi\r\n\r\n" + b"x" * 99 + b"\n" + b"M" * 30 + b"\nMore\n/clear\nMore\n/exit\nUnread\n",
    )
    chat(folder, max_tokens=8)
    out, err = capsys.readouterr()
    first = expected("Hi")
    second = expected("Hi", first, "M" * 30)
    assert out.splitlines() == [first, "", second, expected("Hi", first, "M" * 30, second, "More"), expected("More")]
    # The last turn before /clear has 76 tokens, and reuses the one page that the turns before it have filled.
    assert "Type /clear" in err and "Prompt: 44 tokens" in err


def test_chat_goes_on_after_ctrl_c(folder, expected, monkeypatch, capsys):
    show, calls = console.show, itertools.count()

    def interrupted_once(text):
        show(text)
        if next(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(console, "show", interrupted_once)
    feed(monkeypatch, "Hi\r\nMore\r\n".encode("utf-16"))
    chat(folder, max_tokens=8)
    out, err = capsys.readouterr()
    begun = expected("Hi", count=2)
    assert out.splitlines() == [begun, expected("Hi", begun, "More")] and "Stopped." in err


def test_each_way_to_give_a_prompt_reads_alike(run, folder, expected, monkeypatch):
    feed(monkeypatch, b"\xef\xbb\xbfHi\r\nthere\r\n")
    assert (
        run(folder, None, prompt_file=Path("-")).out == run(folder, "\ufeffHi\r\nthere\r").out == expected("Hi\nthere")
    )
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(VkcoreError, match="input is closed"):
        run(folder, None)


def test_changed_files_are_compiled_again_and_stop_tokens_end_a_reply(run, copied, expected, tokenizer):
    text = run(copied).out
    edit_json(copied / "generation_config.json", eos_token_id=[257, tokenizer.convert_tokens_to_ids(text[4])])
    assert run(copied).out == expected("Hi").partition(text[4])[0]
    home = entries.home_of(Recipe(Source.of(str(copied)), "none", None, trust_remote_code=False))
    assert len(list(home.glob("*.vkp"))) == 1


def test_a_changed_shard_in_a_subfolder_is_compiled_again(run, copied, expected):
    weights = {key: x.clone() for key, x in safetensors.torch.load_file(copied / "model.safetensors").items()}
    (copied / "model.safetensors").unlink()
    (copied / "parts").mkdir()
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "parts/one.safetensors")}
    (copied / "model.safetensors.index.json").write_text(json.dumps(index))
    safetensors.torch.save_file(
        weights | {"model.norm.weight": -weights["model.norm.weight"]}, copied / "parts/one.safetensors"
    )
    assert run(copied).out != expected("Hi")
    safetensors.torch.save_file(weights, copied / "parts/one.safetensors")
    assert run(copied).out == expected("Hi")


@pytest.mark.parametrize("name", ["w/all.data", "w/shard", "additional_chat_templates/rag.jinja", "code/layers.py"])
def test_the_fingerprint_covers_what_a_load_reads(copied, name):
    (copied / name).parent.mkdir()
    (copied / name).write_text("old")
    if name == "w/shard":
        (copied / "w/own.index.json").write_text(json.dumps({"weight_map": {"weight": name}}))
    edit_json(copied / "config.json", transformers_weights="w/own.index.json" if name == "w/shard" else "w/all.data")
    before = fingerprint(copied, with_code=True)
    (copied / "notes.txt").write_text("no part of the model")
    assert fingerprint(copied, with_code=True) == before
    (copied / name).write_text("newer")
    assert fingerprint(copied, with_code=True) != before


@pytest.mark.parametrize(
    "fields, method",
    [
        ({"quantization_config": {"quant_method": "odd"}}, "odd"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, "unnamed"),
        ({"text_config": {"quantization_config": {"quant_method": "odd"}}}, "odd"),
    ],
)
def test_a_quantized_checkpoint_is_refused_before_its_weights_are_fetched(run, copied, monkeypatch, fields, method):
    monkeypatch.setattr(Source, "fetch_weights", lambda *_: pytest.fail("the weights were fetched"))
    edit_json(copied / "config.json", **fields)
    with pytest.raises(VkcoreError, match=f"already quantized.*{method}.*unquantized checkpoint"):
        run(copied)


@pytest.mark.parametrize("way", ["argument", "file", "stdin", "system", "raw"])
def test_a_huge_prompt_is_refused_without_tokenizing_it_all(run, folder, monkeypatch, tmp_path, way):
    huge = "word " * 400_000
    (tmp_path / "huge").write_text(huge)
    feed(monkeypatch, huge.encode())
    options = {
        "argument": {"prompt": huge},
        "file": {"prompt": None, "prompt_file": tmp_path / "huge"},
        "stdin": {"prompt": "-"},
        "system": {"system": huge},
        "raw": {"prompt": huge, "raw": True},
    }
    with pytest.raises(VkcoreError, match=r"more than 96 tokens.*Shorten it"):
        run(folder, **options[way])


def test_chat_goes_on_after_a_huge_line(folder, expected, monkeypatch, capsys):
    feed(monkeypatch, b"word " * 400_000 + b"\nHi\n")
    chat(folder, max_tokens=8)
    out, err = capsys.readouterr()
    assert out.splitlines() == ["", expected("Hi")] and "more than 96 tokens" in err


@pytest.mark.parametrize("suffix, damage", [("vkp", "flip"), ("vkp", "delete"), ("entry", "truncate")])
def test_a_damaged_entry_is_rebuilt(run, folder, expected, suffix, damage):
    run(folder)
    assert "Compiling" not in run(folder).err
    (path,) = Path(os.environ["VKCORE_CACHE"]).glob(f"llm/{Path(folder).name}-none-*/*.{suffix}")
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content[: len(content) // 2 if damage == "truncate" else None])
    if damage == "delete":
        path.unlink()
    result = run(folder)
    assert result.out == expected("Hi") and "Compiling" in result.err


def test_two_processes_fill_one_cache(run, folder, expected, monkeypatch, tmp_path):
    monkeypatch.setenv("VKCORE_CACHE", str(tmp_path))
    build, others = building.build, []

    def build_beside_another(*args):
        command = [*COMMAND, folder, "Hi", "--max-tokens", "8"]
        others.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        assert any("Waiting for another process" in line for line in others[0].stderr)
        return build(*args)

    monkeypatch.setattr(building, "build", build_beside_another)
    ours = run(folder).out
    theirs, remarks = others[0].communicate(timeout=300)
    assert ours == re.sub(r"Validation Layer Info.*\n", "", theirs) == expected("Hi") and "Compiling" not in remarks


def test_a_cache_that_cannot_be_written(run, folder, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VKCORE_CACHE", str(tmp_path / "file"))
    with pytest.raises(VkcoreError, match="Set VKCORE_CACHE"):
        run(folder)


@pytest.mark.parametrize(
    "name, message",
    [("config.json", "config.json"), ("model.safetensors", "the weights"), ("tokenizer.json", "tokenizer")],
)
@pytest.mark.parametrize("is_missing", [False, True])
def test_broken_folders(run, copied, name, message, is_missing):
    (copied / name).unlink() if is_missing else (copied / name).write_bytes((copied / name).read_bytes()[:100])
    with pytest.raises(VkcoreError, match=message) as caught:
        run(copied)
    assert "\n" not in str(caught.value)


def test_missing_weights_are_not_made_up(run, copied):
    weights = safetensors.torch.load_file(copied / "model.safetensors")
    safetensors.torch.save_file({key: x.clone() for key, x in weights.items() if "up_proj" not in key}, copied / "new")
    (copied / "new").replace(copied / "model.safetensors")
    with pytest.raises(VkcoreError, match=r"lacks weights.*up_proj"):
        run(copied)


@pytest.mark.parametrize(
    "fields, message", [({"intermediate_size": 64}, "do not fit.*mlp"), ({"model_type": ["llama"]}, "config.json")]
)
def test_senseless_configs(run, copied, fields, message):
    edit_json(copied / "config.json", **fields)
    with pytest.raises(VkcoreError, match=message):
        run(copied)


@pytest.mark.parametrize("named, used", [("someone/kernel", None), ("flash_attention_2", None), ("eager", "eager")])
def test_a_config_cannot_name_code_for_attention(copied, named, used):
    edit_json(copied / "config.json", attn_implementation=named)
    recipe = Recipe(Source.of(str(copied)), "none", None, trust_remote_code=False)
    assert building.read_config(copied, recipe)._attn_implementation == used


@pytest.mark.parametrize("kind", ["resnet", "detr", "unheard-of"])
def test_unsupported_architectures(run, copied, kind):
    edit_json(copied / "config.json", model_type=kind)
    with pytest.raises(VkcoreError, match=f"unsupported architecture.*{kind}"):
        run(copied)


def test_a_models_own_code_needs_the_flag(run, copied, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(building.transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (copied / "own.py").write_text(
        "import transformers\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(copied / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(VkcoreError, match="--trust-remote-code"):
        run(copied)
    assert not (tmp_path / "ran").exists()
    assert run(copied, trust_remote_code=True).out == expected("Hi") and (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["./absent", "a/b/c", "", __file__])
def test_names_that_are_no_model(run, name):
    with pytest.raises(VkcoreError, match="neither a folder nor a hub name"):
        run(name)


@pytest.mark.parametrize(
    "code, message", [("RepoNotFound", "no folder or hub model"), ("GatedRepo", "gated"), (None, "cannot be reached")]
)
def test_the_hubs_failures_take_one_line(tmp_path, code, message):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub, bind_and_activate=False) as hub:
        hub.server_bind()
        if code:  # otherwise the port is held, and refuses connections
            hub.server_activate()
            threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "*"}
        environment = os.environ | settings | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        result = subprocess.run([*COMMAND, "some/model", "Hi"], env=environment, capture_output=True, text=True)
        if code:
            hub.shutdown()
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr and len(result.stderr.splitlines()) == 1
