"""`--replicas`, on a real Ray. Both replicas use the one device that there is."""

import ipaddress
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest
from vk_serve import limits

ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}
PAGE = "http://localhost:3000"
# Two nodes with a GPU each, both on the loopback address. It runs until its input closes.
CLUSTER = """
import os, sys
from vk_serve.replicas import make_private
make_private()
from ray.cluster_utils import Cluster
from vk_serve.replicas.cluster import without_dashboard
cluster, node = Cluster(), dict(num_cpus=0, num_gpus=1, include_dashboard=False)
with without_dashboard():
    cluster.add_node(**node), cluster.add_node(**node)
print(cluster.address, os.environ["RAY_AUTH_TOKEN"], flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def ray_folder():
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for the path of a socket
        yield folder


@pytest.fixture(scope="module")
def pair(start_for_session, ray_folder):
    flags = ["--replicas", 2, "--device", "0,0", "--parallel", 3, "--max-queue", 1, "--allow-origin", PAGE]
    server = start_for_session(*flags, key="sesame", RAY_TMPDIR=ray_folder)
    yield server
    server.stop()


def by_replica(server, name):
    return {sample.labels["replica"]: sample.value for sample in server.samples(name)}


def processes_of(server):
    """The latest process of each replica."""
    return {name: int(pid) for name, pid in re.findall(r"Replica (\S+) is ready, in process (\d+)", server.log)}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_one_engine_needs_neither_ray_nor_torch(start, server):
    """`server` has compiled the model."""
    without = "import sys; sys.modules.update(ray=None, torch=None)"
    assert start("--parallel", 2, prelude=without).chat(max_tokens=1).usage.completion_tokens == 1
    assert not [each.path for each in psutil.Process(server.process.pid).memory_maps() if "_raylet" in each.path]
    failed = start("--replicas", 1, prelude=without, connects=False)
    assert failed.process.wait(60) == 1 and "needs Ray Serve" in failed.log


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--replicas", 99], "99 GPUs are needed, and this machine has"),
        (["--replicas", 2, "--device", "0,99"], "No device matches '99'"),
        (["--ray-address", "auto"], "Add --replicas"),
    ],
)
def test_a_mistake_shows_before_ray_starts(start, flags, words):
    failed = start(*flags, connects=False)
    assert failed.process.wait(60) == 1 and failed.log.startswith("error: ") and words in failed.log


@pytest.mark.slow
def test_replies_are_those_of_one_engine(pair, server, reciting):
    assert pair.complete(temperature=0).choices[0].text == server.complete(temperature=0).choices[0].text
    chunks = pair.chat("A private matter", stream=True, **reciting("words"))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "One two three, four é five"
    assert pair.client.models.retrieve("tiny").max_model_len == 2048


@pytest.mark.slow
def test_ray_keeps_to_this_machine(pair):
    front = psutil.Process(pair.process.pid)
    family = [each for each in [front, *front.children(recursive=True)] if is_alive(each)]
    assert not [each for each in family if any(part.endswith("dashboard.py") for part in each.cmdline())]
    ends = {end.ip for each in family for link in each.net_connections() for end in (link.laddr, link.raddr) if end}
    assert ends and all(ipaddress.ip_address(end.removeprefix("::ffff:")).is_loopback for end in ends), ends


@pytest.mark.slow
def test_the_guard_and_the_limits_hold(pair):
    with pytest.raises(openai.AuthenticationError):
        pair.client.with_options(api_key="sesam").completions.create(model="tiny", prompt="a")
    pages = [pair.http.get("/v1/models", headers={"Origin": origin}) for origin in (PAGE, "http://localhost:3001")]
    assert [reply.status_code for reply in pages] == [200, 403]
    assert pair.http.post("/v1/completions", content=b" " * (limits.BODY_BYTES + 1)).status_code == 413
    with pytest.raises(openai.BadRequestError, match="at most 65536"):
        definition = {"description": "x" * 2**16}
        pair.chat(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": definition}})
    with pytest.raises(openai.BadRequestError) as caught:
        pair.complete("A private matter" * 200)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")


@pytest.mark.slow
def test_a_full_queue_and_clients_that_leave(pair):
    before, streams = pair.metric("generated_tokens_total"), []
    with pytest.raises(openai.RateLimitError):
        while len(streams) <= 2:
            streams.append(pair.complete(stream=True, n=3, extra_body=ENDLESS))
    for stream in streams:
        stream.close()
    pair.wait_until_idle()
    with pair.send(ENDLESS):
        pair.wait_for(lambda: pair.metric("running"))
    pair.wait_until_idle()
    assert pair.metric("generated_tokens_total") - before < 2000  # any one of them would have made more


@pytest.mark.slow
def test_a_replica_is_killed_under_load(pair):
    options = {"temperature": 0, "max_tokens": 60}
    expected, done = pair.complete(**options).choices[0].text, threading.Event()

    def client(stream):
        outcomes = Counter()
        while not done.is_set():
            try:
                reply = pair.complete(stream=stream, **options)
                assert "".join(each.choices[0].text for each in (reply if stream else [reply])) == expected
                outcomes["answered"] += 1
            except openai.APIError as error:
                assert stream and "replica that had this request has stopped" in error.message
                outcomes["cut"] += 1
        return outcomes

    pair.wait_for(lambda: len(processes_of(pair)) == 2)
    (victim, pid), (survivor, _) = processes_of(pair).items()
    with ThreadPoolExecutor(4) as pool:
        clients = pool.map(client, [False, False, False, True])
        try:
            pair.wait_for(lambda: by_replica(pair, "running")[victim] == 2)
            psutil.Process(pid).kill()
            tokens = by_replica(pair, "generated_tokens_total")[survivor]
            assert pair.http.get("/health").status_code == 200
            pair.wait_for(lambda: by_replica(pair, "generated_tokens_total")[survivor] > tokens + 240)
            pair.wait_for(lambda: processes_of(pair)[victim] != pid, 300)
            pair.wait_for(lambda: by_replica(pair, "generated_tokens_total").get(victim))
        finally:
            done.set()
    outcomes = sum(clients, Counter())
    print(dict(outcomes))
    assert outcomes["cut"] <= 1 and not pair.metric("requests_total", status="500")
    pair.wait_until_idle()


@pytest.mark.slow
def test_sigterm_drains_and_leaves_nothing(pair, ray_folder):
    family = psutil.Process(pair.process.pid).children(recursive=True)
    options = {"max_tokens": 100, "extra_body": {"ignore_eos": True}, "stream_options": {"include_usage": True}}
    stream = pair.complete("A private matter", stream=True, **options)
    pair.process.terminate()
    assert list(stream)[-1].usage.completion_tokens == 100
    assert pair.process.wait(60) == 0 and "Traceback" not in pair.log
    pair.wait_for(lambda: not any(map(is_alive, family)))
    logs = [path.read_bytes() for path in Path(ray_folder).glob("ray/session_2*/logs/**/*") if path.is_file()]
    assert logs and not any(b"private matter" in log or b"sesame" in log for log in [*logs, pair.log.encode()])


@pytest.mark.slow
def test_the_only_replica_dies(start, folder, ray_folder):
    """Its successor is held back by a folder that has gone."""
    model = Path(ray_folder, "tiny")
    shutil.copytree(folder, model)
    impatient = "from vk_serve import limits; limits.REPLICA_SECONDS = 5"
    alone = start("--replicas", 1, model=model, prelude=impatient, RAY_TMPDIR=ray_folder)
    (pid,) = alone.wait_for(lambda: processes_of(alone)).values()
    stream = alone.complete(stream=True, extra_body=ENDLESS)
    hidden = model.rename(model.with_name("hidden"))
    psutil.Process(pid).kill()
    with pytest.raises(openai.APIError, match="replica that had this request has stopped"):
        list(stream)
    assert alone.http.post("/v1/completions", json=ENDLESS).status_code == 503
    alone.wait_for(lambda: alone.http.get("/health").status_code == 503 and "neither a folder" in alone.log, 300)
    hidden.rename(model)
    alone.wait_for(lambda: alone.http.get("/health").status_code == 200, 300)
    assert alone.complete(max_tokens=1).usage.completion_tokens == 1


@pytest.mark.slow
def test_a_cluster_of_two_nodes(start, server, ray_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", ray_folder)
    with subprocess.Popen([sys.executable, "-c", CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster:
        address, token = cluster.stdout.readline().decode().split()
        member = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        for count, options, words in [(3, {}, "the Ray cluster has 2"), (1, {"model": tmp_path}, "config.json")]:
            failed = start("--replicas", count, "--ray-address", address, connects=False, **options, **member)
            assert failed.process.wait(300) == 1 and words in failed.log.splitlines()[-1], failed.log
        for _ in range(2):  # the first must give its GPUs back
            joined = start("--replicas", 2, "--ray-address", address, "--parallel", 2, **member)
            assert len({name.partition(":")[0] for name in by_replica(joined, "pages")}) == 2
            assert joined.complete(temperature=0).choices[0].text == server.complete(temperature=0).choices[0].text
            assert joined.stop() == 0
