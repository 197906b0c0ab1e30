"""Who may use the server."""

import socket

import openai
import psutil
import pytest

BODY = {"prompt": "a", "max_tokens": 1}
PAGE = "http://localhost:3000"


def test_it_listens_on_loopback_alone(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", server.port)]


def test_web_pages_are_kept_out(server):
    for headers in ({"Origin": PAGE}, {"Origin": "null"}, {"Host": f"page.example:{server.port}"}):
        reply = server.http.post("/v1/completions", json=BODY, headers=headers)
        assert reply.status_code == 403 and "access-control-allow-origin" not in reply.headers
    for host in ("localhost:1", "[::1]:1", "host.docker.internal"):
        assert server.http.get("/v1/models", headers={"Host": host}).status_code == 200


def test_a_key_and_an_allowed_origin(start):
    server = start("--parallel", 1, "--allow-origin", f"{PAGE}/", key="sesame")
    assert server.chat("A private matter", max_tokens=1).usage.completion_tokens == 1
    with pytest.raises(openai.AuthenticationError) as caught:
        server.client.with_options(api_key="sesam").models.list()
    assert caught.value.code == "invalid_api_key"
    assert server.http.get("/v1/models", headers={"Origin": "http://localhost:3001"}).status_code == 403
    assert server.http.get("/v1/models", headers={"Origin": PAGE}).headers["access-control-allow-origin"] == PAGE
    del server.http.headers["Authorization"]
    statuses = [server.http.get(path).status_code for path in ("/health", "/metrics", "/v1/models", "/health/", "/x")]
    assert statuses == [200, 401, 401, 401, 401] and server.http.post("/v1/completions", json=BODY).status_code == 401
    asking = {
        "Origin": PAGE,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    assert server.http.options("/v1/completions", headers=asking).status_code == 200
    assert server.stop() == 0 and "private" not in server.log and "sesam" not in server.log


def test_a_url_is_not_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        with pytest.raises(openai.BadRequestError):
            server.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
        with pytest.raises(openai.BadRequestError):
            server.chat(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": {"$ref": url}}})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--api-key", ""], "API key"), (["--allow-origin", "localhost"], "not an origin"), (["--port"], "in use")],
)
def test_a_mistake_in_the_flags_shows_before_loading(start, server, flags, words):
    failed = start(*flags, *[server.port] * (flags == ["--port"]), connects=False)
    assert failed.process.wait(60) == 1 and failed.log.startswith("error: ") and words in failed.log
