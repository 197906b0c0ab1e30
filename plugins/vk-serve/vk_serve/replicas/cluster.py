"""Starts Ray, or joins a cluster."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import ray
from vk_llm.errors import failing_as

from vkcore import VkcoreError

_OBJECT_STORE_BYTES = 2**30  # only bodies and replies pass through it; by default it takes 30% of the memory


@contextmanager
def connected(address: str | None, gpus: int) -> Iterator[None]:
    try:
        if address is None:
            _start(gpus)
        else:
            _join(address, gpus)
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Ray's own prints a stack dump
        yield
    finally:
        ray.shutdown()


def without_dashboard() -> AbstractContextManager[Any]:
    """Ray starts the dashboard's process even when that and usage statistics are off, and no setting prevents it.

    All that the process then does is to ask the metadata servers of three clouds which one it runs in.
    """
    return patch("ray._private.node.Node.start_api_server")


def _start(gpus: int) -> None:
    with failing_as("Ray did not start", "See its logs, under $RAY_TMPDIR or /tmp/ray."), without_dashboard():
        ray.init(
            "local",
            num_cpus=0,  # Ray would start an idle process for each
            num_gpus=gpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


def _join(address: str, gpus: int) -> None:
    if address == "local" or "://" in address:
        raise VkcoreError(f"--ray-address takes auto or HOST:PORT, not {address!r}. Run this on a node of the cluster.")
    with failing_as(
        f"Cannot join the Ray cluster at {address}", "Check the address, and run this on one of its nodes."
    ):
        ray.init(address, logging_level=logging.ERROR)
    if (present := ray.cluster_resources().get("GPU", 0)) < gpus:
        cure = "Add nodes, or start them with `ray start --num-gpus N`."
        raise VkcoreError(f"{gpus} GPUs are needed, and the Ray cluster has {present:.0f}. {cure}")
