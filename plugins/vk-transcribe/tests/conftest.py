import av
import numpy as np
import pytest
import tokenizers
import torch
import transformers

MARKS = ["endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe", "nospeech", "notimestamps"]
IDS = {name: 256 + at for at, name in enumerate(MARKS)}


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    """A random model whose window is one second, its feature extractor, its tokenizer, and their folder."""
    torch.manual_seed(0)
    ends = {f"{name}_token_id": IDS["endoftext"] for name in ("bos", "eos", "pad")}
    ends |= {"decoder_start_token_id": IDS["startoftranscript"], "begin_suppress_tokens": [IDS["endoftext"]]}
    layer = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in layer.items()}
    sizes |= {"d_model": 32, "num_mel_bins": 20, "max_source_positions": 50, "max_target_positions": 20}
    config = transformers.WhisperConfig(vocab_size=256 + len(MARKS) + 51, init_std=0.4, **sizes, **ends)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **ends,
        max_length=20,
        suppress_tokens=[*range(94, 256), *range(IDS["startoftranscript"], IDS["notimestamps"])],  # leaves ASCII
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": IDS[code] for code in ("en", "de", "fr")},
        task_to_id={task: IDS[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=IDS["notimestamps"],
        max_initial_timestamp_index=5,
    )
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in MARKS])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    extractor, folder = transformers.WhisperFeatureExtractor(20, chunk_length=1), tmp_path_factory.mktemp("whisper")
    for part in (model, extractor, tokenizer):
        part.save_pretrained(folder)
    return model, extractor, tokenizer, folder


@pytest.fixture
def record(tmp_path):
    """A function that writes samples, [length] or [length, channels], to a file of that name."""

    def write(name, samples, rate=16000, codec="pcm_f32le", layout="mono"):
        with av.open(tmp_path / name, "w") as container:
            stream = container.add_stream(codec, rate=rate, layout=layout)
            container.start_encoding()
            if len(samples):
                frame = av.AudioFrame.from_ndarray(samples.astype(np.float32).reshape(1, -1), "flt", layout)
                frame.sample_rate = rate
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
        return tmp_path / name

    return write
