"""Seconds from the start of a `vkcore generate` process to its first token, from the compiled cache.

python benchmarks/first_token.py [MODEL]
"""

import os
import statistics
import subprocess
import sys
import time

RUNS = 5


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = ["vkcore", "generate", model, "What is the capital of France?", "--quantize", "int4", "--max-tokens", "4"]
    subprocess.run(command, check=True, capture_output=True)  # fills the caches
    traced = subprocess.run(
        command, check=True, capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in traced.stderr.splitlines()}
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout
            first = process.stdout.read(1)
            seconds.append(time.perf_counter() - start)
            process.stdout.read()
        if process.returncode or not first:
            raise SystemExit("vkcore generate failed")
    print(f"first token after {statistics.median(seconds):.2f} s (median of {RUNS}, slowest {max(seconds):.2f} s)")
    print(f"imports numpy: {'numpy' in imported}; imports torch: {'torch' in imported}")


if __name__ == "__main__":
    main()
