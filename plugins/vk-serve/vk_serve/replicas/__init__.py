"""`--replicas`: one engine for each GPU, on Ray Serve.

HTTP stays in the command's own process, so the key, the guard and the limits are the same as with one engine. Ray
Serve's proxy is not used. Ray reads its settings as it is imported, so that happens only after they are made.
"""

import importlib.util
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from vk_serve.backend import Backend
from vk_serve.loading import Settings
from vk_serve.replicas import gpus
from vkcore import VkcoreError


@contextmanager
def replicated(settings: Settings, count: int, device: str | None, address: str | None, port: int) -> Iterator[Backend]:
    """`address` is that of a Ray cluster. Without one, a private Ray runs for as long as the replicas do."""
    if importlib.util.find_spec("ray") is None:
        raise VkcoreError('--replicas needs Ray Serve. Install it with: pip install "ray[serve]"')
    devices = None if device is None else [each.strip() for each in device.split(",")]
    if address is None:
        devices = gpus.choose(count, devices)
        make_private()
    os.environ.setdefault("RAY_COLOR_PREFIX", str(int(sys.stderr.isatty())))  # of the replicas' lines
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # Ray would hide lines that differ only in their numbers
    from vk_serve.replicas import cluster, deployment

    with cluster.connected(address, count), deployment.deployed(settings, count, devices, port) as backend:
        yield backend


def make_private() -> None:
    """Sets up the environment for a Ray that only this process can reach, and that contacts nobody."""
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this keeps Ray to the loopback address
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",  # or any local user could go round the API key, and run code
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    os.environ.setdefault("RAY_worker_niceness", "0")  # by default any other work starves the engines
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray Serve warns of its own code
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would number the GPUs by it, but Vulkan does not
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count() or 1))  # Ray would leave one thread to compile with
