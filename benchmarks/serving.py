"""Tokens/s and time to the first token of `vkcore serve` under load, beside `llama-server` on the same GGUF file.

    python benchmarks/serving.py [SHAPE ...]

Each client streams four completions in turn: 64 to 512 random token ids in, and 128 tokens out at temperature 0.8.
A round of one request each warms the server first. The peer is run twice, and its better figures count.
"""

import argparse
import json
import random
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path

import gguf_files
from decoder_shapes import SHAPES
from llm_programs import Variant

CLIENTS = (1, 8, 32)
PEER = shlex.split("llama-server -ngl 99 -fa on -np 32 -c 32768 --threads-http 40 --cache-ram 0")
OURS = [sys.executable, "-m", "vkcore.cli", "serve"]
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
Figures = dict[str, float]


@contextmanager
def server(command: list[str]) -> Iterator[int]:
    """Yields the port, once the server is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()
            process.wait()


def is_healthy(port: int) -> bool:
    with suppress(OSError), _http.open(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


def client(port: int, requests: int, seed: str) -> list[tuple[float, int]]:
    """For each request, the milliseconds to its first token and the tokens that the server counted."""
    rng, results = random.Random(seed), []
    fields = {"max_tokens": 128, "ignore_eos": True, "temperature": 0.8, "stream": True}
    for _ in range(requests):
        prompt = rng.choices(range(200, 1000), k=rng.randint(64, 512))
        body = json.dumps(fields | {"prompt": prompt, "stream_options": {"include_usage": True}}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
        )
        start = time.perf_counter()
        with _http.open(request) as reply:
            events = (line for line in reply if line.startswith(b"data: {"))
            first, waited = next(events), 1000 * (time.perf_counter() - start)
            results.append((waited, json.loads([first, *events][-1].partition(b" ")[2])["usage"]["completion_tokens"]))
    return results


def load(port: int, clients: int) -> Figures:
    for requests in (1, 4):
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            seeds = [f"{clients}, {requests}, {index}" for index in range(clients)]
            waits, tokens = zip(*chain(*pool.map(partial(client, port, requests), seeds)), strict=True)
    return {"tokens_per_s": sum(tokens) / (time.perf_counter() - start), "first_token_ms": statistics.median(waits)}


def figures(command: list[str], script: Path | None) -> list[Figures]:
    with server(command) as port:
        if not script:
            return [load(port, clients) for clients in CLIENTS]
        printed = subprocess.check_output([sys.executable, script, str(port), *map(str, CLIENTS)])
        return list(map(json.loads, printed.splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=["llama-3.2-1b", "llama-3.1-8b"], metavar="SHAPE")
    parser.add_argument("--keep", type=Path, help="use the files in this folder, and leave them there")
    parser.add_argument("--peer-runs", type=int, default=2, help="0 leaves the peer out")
    parser.add_argument(
        "--clients",
        type=Path,
        metavar="SCRIPT",
        help="other clients: run as `SCRIPT PORT 1 8 32`, it prints tokens_per_s and first_token_ms as lines of JSON",
    )
    options = parser.parse_args()
    print("| shape | clients | vkcore | llama-server | ratio | first token, ms | llama-server's |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        for shape in options.shapes:
            if not (path := Variant(shape, "Q4_0").gguf(options.keep or Path(temporary))).exists():
                gguf_files.write_model(SHAPES[shape], "Q4_0", path)
            ours = figures([*OURS, str(path)], options.clients)
            peers = [figures([*PEER, "-m", str(path)], options.clients) for _ in range(options.peer_runs)]
            for clients, own, *others in zip(CLIENTS, ours, *peers, strict=True):
                rate = max((other["tokens_per_s"] for other in others), default=float("nan"))
                wait = min((other["first_token_ms"] for other in others), default=float("nan"))
                rates = f"{own['tokens_per_s']:,.0f} | {rate:,.0f} | {own['tokens_per_s'] / rate:.2f}"
                print(f"| {shape} | {clients} | {rates} | {own['first_token_ms']:.1f} | {wait:.1f} |", flush=True)


if __name__ == "__main__":
    main()
