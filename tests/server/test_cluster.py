"""Two replicas on a local Ray cluster. It is slow to start, so one test does everything that needs it."""

import ipaddress
import os
import random
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from unittest import mock

import openai
import psutil
import pytest

from outrider.cli.app import execute
from outrider.errors import OutriderError
from outrider.options import EngineOptions
from outrider.server import local_ray
from tests.server.running import ENDLESS, command, user, wait_until
from tests.support import GREETING, TINY

pytestmark = pytest.mark.skipif(not find_spec("ray") and not os.environ.get("CI"), reason="needs the cluster extra")


def ask(server, messages, **fields):
    return server.openai.chat.completions.create(model="any", messages=messages, temperature=0, **fields)


def converse(server):
    """Eight chats of four turns, with one system prompt. Gives the chats, and the share of tokens that were cached."""
    rng, usages = random.Random(0), []
    chats = [[{"role": "system", "content": "Answer as a careful programmer would."}] for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for _ in range(4):
            rng.shuffle(chats)
            for chat in chats:
                chat += user(" ".join(str(rng.randrange(1000)) for _ in range(20)))
            completions = pool.map(lambda chat: ask(server, chat, max_tokens=8, reasoning_effort="none"), chats)
            for chat, completion in zip(chats, completions, strict=True):
                chat.append({"role": "assistant", "content": completion.choices[0].message.content})
                usages.append(completion.usage)
    return chats, sum(u.prompt_tokens_details.cached_tokens for u in usages) / sum(u.prompt_tokens for u in usages)


def both_work(cluster):
    """Two new prompts go to two replicas, if two are up."""
    bodies = [ENDLESS | {"stream": True, "cache_salt": uuid.uuid4().hex} for _ in range(2)]
    first, second = (cluster.http.stream("POST", "/v1/completions", json=body) for body in bodies)
    with first, second:
        time.sleep(1)  # for the gauges, which are polled
        return all(cluster.metric("running_sequences", replica=index) for index in "01")


def test_two_replicas(server, record_property):
    with command("--replicas=2", "--threads=2", "--memory=2G") as (process, cluster):
        assert cluster.start_log.count("1 thread ") == 2
        assert cluster.metric("cache_bytes") <= (2 << 30) // 4
        family = psutil.Process(process.pid).children(recursive=True)
        for member in family:
            for connection in member.net_connections("tcp"):
                address = ipaddress.ip_address(connection.laddr.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, (member.cmdline(), connection)
        assert not any("dashboard.py" in " ".join(member.cmdline()) for member in family)

        (chats, hit_rate), (chats_alone, hit_rate_alone) = converse(cluster), converse(server)
        record_property("hit_rates", (hit_rate, hit_rate_alone))
        assert chats == chats_alone
        assert hit_rate >= 0.9 * hit_rate_alone > 0.45
        wait_until(lambda: all(cluster.metric("cache_bytes_used", replica=index) for index in "01"))

        with pytest.raises(openai.BadRequestError, match="context") as refusal:
            ask(cluster, user("7 " * 40_000))
        assert refusal.value.code == "context_length_exceeded"
        assert cluster.http.post("/tokenize", json={"prompt": "a"}).json()["count"] == 1
        with cluster.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}):
            wait_until(lambda: cluster.metric("running_sequences"))
        cluster.wait_until_idle()

        victim = next(member for member in family if member.is_running() and "ServeReplica" in member.cmdline()[0])
        victim.kill()
        assert [ask(cluster, user("Hello" + " " * i)).choices[0].message.content for i in range(4)] == [GREETING] * 4
        assert cluster.http.get("/health").is_success
        wait_until(lambda: both_work(cluster))
        assert converse(cluster)[0] == chats

        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        log = process.stderr.read()
        assert "Traceback" not in log, log
        assert process.wait() == 0
    wait_until(lambda: all(has_ended(member) for member in family))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_a_local_cluster_that_does_not_start():
    with mock.patch("ray.init", side_effect=Exception("The node timed out.")), pytest.raises(OutriderError) as caught:
        local_ray.start(1)
    assert str(caught.value) == "Ray did not start: The node timed out."


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_a_cluster_that_does_not_answer(capfd):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert execute(["serve", str(TINY), "--port=0", "--ray-address", address]) == 2
    assert f"Cannot join the Ray cluster at {address}" in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
@pytest.mark.parametrize(
    ("address", "asked", "used"),
    [("auto", None, "universal"), ("auto", "native", "native"), (None, None, "native")],
)
def test_replicas_on_a_running_cluster_use_universal_arithmetic(address, asked, used):
    from outrider.server import cluster

    names = ("ray", "serve", "local_ray", "Cluster", "available_resources_per_node")
    with mock.patch.multiple(cluster, **dict.fromkeys(names, mock.DEFAULT)) as mocks:
        mocks["available_resources_per_node"].return_value = {"node": {"CPU": 4}}
        with cluster.open_cluster(str(TINY), EngineOptions(arithmetic=asked), 2, address):
            binds = mocks["serve"].deployment().options().bind.call_args_list
    assert [call.args[1].chosen_arithmetic for call in binds] == [used] * 2


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
