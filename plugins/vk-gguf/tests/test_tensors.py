import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from vk_gguf import tensors
from vk_gguf.blocks import READERS, WIDENED, pack_rows
from vk_gguf.header import StoredTensor, read_header

Type = gguf.GGMLQuantizationType
PACKED = [Type[name] for name in "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()]  # noqa: SIM905


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.mark.parametrize("kind", READERS, ids=lambda kind: kind.name)
def test_any_bytes_give_exactly_what_gguf_gives(kind):
    block, size = gguf.GGML_QUANT_SIZES[kind]
    rows = np.random.default_rng(0).integers(256, size=(200, 768 // block * size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        weight, theirs = pack_rows(rows, kind), gguf.dequantize(rows, kind)
        is_finite = np.isfinite(theirs)
        assert is_finite.mean() > 0.9 and np.array_equal(weight.dequantize()[is_finite], theirs[is_finite])
    assert (weight.nbytes <= 1.07 * rows.nbytes) == (kind not in WIDENED) == (kind in PACKED)


def test_what_llama_quantize_wrote_is_read_exactly_in_chunks(files, contents, threads, monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK", 3 * 256)
    stored = [tensor for tensor in read_header(files / "types.gguf").tensors.values() if tensor.kind in READERS]
    assert {tensor.kind for tensor in stored} >= set(PACKED)
    for tensor in stored:
        theirs = gguf.dequantize(*contents("types")[1][tensor.name])
        assert np.array_equal(tensors.read_packed(tensor, threads).dequantize(), theirs), tensor.name


def test_reading_takes_little_more_memory_than_the_result(tmp_path, threads):
    tensor = StoredTensor("large", Type.Q4_K, (32768, 4096), tmp_path / "zeros", 0)
    with open(tensor.path, "wb") as file:
        file.truncate(tensor.nbytes)
    tracemalloc.start()
    try:
        tensors.read_packed(tensor, threads)
        assert tracemalloc.get_traced_memory()[1] < 1.4 * tensor.nbytes
    finally:
        tracemalloc.stop()
