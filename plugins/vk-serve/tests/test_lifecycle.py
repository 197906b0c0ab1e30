"""Clients that leave or stall, a full queue, and the end of the process."""

import signal

import httpx2
import openai
import pytest

ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}
# After SIGUSR1, the driver answers every wait as it does when the device is lost. The exit waits for SIGUSR2.
LOSING = """
import signal
from vkcore.runtime.vulkan import vk
class Lost:
    def __getattr__(self, name, lib=vk.lib):
        return (lambda *_: lib.VK_ERROR_DEVICE_LOST) if name == "vkWaitForFences" else getattr(lib, name)
signal.signal(signal.SIGUSR1, lambda *_: setattr(vk, "lib", Lost()))
from vk_serve import server
ticks, server._TICKS_AFTER_FAILURE = server._TICKS_AFTER_FAILURE, 10**9
signal.signal(signal.SIGUSR2, lambda *_: setattr(server, "_TICKS_AFTER_FAILURE", ticks))
"""
# The kernel holds little of a reply, and after SIGUSR1 the server waits only a second for a client.
IMPATIENT = """
import signal, socket
from vk_serve import limits, server
signal.signal(signal.SIGUSR1, lambda *_: setattr(limits, "STALL_SECONDS", 1))
def bind(*address, bind=server.bind):
    listener = bind(*address)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return listener
server.bind = bind
"""


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    server.wait_until_idle()
    before, left = server.metric("generated_tokens_total"), server.metric("requests_total", status="499")
    with server.send(ENDLESS | {"n": 12, "stream": stream}):
        server.wait_for(lambda: server.metric("running") == 8)
        assert server.metric("free_pages") < server.metric("pages")
    server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before < 2048  # of 24,576
    assert server.metric("requests_total", status="499") == left + 1


def test_stalled_clients_hold_nobody_up_and_are_dropped(start):
    server = start("--parallel", 8, prelude=IMPATIENT)
    with server.send(ENDLESS | {"n": 7, "stream": True, "logprobs": 20}):
        server.wait_for(lambda: server.metric("generated_tokens_total") > 400)  # more than the buffers hold
        assert server.complete(temperature=0, max_tokens=4).usage.completion_tokens == 4
        assert server.metric("requests_total", status="499") == 0
        server.process.send_signal(signal.SIGUSR1)
        server.wait_for(lambda: server.metric("requests_total", status="499") == 1)
        server.wait_until_idle()
        assert server.metric("generated_tokens_total") < 7 * 2048
        with server.send({"prompt": "a", "max_tokens": 0}) as connection:
            assert b" 200 " in connection.recv(4096)
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            server.wait_for(lambda: b" 408 " in connection.recv(4096))
        assert server.stop() == 0 and "Traceback" not in server.log


def test_a_full_queue_and_then_sigterm(start):
    server = start("--parallel", 1, "--max-queue", 1)
    options = {"max_tokens": 250, "extra_body": {"ignore_eos": True}, "stream_options": {"include_usage": True}}
    with pytest.raises(openai.BadRequestError, match="at most 2 choices"):
        server.complete(n=3)
    stream = server.complete(stream=True, n=2, **options)
    with pytest.raises(openai.RateLimitError) as caught:
        server.complete()
    assert caught.value.response.headers["retry-after"] == "1"
    server.process.terminate()
    assert list(stream)[-1].usage.completion_tokens == 500
    with pytest.raises(httpx2.TransportError):
        server.http.get("/health")
    assert server.process.wait(60) == 0 and server.log.splitlines()[-1].startswith("Serving")


def test_a_lost_device(start):
    server = start("--parallel", 2, prelude=LOSING)
    stream = server.complete(stream=True, extra_body=ENDLESS)
    server.process.send_signal(signal.SIGUSR1)
    with pytest.raises(openai.APIError, match="device was lost"):
        list(stream)
    assert server.http.get("/health").status_code == 503
    assert server.http.post("/v1/completions", json=ENDLESS).status_code == 503
    server.process.send_signal(signal.SIGUSR2)
    assert server.process.wait(60) == 1
    assert "device was lost" in server.log.splitlines()[-1] and "Traceback" not in server.log
