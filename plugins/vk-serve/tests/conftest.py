"""A tiny model, and real `vkcore serve` processes for it. The chat templates are real ones, from TRL's package."""

import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from importlib.metadata import distribution
from pathlib import Path

import httpx2
import openai
import pytest
import tokenizers
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

ENDS = ["<|im_end|>", "<|eot_id|>", "<|return|>", "<|call|>"]
SPECIAL = [*ENDS, "<s>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
SPECIAL += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # Qwen does not mark these as special
# Replies that the model recites, with a ¦ between tokens. Each token has one successor, so it may occur only once.
SCRIPTS = {
    "words": "One ¦two th¦ree, fo¦ur é¦ five¦<|im_end|>",
    "qwen3": '<think>¦\nLook it up.\n¦</think>¦\n\nWait.\n¦<tool_call>¦\n{"name": "weather", "argu¦ments": '
    '{"city": "Köln"¦}}\n¦</tool_call>¦\n<tool¦_call>'
    '\n{"name": "weather", "arguments": {"days": 2}}\n</to¦ol_call>¦<|im_end|>',
    "qwen3_5_think": "Look it¦ up.\n</th¦ink>\n\n<tool_¦call>\n<function=weather>\n<para¦meter=city>\nKöln"
    "\n</parameter>¦\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call¦>\n¦<|im_end|>",
    "llama3_1": '<|python_tag|>¦{"name": "wea¦ther", "parameters": {"city": "Köln"}}¦<|eot_id|>',
    "gptoss": "<|channel|>¦analysis¦<|message|>¦Look it up.¦<|end|>¦<|start|>¦assistant<|chan¦nel|>commentary"
    '¦ to=functions.weather ¦<|constrain|>¦json<|mess¦age|>{"city": "Köln"}¦<|call|>',
}
SCRIPTS = {name: [f"<|{name}|>", *text.split("¦")] for name, text in SCRIPTS.items()}
SUCCESSORS = dict(pair for script in SCRIPTS.values() for pair in itertools.pairwise(script))
CONTEXT, FREE_WIDTH, WIDTH = 2048, 32, 96


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:deprecated$")  # OpenAI's client says so of /v1/completions


@pytest.fixture(scope="session")
def templates():
    folder = Path(distribution("trl").locate_file("trl/chat_templates"))
    return lambda name: folder / f"{name}.jinja"


@pytest.fixture(scope="session")
def tokenizer(templates):
    """One token a byte. The scripts' pieces are in the vocabulary too, but no text is cut into them."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    special = [*SPECIAL, *(script[0] for script in SCRIPTS.values())]
    pieces = [byte_level.pre_tokenize_str(piece)[0][0] for piece in SUCCESSORS if piece not in special + ADDED]
    pieces = [*sorted(byte_level.alphabet()), *pieces]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    # The library caches 10,000 words. Were each random number a new word, that would pass for a leak.
    digits = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([digits, byte_level])
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    backend.add_tokens(ADDED)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=ENDS[0], chat_template=templates("qwen3").read_text()
    )


@pytest.fixture(scope="session")
def ids(tokenizer):
    """Each token's id, by its text."""
    return {tokenizer.decode([token]): token for token in range(len(tokenizer))}


@pytest.fixture(scope="session")
def model(tokenizer, ids):
    """Random in its first dimensions, where it writes printable ASCII. The others hold the scripts."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=16,
        max_position_embeddings=CONTEXT,
        initializer_range=0.3,
        eos_token_id=[ids[end] for end in ENDS],
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    embedding, head, layer = model.model.embed_tokens.weight, model.lm_head.weight, model.model.layers[0]
    for weight in (embedding.T, head.T, layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight):
        weight[FREE_WIDTH:] = 0
    head[94:] = 0
    for dimension, (piece, successor) in enumerate(SUCCESSORS.items(), FREE_WIDTH):
        embedding[ids[piece], dimension], head[ids[successor], dimension] = 1000, 30
    return model


@pytest.fixture(scope="session")
def folder(model, tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny"
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def reciting(ids):
    """The parameters that make the model recite a script."""
    return lambda name: {"logit_bias": {str(ids[SCRIPTS[name][0]]): 100}, "temperature": 0, "max_tokens": 40}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


class Server:
    """`prelude` is Python that runs in the process before the command."""

    wait_for = staticmethod(wait_for)

    def __init__(self, log, arguments, prelude="", key=None, **environment):
        self._log = log
        command = [sys.executable, "-c", f"{prelude}\nfrom vkcore.cli import main; main()", "serve", "--port", "0"]
        # vk-llm's tests run the engine in the checking mode, which would make each step here several times slower.
        environment = os.environ | {"VKCORE_CHECK": "0"} | environment | ({"VKCORE_API_KEY": key} if key else {})
        with log.open("w") as file:
            self.process = subprocess.Popen([*command, *map(str, arguments)], env=environment, stdout=file, stderr=file)
        self._key = key

    def connect(self):
        wait_for(lambda: "Serving" in self.log or self.process.poll() is not None, 300)
        found = re.search(r"Serving .* at (http://127.0.0.1:(\d+))/v1", self.log)
        assert found, self.log
        self.url, self.port = found[1], int(found[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key or "none", max_retries=0, timeout=60)
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=60)
        return self

    @property
    def log(self):
        return self._log.read_text()

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def send(self, body, path="/v1/completions"):
        """Posts on a socket with a small buffer, and reads nothing."""
        data, connection = json.dumps(body).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        head = f"Host: localhost\r\nAuthorization: Bearer {self._key}\r\nContent-Length: {len(data)}"
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n".encode() + data)
        return connection

    def chat(self, messages="Hello", **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model="tiny", messages=messages, **options)

    def samples(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name == f"vkcore_{name}"]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name) if labels.items() <= sample.labels.items())

    def wait_until_idle(self):
        wait_for(lambda: self.metric("running") + self.metric("waiting") == 0)
        wait_for(lambda: self.metric("free_pages") == self.metric("pages") > 0)

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()


def _starter(tmp_path_factory, folder):
    servers = []

    def start(*flags, model=folder, connects=True, **options):
        servers.append(Server(tmp_path_factory.mktemp("server") / "log", [model, *flags], **options))
        return servers[-1].connect() if connects else servers[-1]

    yield start
    for server in servers:
        server.stop()


start = pytest.fixture(_starter, name="start")
start_for_session = pytest.fixture(_starter, name="start_for_session", scope="session")


@pytest.fixture(scope="session")
def server(start_for_session):
    """It has Qwen3's template. No test may make it log anything."""
    server = start_for_session("--parallel", 8, "--cache-tokens", 4096, "--name", "owner/tiny")
    yield server
    assert server.log.splitlines()[-1].startswith("Serving"), server.log
