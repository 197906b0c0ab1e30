"""Times whole encoder-decoder pipelines in fp16 beside Transformers' `generate` in eager PyTorch on CUDA.

    python benchmarks/seq2seq.py [--shrink] [whisper-small] [t5-base]

Whisper turns 30 s of samples into 100 tokens, spectrogram included. T5 turns 64 tokens into 100. The weights are
random, so nothing is downloaded. Each model prepares in a process of its own, and then they are timed in turn.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
from vk_llm import LLM
from vk_llm.building import DEFAULT_CONTEXT, codec_of
from vk_llm.recipe import MAX_CONTEXT
from vk_llm.requests import Request
from vk_llm.sampling import GREEDY
from vk_llm.seq2seq.export import compile_seq2seq
from vk_llm.seq2seq.runner import control_of, load_seq2seq
from vk_llm.slot_sampling import settings_row
from vk_transcribe.building import compile_speech, describe
from vk_transcribe.decoder import WindowDecoder
from vk_transcribe.spectrogram import Spectrogram

import vkcore
from vkcore.runtime.profiling import profile

TOLERANCE = 0.05  # of a logprob, against eager PyTorch in fp32
OPTIONS = {"precision": "fp16", "fallback": False}


class Pipeline(NamedTuple):
    reference: Any  # Transformers' model, in fp32 on the CPU
    source: torch.Tensor  # what its encoder reads
    opening: list[int]  # what its decoder reads first
    model: vkcore.Model
    encoded: tuple[np.ndarray, ...]  # the arguments of `encode`
    run: Callable[[], Any]
    checked_run: Callable[[], tuple[list[int], float]]  # gives the tokens and the sum of their logprobs
    run_eager: Callable[[Any], list[int]]


def whisper_small(count: int, shrink: bool, stack: ExitStack) -> Pipeline:
    width, layers, end = (128, 2, 1000) if shrink else (768, 12, 50257)
    layer = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in layer.items()}
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": end + 1}
    config = transformers.WhisperConfig(
        vocab_size=end + 1608, d_model=width, begin_suppress_tokens=None, **sizes, **ids
    )
    reference, extractor = transformers.WhisperForConditionalGeneration(config), transformers.WhisperFeatureExtractor()
    reference.eval().generation_config = transformers.GenerationConfig(
        **ids,
        suppress_tokens=list(range(end, config.vocab_size)),  # so that the reply does not end early
        is_multilingual=True,
        lang_to_id={"<|en|>": end + 2},
        task_to_id={"transcribe": end + 102},
        no_timestamps_token_id=end + 106,
        max_initial_timestamp_index=50,
    )
    # As it is initialised, the model would repeat one token, which would make agreement easy.
    reference.model.decoder.embed_positions.weight.normal_()
    description, opening = describe(config, reference.generation_config, extractor), [end + n for n in (1, 2, 102, 106)]
    model = stack.enter_context(vkcore.load(compile_speech(reference, description, **OPTIONS), check=False))
    decoder, samples = WindowDecoder(model), np.random.default_rng(0).normal(0, 0.1, 480_000).astype(np.float32)

    def run() -> tuple[list[int], float]:
        decoder.hear(Spectrogram([samples], description.sound).window(0))
        reply = decoder.write(opening, max_tokens=count)
        return reply.tokens, reply.mean_logprob * (count + 1)

    def run_eager(eager: Any) -> list[int]:
        features = extractor(samples, sampling_rate=16000, return_tensors="pt", device=eager.device.type)
        source = features.input_features.to(eager.device, eager.dtype)
        return eager.generate(source, language="en", max_new_tokens=count)[0].tolist()[-count:]

    source = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    return Pipeline(reference, source, opening, model, (source.numpy(),), run, run, run_eager)


def t5_base(count: int, shrink: bool, stack: ExitStack) -> Pipeline:
    width, layers, vocabulary = (128, 2, 1000) if shrink else (768, 12, 32128)
    sizes = {"d_model": width, "d_ff": 4 * width, "num_heads": width // 64, "num_layers": layers}
    config = transformers.T5Config(vocab_size=vocabulary, decoder_start_token_id=0, **sizes)
    reference = transformers.T5ForConditionalGeneration(config).eval()
    reference.generation_config.suppress_tokens = [config.eos_token_id]
    # As it is initialised, the model would repeat one token, which would make agreement easy.
    reference.shared.weight.mul_(3)
    reference.decoder.final_layer_norm.weight.normal_()
    program = compile_seq2seq(reference, context=DEFAULT_CONTEXT, max_context=MAX_CONTEXT, **OPTIONS)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(vocabulary)}, "w2"))
    codec = codec_of(transformers.PreTrainedTokenizerFast(tokenizer_object=words), config.eos_token_id)
    engine = load_seq2seq(program, program.metadata, DEFAULT_CONTEXT)
    llm, source = stack.enter_context(LLM._around(engine, codec)), torch.randint(2, vocabulary, (1, 64))

    def run(logprobs: int | None = None) -> list[Any]:
        return list(llm.stream(Request(source[0].tolist(), count, logprobs=logprobs)))

    def checked_run() -> tuple[list[int], float]:
        outputs = run(0)
        return [output.token for output in outputs], sum(output.logprobs.chosen for output in outputs)

    def run_eager(eager: Any) -> list[int]:
        return eager.generate(source.to(eager.device), max_new_tokens=count)[0, 1:].tolist()

    encoded = (source.numpy(), np.array(source.shape[1], np.int64))
    return Pipeline(reference, source, [0], engine.runner.model, encoded, run, checked_run, run_eager)


PIPELINES = {"whisper-small": whisper_small, "t5-base": t5_base}


def agreement(pipeline: Pipeline, eager_tokens: list[int], device: str) -> tuple[bool, str]:
    """Eager PyTorch reads vkcore's tokens, so that one near tie does not change all that follows."""
    (tokens, total), reference = pipeline.checked_run(), pipeline.reference.to(device)
    read = torch.tensor([pipeline.opening + tokens[:-1]], device=device)
    logits = reference(pipeline.source.to(device), decoder_input_ids=read).logits[0, -len(tokens) :].cpu()
    logits[:, reference.generation_config.suppress_tokens] = -torch.inf
    logprobs = logits.log_softmax(-1)
    chosen = logprobs[torch.arange(len(tokens)), torch.tensor(tokens)]
    behind, error = logprobs.amax(-1) - chosen, abs(total - chosen.sum().item()) / len(tokens)
    shared = next((at for at, (a, b) in enumerate(zip(tokens, eager_tokens, strict=False)) if a != b), len(tokens))
    return bool(behind.max() <= TOLERANCE and error <= TOLERANCE), (
        f"{int((behind == 0).sum())} of {len(tokens)} tokens ({len(set(tokens))} distinct) are fp32 eager's choice, "
        f"none is over {behind.max():.1e} behind it, and the mean logprob differs by {error:.1e}; "
        f"the first {shared} are those of the timed peer"
    )


def print_profile(model: vkcore.Model, name: str, arguments: tuple[np.ndarray, ...], lines: int) -> None:
    # `profile` calls a model's `forward`, so this shows it another method in that place.
    method: Any = SimpleNamespace(_session=model._session, _forward=lambda: model.methods[name])
    timings, by_op = profile(method, arguments, {}, repeats=3), defaultdict(list)
    for item in timings:
        by_op[f"{item.op} ({item.shader})"].append(item.microseconds)
    total = sum(item.microseconds for item in timings)
    print(f"  {name}: {len(timings)} dispatches, {total:.0f} us with a barrier after each")
    for label, times in sorted(by_op.items(), key=lambda pair: -sum(pair[1]))[:lines]:
        print(f"  {sum(times):9.0f} us = {len(times):3} x {sum(times) / len(times):8.1f} {label}")


def median_milliseconds(run: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


@torch.no_grad()
def measure(name: str, options: argparse.Namespace, ready: Any, turn: Any) -> None:
    began, device = time.perf_counter(), "cuda" if torch.cuda.is_available() else "cpu"
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    torch.set_num_threads(max(torch.get_num_threads() // len(options.models), 1))
    with ExitStack() as stack:
        try:
            pipeline = PIPELINES[name](options.tokens, options.shrink, stack)
            eager = deepcopy(pipeline.reference).to(device, torch.float16 if device == "cuda" else torch.float32)
            agrees, remark = agreement(pipeline, pipeline.run_eager(eager), device)
            prepared, recordings = time.perf_counter() - began, pipeline.model.stats["recordings"]
        finally:
            ready.wait()
        with turn:
            ours = median_milliseconds(pipeline.run, 2 * options.repeats - 1)
            recordings = pipeline.model.stats["recordings"] - recordings
            theirs = median_milliseconds(lambda: pipeline.run_eager(eager), options.repeats)
            print(f"{name}: vkcore {ours:.1f} ms, eager on {device} {theirs:.1f} ms: {theirs / ours:.2f}x as fast")
            print(f"  {'agrees' if agrees else 'DISAGREES'}: {remark}")
            print(f"  prepared in {prepared:.0f} s; {recordings} recordings while timed", flush=True)
            settings = settings_row(GREEDY, 0, logprobs=None, is_masked=False)
            control = control_of(settings, 5, options.tokens // 2, len(pipeline.opening))
            print_profile(pipeline.model, "encode", pipeline.encoded, options.lines)
            print_profile(pipeline.model, "decode", (control,), options.lines)
            sys.stdout.flush()
    sys.exit(not agrees)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(PIPELINES), help=", ".join(PIPELINES))
    parser.add_argument("--shrink", action="store_true", help="use small models, to try this script without a GPU")
    parser.add_argument("--tokens", type=int, default=100, help="the length of a reply")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of eager PyTorch")
    parser.add_argument("--lines", type=int, default=9, help="of each profile")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    if unknown := set(options.models) - set(PIPELINES):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    shared = options, context.Barrier(len(options.models)), context.Lock()
    processes = [context.Process(target=measure, args=(name, *shared)) for name in options.models]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return any(process.exitcode for process in processes)


if __name__ == "__main__":
    sys.exit(main())
