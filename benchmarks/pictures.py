"""Times diffusers' Stable Diffusion 1.5 pipeline under torch.compile, beside the same in eager PyTorch on CUDA.

Both are in float16 with random weights, and make one picture of 512 x 512 pixels from a prompt, with guidance. vkcore's
pipeline stays on the CPU, and has its text encoder, UNet and VAE decoder compiled. The pictures are compared.
"""

import argparse
import gc
import logging
import multiprocessing
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import numpy as np

TOLERANCE = 2.0  # the mean difference between the two pictures, in levels of 255


def build(is_tiny: bool) -> Any:
    import diffusers
    import torch
    import transformers

    logging.disable(logging.WARNING)
    width, text, heads, groups = (16, 16, 2, 4) if is_tiny else (320, 768, 12, 32)
    config = transformers.CLIPTextConfig(
        hidden_size=text, intermediate_size=4 * text, num_attention_heads=heads, num_hidden_layers=heads
    )
    unet = {"block_out_channels": (width, 2 * width, 4 * width, 4 * width), "cross_attention_dim": text}
    with torch.device("meta"):  # PyTorch's own random weights would take longer than compiling
        parts = {
            "text_encoder": transformers.CLIPTextModel(config),
            "unet": diffusers.UNet2DConditionModel(sample_size=8 if is_tiny else 64, norm_num_groups=groups, **unet),
            "vae": diffusers.AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                block_out_channels=(8, 8, 16, 16) if is_tiny else (128, 256, 512, 512),
                layers_per_block=2,
                norm_num_groups=groups,
            ),
        }
    random = np.random.default_rng(0)
    noise = torch.from_numpy(random.random(1 << 25, np.float32) * 2 - 1)
    for part in parts.values():
        part.half().to_empty(device="cpu").eval().requires_grad_(False)
        for name, weight in part.named_parameters():
            rows = weight.view(len(weight), -1)
            for piece in rows.split(len(noise) // 2 // rows.shape[1]):
                start = random.integers(len(noise) // 2)
                scale = rows.shape[1] ** -0.5 if weight.ndim > 1 else 0.05
                piece.copy_(noise[start : start + piece.numel()].view_as(piece) * scale)
            weight += weight.ndim == 1 and name.endswith("weight")  # a norm's
        for positions in part.buffers():
            positions.copy_(torch.arange(positions.numel()))
    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocabulary = {token: number for number, token in enumerate(letters)}
    vocabulary |= {"<|startoftext|>": config.bos_token_id, "<|endoftext|>": config.eos_token_id}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    scheduler = diffusers.PNDMScheduler(1000, 0.00085, 0.012, "scaled_linear", skip_prk_steps=True, steps_offset=1)
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipe = diffusers.StableDiffusionPipeline(tokenizer=tokenizer, scheduler=scheduler, **parts, **absent)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def picture(pipe: Any, options: argparse.Namespace) -> np.ndarray:
    import torch

    generator = torch.Generator().manual_seed(0)
    return np.asarray(pipe("a lighthouse at dusk", num_inference_steps=options.steps, generator=generator).images[0])


def median_seconds(pipe: Any, options: argparse.Namespace) -> float:
    times = []
    for _ in range(options.repeats):
        started = time.perf_counter()
        picture(pipe, options)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def peer(options: argparse.Namespace, parent: Connection) -> None:
    """Prepares while vkcore compiles, and is timed when it is told to."""
    import torch

    pipe = build(options.tiny).to("cuda" if torch.cuda.is_available() else "cpu")
    parent.send((pipe.device.type, picture(pipe, options)))
    parent.recv()
    picture(pipe, options)
    parent.send(median_seconds(pipe, options))


class Clock:
    """Sums the time spent in some functions, each less the time in those of them that it calls."""

    def __init__(self) -> None:
        self.seconds: Counter[tuple[str, str]] = Counter()
        self._part, self._inner = "", 0.0

    def watch(self, owner: Any, name: str, label: str, part: str = "") -> None:
        function: Callable[..., Any] = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            outer, inner_before, started = self._part, self._inner, time.perf_counter()
            self._part, self._inner = part or outer, 0.0
            try:
                return function(*args, **kwargs)
            finally:
                took = time.perf_counter() - started
                self.seconds[self._part, label] += took - self._inner
                self._part, self._inner = outer, inner_before + took

        setattr(owner, name, timed)

    def report(self, title: str, scale: float, unit: str) -> None:
        print(title)
        for (part, label), seconds in self.seconds.items():
            if seconds * scale >= 0.05:
                print(f"  {seconds * scale:7.1f} {unit}  {part + ': ' if part else ''}{label}", flush=True)
        self.seconds.clear()


def compile_parts(pipe: Any) -> Clock:
    import torch

    import vkcore
    from vkcore.dynamo import compiled, watch
    from vkcore.runtime import executor, method

    how = {"backend": "vkcore", "fullgraph": True, "options": {"fallback": False, "check": False}}
    pipe.text_encoder = torch.compile(pipe.text_encoder, **how)
    pipe.unet = torch.compile(pipe.unet, **how)
    pipe.vae.decode = torch.compile(pipe.vae.decode, **how)
    clock = Clock()
    clock.watch(pipe.text_encoder, "forward", "Dynamo", "text encoder")
    clock.watch(pipe.unet, "forward", "Dynamo", "UNet")
    clock.watch(pipe.vae, "decode", "Dynamo", "VAE decoder")
    clock.watch(compiled.Compiled, "__call__", "the backend")
    clock.watch(vkcore, "compile", "vkcore.compile")
    clock.watch(compiled.Model, "__init__", "loading")
    clock.watch(watch.WeightWatch, "changed", "checking the weights, while the GPU works")
    clock.watch(method.Method, "_start", "planning, copying in and submitting")
    clock.watch(executor.Executor, "collect", "waiting for the GPU, and copying out")
    clock.watch(pipe.scheduler.__class__, "step", "the scheduler")
    clock.watch(pipe.image_processor, "postprocess", "making the image")
    clock.watch(sys.modules[__name__], "picture", "the rest of the pipeline")
    return clock


def print_profiles(pipe: Any, options: argparse.Namespace) -> None:
    """The GPU's time in one call of each compiled part, by kernel."""
    from vkcore.runtime.model import Model
    from vkcore.runtime.profiling import profile

    with mock.patch.object(Model, "submit", autospec=True, side_effect=Model.submit) as submit:
        picture(pipe, options)
    calls = {call.args[0]: call.args[1:] for call in submit.call_args_list}
    for part, (model, args) in zip(("text encoder", "UNet", "VAE decoder"), calls.items(), strict=True):
        timings, totals, counts = profile(model, args, {}, repeats=2), Counter[str](), Counter[str]()
        for item in timings:
            kernel = f"{item.op.removeprefix('aten.').removesuffix('.default')} ({item.shader})"
            totals[kernel] += round(item.microseconds)
            counts[kernel] += 1
        print(f"The {part} has {len(timings)} dispatches, which take {totals.total()} us with a barrier after each:")
        for kernel, total in totals.most_common(options.kernels):
            if total >= totals.total() / 200:
                print(f"  {total:7} us {counts[kernel]:4} x {kernel}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a shrunken pipeline, to try this without a GPU")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kernels", type=int, default=10, help="the most to list for each part")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    child, theirs = context.Pipe()
    context.Process(target=peer, args=(options, theirs), daemon=True).start()
    theirs.close()
    started = time.perf_counter()
    import torch

    pipe = build(options.tiny)
    clock, built = compile_parts(pipe), time.perf_counter()
    gc.freeze()  # Tracing sets off many collections, and each would go over all that was imported.
    actual = picture(pipe, options)
    first = time.perf_counter() - built
    clock.report(f"Building took {built - started:.1f} s, and the first picture {first:.1f} s:", 1, "s")
    device, expected = child.recv()
    picture(pipe, options)
    clock.seconds.clear()
    own = median_seconds(pipe, options)
    clock.report(f"vkcore takes {1000 * own:.1f} ms for a picture:", 1000 / options.repeats, "ms")
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        unguarded = median_seconds(pipe, options)
    child.send(None)
    other = child.recv()
    print(f"Eager PyTorch on {device} takes {1000 * other:.1f} ms, so vkcore is {other / own:.2f}x as fast.")
    print(f"Without Dynamo's guards vkcore takes {1000 * unguarded:.1f} ms, and is {other / unguarded:.2f}x as fast.")
    error, spread = np.abs(actual.astype(float) - expected).mean(), expected.std()
    print(f"The pictures differ by {error:.2f} levels of 255 on average; their pixels spread by {spread:.0f}.")
    print_profiles(pipe, options)
    return not error <= TOLERANCE < spread / 4


if __name__ == "__main__":
    sys.exit(main())
