"""Cancelling, closing, exiting and forking. An endless request would run for hours, so a fault shows as a timeout."""

import gc
import mmap
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from outrider import LLM, OutriderError, SamplingParams
from outrider.engine import Engine
from outrider.service import Service
from tests.support import TINY
from tests.support.random_model import write_random_model
from tests.support.systems import IS_WINDOWS, needs_proc, not_on_windows

pytestmark = pytest.mark.timeout(180)

ENDLESS = SamplingParams(ignore_eos=True, seed=0)
SHORT = SamplingParams(ignore_eos=True, seed=0, max_tokens=5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("endless"), "llama", max_position_embeddings=1 << 20)


@pytest.fixture
def llm(model):
    with LLM(model, threads=2, max_seqs=1) as llm:
        yield llm


@pytest.fixture
def stepping(monkeypatch):
    """Set whenever an engine begins a step."""
    event, step = threading.Event(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: (event.set(), step(engine))[1])
    return event


@pytest.fixture
def mappings(monkeypatch):
    """The reserved memory that is still mapped. The collector is off, as it would hide a cycle."""
    live = weakref.WeakSet()

    class Watched(mmap.mmap):
        def __init__(self, *args, **options):
            live.add(self)

    monkeypatch.setattr(mmap, "mmap", Watched)
    gc.disable()
    yield live
    gc.enable()


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def eventually(condition):
    while not condition():
        time.sleep(0.01)


def run_script(model, script):
    preamble = (
        "import os, sys, threading\n"
        "from outrider import LLM, OutriderError, SamplingParams\n"
        "llm = LLM(sys.argv[1], threads=2)\n"
        "endless, short = SamplingParams(ignore_eos=True), SamplingParams(ignore_eos=True, max_tokens=5)\n"
    )
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", preamble + textwrap.dedent(script), model]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_dropped_stream_frees_its_slot(llm):
    [expected] = llm.generate([1], SHORT)
    unread = llm.stream([1], ENDLESS)
    for _ in llm.stream([1], ENDLESS):
        break
    assert llm.generate([1], SHORT)[0].token_ids == expected.token_ids
    next(unread)
    unread.close()
    assert llm.generate([1], SHORT)[0].token_ids == expected.token_ids


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.generate([[1], [2], [3]], ENDLESS),
        lambda llm: list(llm.stream([1], ENDLESS)),
        lambda llm: llm.logits([1] * 500_000),
    ],
    ids=["generate", "stream", "logits"],
)
def test_ctrl_c_frees_the_slot(llm, stepping, call):
    handled = []

    def interrupt():
        stepping.wait()
        while not handled:  # Python sleeps through a signal that comes just before it blocks on a lock
            if IS_WINDOWS:  # where Ctrl-C, too, comes on a thread of its own
                signal.raise_signal(signal.SIGINT)
            else:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)

    def raise_once(*_):
        if not handled:
            handled.append(True)
            raise KeyboardInterrupt

    previous, thread = signal.signal(signal.SIGINT, raise_once), threading.Thread(target=interrupt, daemon=True)
    try:
        thread.start()
        with pytest.raises(KeyboardInterrupt) as held:  # as a REPL holds the traceback, and with it every frame
            call(llm)
        thread.join()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(llm.generate([1], SHORT)[0].token_ids) == 5
    del held


@pytest.mark.parametrize("method", ["generate", "stream", "logits"])
def test_ctrl_c_just_as_a_request_starts_cancels_it(llm, monkeypatch, method):
    started, start = [], Service.start

    def be_interrupted(service, generations):
        started.extend(generations)
        start(service, generations)
        raise KeyboardInterrupt

    monkeypatch.setattr(Service, "start", be_interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.logits([1] * 500_000) if method == "logits" else list(getattr(llm, method)([1], ENDLESS))
    assert [generation.cancelled for generation in started] == [True]


def test_close_fails_running_and_waiting_requests(llm):
    stream = llm.stream([1], ENDLESS)
    next(stream)
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(llm.generate, [1], SHORT) for _ in range(3)]
        list(pool.map(LLM.close, [llm] * 2))
        for wait in (lambda: list(stream), *(future.result for future in waiting)):
            with pytest.raises(OutriderError, match="closed"):
                wait()


def test_close_cuts_a_long_step_short(model, stepping):
    with ThreadPoolExecutor() as pool:
        with LLM(model, threads=2, prefill_chunk=50_000, prefix_cache=False) as llm:
            one_step = pool.submit(llm.generate, [1] * 50_000, SamplingParams(max_tokens=1))
            stepping.wait()
        with pytest.raises(OutriderError, match="closed"):
            one_step.result()


def test_use_after_close_is_an_error(llm):
    unread = llm.stream([1], SHORT)
    llm.close()
    for call in (lambda: llm.generate([1]), lambda: llm.logits([1]), lambda: next(llm.stream([1])), unread.__next__):
        with pytest.raises(OutriderError, match="closed"):
            call()


def test_close_frees_memory_and_threads_though_streams_and_errors_are_kept(model, mappings):
    before = thread_ids()
    with LLM(model, threads=3) as llm:
        stream = llm.stream([1], ENDLESS)
        kept = [llm.logits([1, 2]), llm.generate([1], SHORT), next(stream)]
        with pytest.raises(OutriderError, match="logit_bias") as failure:
            llm.generate([1], SamplingParams(logit_bias=dict.fromkeys(range(203), float("-inf"))))
        assert mappings
        assert thread_ids() - before
    assert not mappings
    eventually(lambda: thread_ids() <= before)
    del kept, failure


def test_an_llm_lives_as_long_as_its_stream_and_no_longer(model, mappings):
    before = thread_ids()
    stream = LLM(model, threads=2).stream([1], ENDLESS)
    for _ in range(50):
        next(stream)
    assert mappings
    del stream
    assert not mappings
    eventually(lambda: thread_ids() <= before)


def test_the_collector_may_close_an_llm_from_its_own_thread(model, mappings, monkeypatch):
    cycle = [LLM(model, threads=2).stream([1], ENDLESS)]
    cycle.append(cycle)
    next(cycle[0])
    step = Engine.step
    del cycle
    # The stream is still running, so the engine's thread is the one that finds the cycle.
    monkeypatch.setattr(Engine, "step", lambda engine: (gc.collect(), step(engine))[1])
    eventually(lambda: not mappings)


def test_a_fault_in_a_step_reaches_its_caller_and_the_engine_goes_on(llm, monkeypatch):
    step, faults = Engine.step, [ZeroDivisionError()]

    def faulty_step(engine):
        step(engine)
        if faults:
            raise faults.pop()

    monkeypatch.setattr(Engine, "step", faulty_step)
    with pytest.raises(ZeroDivisionError):
        llm.generate([1], ENDLESS)
    assert len(llm.generate([1], SHORT)[0].token_ids) == 5


def test_a_fault_in_a_requests_last_call_reaches_its_caller(llm, monkeypatch):
    monkeypatch.setattr("outrider.service.Generation.finish", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.generate([1], SHORT)


@needs_proc
def test_an_idle_engine_never_wakes(model):
    before = thread_ids()
    with LLM(model, threads=3) as llm:
        llm.generate([1], SHORT)
        files = [Path(f"/proc/self/task/{thread}/status") for thread in thread_ids() - before]
        assert len(files) >= 3

        def activity():
            return [
                line for file in files for line in file.read_text().splitlines() if "ctxt" in line or "State" in line
            ]

        def slept_through():
            first = activity()
            time.sleep(0.5)
            return first == activity() and sum("sleeping" in line for line in first) == len(files)

        eventually(slept_through)


def test_exit_with_work_in_progress(model):
    script = """
        idle = LLM(sys.argv[1], threads=2)
        stream = llm.stream([1], endless)
        next(stream)
        def work():
            try:
                for _ in llm.stream([2], endless):
                    started.set()
            except OutriderError:
                pass
        started = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        started.wait()
        print("done")
    """
    assert run_script(model, script) == "done\n"


@not_on_windows("cannot fork")
def test_a_forked_child_gets_errors_and_the_parent_goes_on(model):
    script = """
        import gc, signal
        stream = llm.stream([1], endless)
        next(stream)
        if os.fork() == 0:
            signal.alarm(60)
            for call in (lambda: llm.generate([1], short), lambda: list(stream)):
                try:
                    call()
                except OutriderError as error:
                    print("fork" in str(error), flush=True)
            llm.close()
            del llm, stream
            gc.collect()
            print(len(LLM(sys.argv[1], threads=2).generate([1], short)[0].token_ids))
            sys.exit()
        print(os.wait()[1], len(llm.generate([1], short)[0].token_ids))
    """
    assert run_script(model, script) == "True\nTrue\n5\n0 5\n"


def test_the_core_imports_neither_torch_nor_transformers():
    script = """
        llm.chat([{"role": "user", "content": "Hello"}], short), list(llm.stream("a", short)), llm.logits("a")
        print(sorted({"torch", "transformers", "scipy"} & set(sys.modules)))
    """
    assert run_script(TINY, script) == "[]\n"
