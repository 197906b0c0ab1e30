"""Latency of ResNet-50, ViT-B/16 and BERT-base at batch 1 in fp16, host to host, beside a peer for each.

    python benchmarks/encoders.py [--profile] [resnet-50] [vit-base] [bert-base]

The peers are the Vulkan path of the `ncnn` wheel for ResNet-50, and eager PyTorch on CUDA for the others. Weights are
random, so nothing is downloaded. Every contender prepares in a process of its own; then they are timed in turn.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

TOLERANCE = 1e-2  # of the largest value that eager PyTorch gives in fp32
Run = Callable[[], Any]
Contender = Callable[[str], tuple[Run, Callable[[bool], str]]]  # prepares a model; gives a call and a closing remark


def build(name: str, batch: int = 1) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers as hf

    torch.manual_seed(0)
    torch.set_num_threads(min(4, torch.get_num_threads()))
    torch.set_grad_enabled(False)
    if name == "bert-base":
        ids = torch.randint(30_000, (batch, 128))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return hf.BertModel(hf.BertConfig()).eval(), inputs
    if name == "vit-base":
        model = hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000))
    else:
        model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):  # or activations grow past the range of halves
                layer.weight.uniform_(0.5, 1.0), layer.bias.normal_(std=0.1)
    return model.eval(), {"pixel_values": torch.randn(batch, 3, 224, 224)}


def with_vkcore(name: str) -> tuple[Run, Callable[[bool], str]]:
    import vkcore

    module, inputs = build(name)
    started = time.perf_counter()
    program = vkcore.compile(module, (), inputs, precision="fp16", fallback=False)
    seconds = time.perf_counter() - started
    model, arrays = vkcore.load(program, check=False), {key: tensor.numpy() for key, tensor in inputs.items()}
    expected = {key: tensor.numpy() for key, tensor in module(**inputs).items()}

    def remark(wants_profile: bool) -> str:
        actual = model(**arrays)
        error = np.max([np.abs(actual[key] - want).max() / np.abs(want).max() for key, want in expected.items()])
        if not error <= TOLERANCE:
            raise ValueError(f"it differs from eager by {error:.1e} of the largest value")
        text = f"error {error:.1e}, compiled in {seconds:.0f} s"
        return "\n".join([text, *profile_lines(model, arrays)]) if wants_profile else text

    return lambda: model(**arrays), remark


def profile_lines(model: Any, arrays: dict[str, np.ndarray]) -> Iterator[str]:
    """Dispatches with the same shader, size and traffic, such as those of repeated layers, share a line."""
    from vkcore.runtime.profiling import profile

    timings = profile(model, (), arrays, repeats=5)
    alike: dict[tuple[Any, ...], list[float]] = {}
    for item in timings:
        op = item.op.removeprefix("aten.").removesuffix(".default")
        alike.setdefault((op, item.shader, item.groups, item.bytes), []).append(item.microseconds)
    yield f"  {len(timings)} dispatches, {sum(item.microseconds for item in timings):.0f} us with a barrier after each"
    for (op, shader, groups, size), times in alike.items():
        mean = statistics.mean(times)
        yield f"  {len(times):3} x {mean:6.1f} us {groups:5} groups {size >> 10:6} KiB {op} ({shader})"


def with_cuda(name: str) -> tuple[Run, Callable[[bool], str]]:
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no CUDA device")
    module, inputs = build(name)
    module.cuda().half()

    def run() -> list[Any]:
        with torch.inference_mode():
            on_gpu = {key: x.cuda().half() if x.is_floating_point() else x.cuda() for key, x in inputs.items()}
            return [tensor.cpu() for tensor in module(**on_gpu).values()]

    return run, lambda _: f"torch {torch.__version__}, {torch.cuda.get_device_name()}"


def resnet_param() -> str:
    """ResNet-50 in ncnn's text format, with batch norm folded and each ReLU fused where ncnn can fuse it."""
    layers: list[str] = []
    every_blob: list[str] = []

    def add(kind: str, inputs: list[str], options: str = "", outputs: int = 1) -> list[str]:
        name = f"layer{len(layers)}"
        blobs = [f"{name}_{index}" for index in range(outputs)]
        layers.append(" ".join([kind, name, str(len(inputs)), str(outputs), *inputs, *blobs, options]))
        every_blob.extend(blobs)
        return blobs

    def convolve(x: list[str], inputs: int, outputs: int, kernel: int, stride: int, relu: bool) -> list[str]:
        options = f"0={outputs} 1={kernel} 3={stride} 4={kernel // 2} 5=1 6={outputs * inputs * kernel**2} 9={relu:d}"
        return add("Convolution", x, options)

    x, channels = add("Pooling", convolve(add("Input", []), 3, 64, 7, 2, True), "0=0 1=3 2=2 3=1 5=1"), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut, x = ([blob] for blob in add("Split", x, outputs=2))
            if block == 0:
                shortcut = convolve(shortcut, channels, 4 * width, 1, stride, False)
            x = convolve(convolve(x, channels, width, 1, 1, True), width, width, 3, stride, True)
            x = add("ReLU", add("BinaryOp", convolve(x, width, 4 * width, 1, 1, False) + shortcut, "0=0"))
            channels = 4 * width
    add("InnerProduct", add("Pooling", x, "0=1 4=1"), f"0=1000 1=1 2={1000 * channels}")
    return "\n".join(["7767517", f"{len(layers)} {len(every_blob)}", *layers, ""])


def with_ncnn(name: str) -> tuple[Run, Callable[[bool], str]]:
    import ncnn

    if not ncnn.get_gpu_count():
        raise RuntimeError("ncnn finds no Vulkan device")
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = True
    text = resnet_param()
    if net.load_param_mem(text) or net.load_model(ncnn.DataReaderFromEmpty()):
        raise RuntimeError("ncnn did not load the network")
    image = np.random.default_rng(0).standard_normal((3, 224, 224), np.float32)
    (first,), (last,) = net.input_names(), net.output_names()

    def run() -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input(first, ncnn.Mat(image))
            status, logits = extractor.extract(last)
            if status or logits.w != 1000:
                raise RuntimeError(f"ncnn failed with status {status}")
            return np.array(logits)

    return run, lambda _: f"ncnn {ncnn.__version__}, {ncnn.get_gpu_info().device_name()}"


PEERS = {"resnet-50": with_ncnn, "vit-base": with_cuda, "bert-base": with_cuda}


def median_milliseconds(run: Run, seconds: float) -> float:
    """The first half of the time lets the clocks rise."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[len(times) // 2 :])


def contend(contender: Contender, name: str, options: argparse.Namespace, parent: Connection) -> None:
    """Sends None when ready and, once told to go, the time and a remark. A failure is sent as text."""
    try:
        run, remark = contender(name)
        run()
        parent.send(None)
        parent.recv()
        parent.send((median_milliseconds(run, options.seconds), remark(options.profile)))
    except Exception as error:
        parent.send(f"{type(error).__name__}: {error}")


def answer(child: Connection, deadline: float) -> Any:
    try:
        return child.recv() if child.poll(max(0.0, deadline - time.monotonic())) else "it took too long"
    except (EOFError, OSError):
        return "its process died"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(PEERS), help=", ".join(PEERS))
    parser.add_argument("--profile", action="store_true", help="print the GPU time of vkcore's dispatches")
    parser.add_argument("--no-peers", action="store_true", help="time vkcore alone")
    parser.add_argument("--seconds", type=float, default=0.6, help="how long to time each contender")
    parser.add_argument("--timeout", type=float, default=600, help="seconds allowed for preparing, and for each timing")
    options = parser.parse_args()
    if unknown := set(options.models) - set(PEERS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")

    context, children = multiprocessing.get_context("spawn"), {}
    for name in options.models:
        for contender in (with_vkcore,) if options.no_peers else (with_vkcore, PEERS[name]):
            ours, theirs = context.Pipe()
            process = context.Process(target=contend, args=(contender, name, options, theirs), daemon=True)
            process.start()
            theirs.close()
            children[name, contender] = process, ours
    deadline = time.monotonic() + options.timeout
    results = {key: answer(child, deadline) for key, (_, child) in children.items()}
    for key, (process, _) in children.items():
        if results[key] is not None:
            process.kill()  # so that it cannot disturb the others

    for key, (process, child) in children.items():
        if results[key] is None:
            child.send(None)
            results[key] = answer(child, time.monotonic() + options.timeout)
        process.kill()
        process.join()
        (name, contender), result = key, results[key]
        line = f"failed: {result}" if isinstance(result, str) else "{:8.2f} ms  {}".format(*result)
        print(f"{name:10} {contender.__name__.removeprefix('with_'):7}{line}", flush=True)
    for name in options.models:
        own, peer = results[name, with_vkcore], results.get((name, PEERS[name]))
        if isinstance(own, tuple) and isinstance(peer, tuple):
            print(f"{name}: vkcore is {peer[0] / own[0]:.2f}x as fast as its peer")
    return any(isinstance(result, str) for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
