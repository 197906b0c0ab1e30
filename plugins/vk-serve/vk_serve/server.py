"""The life of the server's process: it binds, serves, and drains."""

import gc
import signal
import socket
import sys

import uvicorn
from vk_llm import console

from vk_serve import limits
from vk_serve.app import app_of
from vk_serve.backend import SWITCH_SECONDS, Backend
from vk_serve.connection import Connection
from vk_serve.guard import Access
from vkcore import VkcoreError

_TICKS_AFTER_FAILURE = 20  # of a tenth of a second, in which /health reports it
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep idle connections, so that none sends on one as it closes


def bind(host: str, port: int) -> socket.socket:
    """Claims the address, so that a mistake in it shows before the model is loaded. It does not listen yet."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # there it would share a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise VkcoreError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port.") from None
    return listener


def run(backend: Backend, listener: socket.socket, access: Access) -> None:
    """Serves until SIGTERM or Ctrl-C, and then lets the open requests finish."""
    config = uvicorn.Config(
        app_of(backend, access),
        http=Connection,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=limits.DRAIN_SECONDS,
    )
    server = _Server(config, backend)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again after it has drained
        signal.signal(number, server.handle_exit)
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # a full collection would otherwise walk all that was loaded, and halt every stream meanwhile
    server.run([listener])
    if backend.failure is not None:
        raise VkcoreError(f"The engine has stopped: {backend.failure}")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, backend: Backend) -> None:
        super().__init__(config)
        self._backend, self._failed_ticks = backend, 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            console.note(
                f"Serving {self._backend.model.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            )

    async def on_tick(self, counter: int) -> bool:
        self._failed_ticks += self._backend.failure is not None
        return await super().on_tick(counter) or self._failed_ticks > _TICKS_AFTER_FAILURE
