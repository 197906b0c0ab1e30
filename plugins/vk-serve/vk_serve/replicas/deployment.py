"""Puts the replicas on Ray Serve, and takes them off again."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ray import serve
from vk_llm.errors import failing_as

from vk_serve.backend import Backend
from vk_serve.loading import Settings
from vk_serve.replicas.replica import Replica
from vk_serve.replicas.router import Router
from vkcore import VkcoreError

_LOGGING = {"log_level": "ERROR", "enable_access_log": False}
_SPARE_CALLS = 64  # beyond a replica's own queue, so that it is the replica that says 429, and Ray makes nobody wait


@contextmanager
def deployed(settings: Settings, count: int, devices: list[str] | None, port: int) -> Iterator[Backend]:
    room = count * (settings.parallel + settings.max_queue)
    deployment = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options={"num_cpus": 0, "num_gpus": 1},
        max_ongoing_requests=room + _SPARE_CALLS,
        max_constructor_retry_count=1,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,  # the server has drained by then
        logging_config=_LOGGING,
    )
    # If this process is killed, a cluster keeps its replicas. With this name, the next start replaces them.
    name = f"vkcore-{socket.gethostname()}-{port}"
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve.start(proxy_location="Disabled", logging_config=_LOGGING)
    try:
        with failing_as("The replicas did not start", "See Ray's messages above."):
            handle = serve.run(deployment.bind(_absolute(settings), devices), name=name, route_prefix=None)
            models = handle.broadcast("model").results()
        if refusals := [model for model in models if isinstance(model, VkcoreError)]:
            raise refusals[0]
        yield Router(handle, models[0], count, room)
    finally:
        serve.delete(name)


def _absolute(settings: Settings) -> Settings:
    """The replicas of a cluster do not start in this process's folder."""
    model, lora = settings.model, settings.options["lora"]
    options = {**settings.options, "lora": lora and os.path.abspath(os.path.expanduser(lora))}
    return replace(settings, model=os.path.abspath(model) if os.path.exists(model) else model, options=options)
