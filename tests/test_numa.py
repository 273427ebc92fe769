"""Memory and threads on several NUMA nodes. The nodes are made up, and the system calls are real."""

import os
import sys
import threading
from collections import Counter
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import LLM, SamplingParams, host
from outrider.backends.native import weight_cache
from outrider.backends.native.device import open_device
from outrider.host import numa
from outrider.host.topology import deal_threads
from tests.support.machines import MACHINES, Machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to place anything")


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    """Two of this machine's logical processors, each as a node."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("needs two logical processors")
    Machine([(cpu,) for cpu in cpus], nodes=dict(enumerate(cpus))).install(tmp_path / "root", monkeypatch)
    return cpus


@pytest.fixture
def has_policies():
    if not numa._call("set_mempolicy", 0, 0, 0):
        pytest.skip("this kernel or container has no memory policies")


def policy_at(address):
    """As the kernel reports it: the mapping's policy, or else this thread's."""
    rows = [line.split() for line in Path("/proc/thread-self/numa_maps").read_text().splitlines()]
    return [row[1] for row in rows if int(row[0], 16) <= address][-1].partition(":")[0]


def thread_policy():
    return policy_at(id(None))


def answer(model):
    with LLM(model, threads=2, memory="1GiB", progress=False) as llm:
        return llm.generate([[1, 2, 3]], SamplingParams(max_tokens=4, temperature=0))[0].token_ids


@given(st.integers(1, 300), st.lists(st.integers(1, 64), min_size=2, max_size=8))
def test_nodes_get_threads_as_they_have_cores(threads, cores):
    dealt = deal_threads(threads, cores)
    if threads <= max(cores):
        assert dealt == []
        return
    assert len(dealt) == threads
    assert dealt == sorted(dealt)
    assert all(abs(Counter(dealt)[node] - threads * count / sum(cores)) < 1 for node, count in enumerate(cores))


@pytest.mark.parametrize(
    ("name", "allowed", "threads", "wanted"),
    [
        ("Xeon 4108", None, 16, [[*range(8), *range(16, 24)]] * 8 + [[*range(8, 16), *range(24, 32)]] * 8),
        ("Xeon 4108", [0, 1, 16, 8], 3, [[0, 1, 16], [0, 1, 16], [8]]),
        ("Xeon 4108", None, 8, []),
        ("Xeon 4108", range(8), 16, []),
        ("i7-1370P", None, 20, []),
    ],
)
def test_threads_are_spread_only_if_they_need_several_nodes(tmp_path, monkeypatch, name, allowed, threads, wanted):
    MACHINES[name].install(tmp_path, monkeypatch, allowed)
    assert host.spread_threads(threads) == wanted


def test_a_pools_threads_are_bound_and_its_caller_is_not(two_nodes):
    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    before, own = thread_ids(), os.sched_getaffinity(0)
    device = open_device(4)
    bound = sorted(sorted(os.sched_getaffinity(thread)) for thread in thread_ids() - before)
    assert bound == [two_nodes[:1], two_nodes[1:], two_nodes[1:]]
    assert os.sched_getaffinity(0) == own
    del device


def test_reserved_memory_is_interleaved(two_nodes, has_policies):
    memory = host.reserve(1 << 20)
    assert policy_at(memory.ctypes.data) == policy_at(memory.ctypes.data + memory.nbytes - 1) == "interleave"
    assert thread_policy() == "default"


def test_weights_enter_the_file_cache_interleaved(two_nodes, has_policies, random_models, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(tmp_path / "weights"))
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 0)
    policies = {}

    def watch(name, call):
        def spy(descriptor, *arguments):
            if str(tmp_path / "weights") in os.readlink(f"/proc/self/fd/{descriptor}"):  # noqa: PTH115
                policies.setdefault((name, threading.get_ident()), thread_policy())
            return call(descriptor, *arguments)

        monkeypatch.setattr(host, name, spy)

    watch("write_at", host.write_at)
    watch("read_into", host.read_into)
    answer(random_models["llama"])
    assert {(name, policy) for (name, _), policy in policies.items()} == {
        ("write_at", "interleave"),
        ("read_into", "interleave"),
    }
    assert thread_policy() == "default"


def test_a_policy_that_the_user_set_stays(two_nodes, has_policies):
    local = 4  # as from numactl --localalloc
    numa._call("set_mempolicy", local, 0, 0)
    try:
        with host.spreading_files():
            memory = host.reserve(1 << 20)
        assert policy_at(memory.ctypes.data) == thread_policy() == "local"
    finally:
        numa._call("set_mempolicy", 0, 0, 0)


def test_one_node_makes_no_call_and_a_refusal_changes_no_token(tmp_path, monkeypatch, random_models):
    outcomes, call = [], numa._call

    def spy(name, *arguments):
        outcomes.append((name, call(name, *arguments)))
        return outcomes[-1][1]

    monkeypatch.setattr(numa, "_call", spy)
    Machine([(0,), (1,)]).install(tmp_path / "one", monkeypatch)
    expected = answer(random_models["llama"])
    assert not outcomes

    Machine([(8000,), (8001,)], nodes={1000: 8000, 1001: 8001}).install(tmp_path / "absent", monkeypatch)
    assert answer(random_models["llama"]) == expected
    assert not all(is_done for _, is_done in outcomes)
