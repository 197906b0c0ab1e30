"""`/v1/embeddings`. sentence-transformers is the reference."""

import base64
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

TEXTS = ["Größe 🙂", "a", "A private matter, and a longer one."]
LONG = "The train leaves at noon. " * 100
RECIPE = Path(__file__).parents[3] / "docs/recipes/embed.md"


@pytest.fixture(scope="module")
def saved(tokenizer, tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("encoder")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(path)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, pad_token="<s>").save_pretrained(
        path
    )
    chain = [modules.Transformer(str(path), max_seq_length=64), modules.Pooling(32), modules.Dense(32, 12)]
    SentenceTransformer(modules=[*chain, modules.Normalize()]).save(str(path / "tiny"), create_model_card=False)
    return path / "tiny"


@pytest.fixture(scope="module")
def reference(saved):
    return SentenceTransformer(str(saved), device="cpu")


@pytest.fixture(scope="module")
def served(start_for_session, saved):
    server = start_for_session("--parallel", 4, "--max-queue", 4, model=saved, key="sesame")
    yield server
    assert server.stop() == 0 and server.log.splitlines()[-1].startswith("Serving") and "on the CPU" not in server.log


def embed(server, inputs, model="tiny", **options):
    return server.client.embeddings.create(model=model, input=inputs, **options)


def assert_vectors(reply, expected):
    assert [each.index for each in reply.data] == list(range(len(expected)))
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 12, "user": "me"}])
def test_texts_and_token_ids(served, reference, options):
    ids, expected = reference.tokenizer(TEXTS)["input_ids"], reference.encode(TEXTS)
    for inputs in (TEXTS, ids):
        assert_vectors(reply := embed(served, inputs, **options), expected)
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
        assert_vectors(embed(served, inputs[0], **options), expected[:1])


def test_base64_on_the_wire(served, reference):
    reply = served.http.post("/v1/embeddings", json={"input": "a", "encoding_format": "base64"}).json()
    assert (reply["object"], reply["data"][0]["object"]) == ("list", "embedding")
    vector = np.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), "<f4")
    np.testing.assert_allclose(vector, reference.encode("a"), atol=1e-5)


def test_a_long_text_is_cut_only_on_request(served, reference):
    with pytest.raises(openai.BadRequestError, match=r"Input 1 .* than the 64") as caught:
        embed(served, ["a", LONG])
    assert caught.value.code == "context_length_exceeded"
    assert_vectors(reply := embed(served, LONG, extra_body={"truncate": True}), reference.encode([LONG]))
    assert reply.usage.prompt_tokens == 64


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": []}, "input", "no tokens"),
        ({"input": ["a", ""]}, "input", "Input 1 .* no tokens"),
        ({"input": [[1], [9999]]}, "input", "token ids"),
        ({"input": [10**400]}, "input", "token ids"),
        ({"input": ["a", 1]}, "input.0", "valid integer"),
        ({"input": ["a"] * 2049}, "input", "2048 inputs"),
        ({"dimensions": 8}, "dimensions", "12 dimensions"),
        ({"encoding_format": "int8"}, "encoding_format", "base64"),
        ({"input_type": "query"}, "input_type", "not supported"),
    ],
)
def test_a_bad_request(served, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        embed(served, "a", extra_body=fields)
    assert caught.value.param == param


def test_the_wrong_model_route_or_key(served, server):
    with pytest.raises(openai.NotFoundError):
        embed(served, "a", "text-embedding-3-small")
    with pytest.raises(openai.BadRequestError, match="Use /v1/embeddings"):
        served.chat()
    with pytest.raises(openai.BadRequestError, match="sentence-transformers"):
        embed(server, "a")
    assert served.http.post("/v1/embeddings", json={"input": "a"}, headers={"Authorization": ""}).status_code == 401


def test_requests_share_batches(served, reference):
    texts, before = [f"Text {number}. " * 6 for number in range(80)], served.metric("steps_total")
    with ThreadPoolExecutor(8) as pool:
        for reply, expected in zip(pool.map(embed, [served] * 80, texts), reference.encode(texts), strict=True):
            assert_vectors(reply, [expected])
    assert served.metric("steps_total") - before < 80


def test_a_full_queue_and_clients_that_leave(served):
    before = served.metric("prompt_tokens_total")
    connections = [served.send({"input": ["x" * 64] * 2048}, "/v1/embeddings") for _ in range(9)]
    served.wait_for(lambda: served.metric("requests_total", status="429") == 1)
    served.wait_for(lambda: served.metric("waiting"))
    for connection in connections:
        connection.close()
    served.wait_for(lambda: served.metric("running") + served.metric("waiting") == 0)
    assert served.metric("prompt_tokens_total") - before < 8 * 64 * 2048 and embed(served, "a").data


def test_a_flag_for_the_other_kind_of_model(start, saved):
    for failed, words in [
        (start("--cache-tokens", 64, model=saved, connects=False), "takes no --cache-tokens"),
        (start("--truncate", connects=False), "is for embedding models"),
    ]:
        assert failed.process.wait(60) == 1 and words in failed.log


@pytest.mark.slow
def test_a_replica_that_truncates(start, served, saved, reference):
    with tempfile.TemporaryDirectory() as folder:
        server = start("--replicas", 1, "--truncate", model=saved, RAY_TMPDIR=folder)
        assert_vectors(embed(server, [*TEXTS, LONG]), reference.encode([*TEXTS, LONG]))
        with pytest.raises(openai.BadRequestError):
            embed(server, LONG, extra_body={"truncate": False})
        assert server.stop() == 0


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_a_real_model(start, name):
    server, texts = start("--truncate", model=name), [*TEXTS, "", "query: how much protein should a child eat?", LONG]
    reply = embed(server, texts, name, timeout=600)
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    print(f"{name}: the largest difference is {np.abs([each.embedding for each in reply.data] - expected).max():.1e}")
    assert_vectors(reply, expected)
    assert "on the CPU" not in server.log
    if name in (recipe := RECIPE.read_text()):
        exec(re.search(r"```py\n(.*?)```", recipe, re.DOTALL)[1].replace("http://127.0.0.1:8000", server.url), {})
