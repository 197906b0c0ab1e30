"""One engine, in a process that Ray Serve started."""

import gc
import os
import sys
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing

import ray
from ray._common.network_utils import build_address
from ray.serve._private import replica as ray_replica
from vk_llm import console

from vk_serve.backend import SWITCH_SECONDS, Endpoint, ServedModel
from vk_serve.errors import ApiError
from vk_serve.loading import Settings, loaded
from vk_serve.replicas import gpus
from vkcore import VkcoreError


class Replica:
    def __init__(self, settings: Settings, devices: list[str] | None) -> None:
        _listen_only_on_own_address()
        number = int(ray.get_gpu_ids()[0])
        self._name = f"{ray.get_runtime_context().get_node_id()[:8]}:{number}"  # its successor has the same
        self._resources, self._refusal = ExitStack(), ""
        try:
            self._service = self._resources.enter_context(loaded(settings, gpus.choose(number + 1, devices)[number]))
        except VkcoreError as error:  # if this were raised, Ray Serve would tell the server only that it failed
            self._refusal = str(error)
            return
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()
        console.note(f"Replica {self._name} is ready, in process {os.getpid()}.")

    async def model(self) -> ServedModel | VkcoreError:
        return VkcoreError(self._refusal) if self._refusal else self._service.model

    async def check_health(self) -> None:
        """Ray Serve calls this every second."""
        if not self._refusal:
            self._exit_if_failed()

    async def stats(self) -> dict[str, dict[str, int]]:
        self._exit_if_failed()
        return {self._name: (await self._service.stats())["0"]}

    async def answer(self, endpoint: Endpoint, data: bytes) -> AsyncGenerator[bytes | ApiError, None]:
        """An empty piece says that the request has arrived. Refusals are yielded, since Ray logs what is raised."""
        self._exit_if_failed()
        yield b""
        try:
            async with aclosing(self._service.answer(endpoint, data)) as pieces:
                async for piece in pieces:
                    yield piece
        except ApiError as error:
            self._exit_if_failed()
            yield error

    def _exit_if_failed(self) -> None:
        """Ray Serve then routes round this replica at once, and starts another."""
        if cause := self._refusal or self._service.failure:
            console.note(f"Replica {self._name} has stopped: {cause}")
            os._exit(1)

    def __del__(self) -> None:
        self._resources.close()


def _listen_only_on_own_address() -> None:
    """Ray Serve gives each replica a gRPC port on every interface, even where Ray keeps to the loopback address."""
    add_port, address = ray_replica.add_port_to_grpc_server, build_address(ray.util.get_node_ip_address(), 0)
    ray_replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
