"""The cache of packed weights changes how long a start takes, and nothing else."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from outrider import LLM, OutriderError, host
from outrider.backends.native import cache_entry, loading, packed_weights, weight_cache
from outrider.backends.native._native import usable_isas
from outrider.backends.native.cache_entry import entry_bytes
from outrider.backends.native.device import bits_of
from outrider.backends.native.weight_cache import Packing, WeightCache
from outrider.loading import ModelFiles, load, plan_memory
from outrider.options import EngineOptions
from outrider.sizes import format_size
from tests.support.random_model import write_random_model
from tests.support.systems import IS_WINDOWS, let_others_write, others_have_access

SIZE = 300_000
WEIGHTS = [[start, start + 40_000, start + 100_000, start + 100_000] for start in range(0, SIZE, 100_000)]
SMALL = {"threads": 1, "memory": "1GiB", "max_context": 64}


class Packer:
    """Stands for a model. `firsts` has the weight at which each packing began."""

    def __init__(self, seed=0, weights=WEIGHTS, before_weight=lambda index: None):
        self.expected, self.firsts = np.random.default_rng(seed).integers(0, 256, weights[-1][-1], np.uint8), []
        self.packing, self._before_weight = Packing(bytes([seed]), weights, self._parts, 2, int), before_weight

    @property
    def calls(self):
        return len(self.firsts)

    def fetch(self, cache):
        memory = cache.fetch(self.packing, self._use)
        np.testing.assert_array_equal(memory, self.expected)
        return memory

    def _parts(self, first):
        self.firsts.append(first)
        for index, bounds in enumerate(self.packing.weights[first:], first):
            self._before_weight(index)
            yield from (self.expected[start:stop] for start, stop in pairwise(bounds))

    def _use(self, entry):
        for index, bounds in enumerate(self.packing.weights):
            entry.check(index)
            assert entry.digest(index) == xxhash.xxh3_128_digest(self.expected[bounds[0] : bounds[-1]].data)
        return host.map_file(entry.descriptor, len(self.expected))


def interrupt_at(weight):
    def before_weight(index):
        if index == weight:
            raise KeyboardInterrupt

    return before_weight


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """It has room for two entries, takes tiny ones, and writes them a little at a time."""
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)
    monkeypatch.setattr(cache_entry, "_HUGE_PAGE_BYTES", 1000)
    return WeightCache(tmp_path / "new" / "weights", 2 * SIZE + 1000)


@pytest.fixture
def packings(cache, monkeypatch):
    """Turns the cache on for whole models. Whenever one is packed, it gains the index of the first weight."""
    firsts, parts = [], loading.Packer.parts
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(cache.folder))
    monkeypatch.setattr(loading.Packer, "parts", lambda packer, first: firsts.append(first) or parts(packer, first))
    return firsts


def refuse(*args, **options):
    raise OSError(errno.EROFS, os.strerror(errno.EROFS))


def logits_of(folder, **options):
    with LLM(folder, **SMALL | options) as llm:
        return llm.logits(list(range(20)))


def test_a_second_fetch_maps_what_the_first_packed(cache, caplog):
    packer = Packer()
    packer.fetch(cache), packer.fetch(cache)
    [entry] = cache.folder.iterdir()
    assert (packer.calls, caplog.messages) == (1, [])
    assert not any(map(others_have_access, (cache.folder, entry)))


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-1],
    "longer": lambda data: data + b"\0",
    "first bit": flip(0),
    "last weight": flip(SIZE - 1),
    "digest": flip(SIZE + 3),
    "checksum": flip(SIZE + 17),
    "seal": flip(SIZE + 41),
    "tag": flip(-1),
    "never flushed": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_costs_one_warning_and_is_replaced(cache, caplog, damage):
    packer = Packer()
    packer.fetch(cache)
    [entry] = cache.folder.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    packer.fetch(cache), packer.fetch(cache)
    [warning] = caplog.messages
    assert str(entry) in warning
    assert packer.calls == 2


def test_a_damaged_entry_that_cannot_be_removed_is_never_used(random_models, packings, cache, caplog, monkeypatch):
    expected = logits_of(random_models["llama"])
    [entry] = cache.folder.iterdir()
    entry.write_bytes(flip(5)(entry.read_bytes()))
    monkeypatch.setattr(Path, "unlink", refuse)
    np.testing.assert_array_equal(logits_of(random_models["llama"]), expected)
    assert (len(packings), len(caplog.messages)) == (2, 1)


def test_a_whole_entry_under_another_name_is_not_used(cache, caplog):
    first, second = Packer(1), Packer(2)
    first.fetch(cache), second.fetch(cache)
    one, other = cache.folder.iterdir()
    shutil.copy(one, other)
    first.fetch(cache), second.fetch(cache)
    assert len(caplog.messages) == 1


def test_an_entry_that_others_can_write_is_not_used(cache, caplog):
    packer = Packer()
    packer.fetch(cache)
    let_others_write(next(cache.folder.iterdir()))
    packer.fetch(cache)
    assert "another user" in caplog.text
    assert packer.calls == 2


@pytest.mark.parametrize("is_in_use", [False, True])
def test_the_least_recently_used_leaves_and_its_mapping_lives_on(cache, is_in_use):
    packers = [Packer(seed) for seed in range(3)]
    packers[0].fetch(cache), packers[1].fetch(cache)
    mapped = packers[1].fetch(cache) if is_in_use else packers[1].expected
    for entry in cache.folder.iterdir():
        os.utime(entry, (1, 1))
    for index in (0, 2, 0, 2):
        packers[index].fetch(cache)
    assert [packer.calls for packer in packers] == [1, 1, 1]
    assert len(list(cache.folder.iterdir())) == 2 + (is_in_use and IS_WINDOWS)  # which deletes no mapped file
    np.testing.assert_array_equal(mapped, packers[1].expected)


def test_eviction_takes_abandoned_files_and_spares_all_others(cache):
    cache.folder.mkdir(parents=True)
    foreign, live, abandoned = (
        cache.folder / name for name in ("my.weights", f"{1:032}.a.partial", f"{2:032}.b.partial")
    )
    for path in (foreign, live, abandoned):
        path.write_bytes(bytes(3 * SIZE))
    for path in (foreign, abandoned):
        os.utime(path, (1, 1))
    Packer().fetch(cache)
    assert [path.exists() for path in (foreign, live, abandoned)] == [True, True, False]


@given(st.lists(st.lists(st.integers(0, 2500), min_size=1, max_size=4), min_size=1, max_size=6), st.data())
def test_an_interrupted_packing_resumes_whatever_the_sizes(cache, sizes, data):
    weights = []
    for parts in sizes:
        weights.append(list(accumulate([1, *parts], initial=weights[-1][-1] if weights else 0)))
    shutil.rmtree(cache.folder, ignore_errors=True)
    stop = data.draw(st.integers(0, len(weights) - 1))
    with pytest.raises(KeyboardInterrupt):
        Packer(0, weights, interrupt_at(stop)).fetch(cache)
    packer = Packer(0, weights)
    packer.fetch(cache)
    [first] = packer.firsts
    assert first >= sum(bounds[-1] <= weights[stop][0] - 1000 for bounds in weights)  # the rest were not yet written
    assert [path.stat().st_size for path in cache.folder.iterdir()] == [entry_bytes(weights)]


def test_what_a_crash_damaged_is_packed_again(cache, caplog):
    with pytest.raises(KeyboardInterrupt):
        Packer(before_weight=interrupt_at(2)).fetch(cache)
    [partial] = cache.folder.iterdir()
    partial.write_bytes(flip(150_000)(partial.read_bytes()) + b"more")
    packer = Packer()
    packer.fetch(cache), packer.fetch(cache)
    assert (packer.firsts, caplog.messages) == ([1], [])


def test_a_live_writer_is_spared_and_a_killed_one_resumed(cache):
    writer = f"""
import pathlib
from tests.backends.test_weight_cache import Packer, WeightCache, cache_entry
cache_entry._HUGE_PAGE_BYTES = 1000
Packer(7, before_weight=lambda index: index == 2 and input("writing\\n")).fetch(
    WeightCache(pathlib.Path({str(cache.folder)!r}), 1 << 30)
)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", writer], cwd=Path(__file__).parents[2], **pipes) as process:
        assert process.stdout.readline().strip() == b"writing"
        os.utime(next(cache.folder.iterdir()), (1, 1))
        Packer(1).fetch(cache), Packer(2).fetch(cache)
        process.kill()
    packer = Packer(7)
    packer.fetch(cache)
    assert (packer.firsts, list(cache.folder.glob("*.partial"))) == ([2], [])


def test_a_dead_writers_file_leaves_like_an_entry(cache):
    with pytest.raises(KeyboardInterrupt):
        Packer(before_weight=interrupt_at(2)).fetch(cache)
    [partial] = cache.folder.iterdir()
    os.utime(partial, (partial.stat().st_mtime - 60,) * 2)
    Packer(1).fetch(cache)
    assert partial.exists()
    Packer(2).fetch(cache)
    assert not partial.exists()


@pytest.mark.parametrize(("ending", "firsts"), [(None, []), (KeyboardInterrupt, [2]), (OutriderError, [0])])
def test_a_second_writer_waits_and_does_only_what_the_first_left(cache, monkeypatch, ending, firsts):
    is_waiting, second, results = threading.Event(), Packer(), []
    thread = threading.Thread(target=lambda: results.append(second.fetch(cache)))
    monkeypatch.setattr(weight_cache, "_LOCK_SECONDS", 0.05)
    monkeypatch.setattr(weight_cache._log, "warning", lambda *_: is_waiting.set())

    def be_joined(index):
        if index == 2:
            thread.start()
            is_waiting.wait()
            if ending:
                raise ending

    with pytest.raises(ending) if ending else contextlib.nullcontext():
        Packer(before_weight=be_joined).fetch(cache)
    thread.join()
    assert (len(results), second.firsts) == (1, firsts)
    assert [path.suffix for path in cache.folder.iterdir()] == [".weights"]


def test_two_writers_on_a_file_system_with_no_locks(cache, caplog, monkeypatch):
    monkeypatch.setattr("outrider.host.locks._try_lock", refuse)
    Packer(before_weight=lambda index: index == 1 and Packer().fetch(cache)).fetch(cache)
    later = Packer()
    later.fetch(cache)
    assert (later.calls, caplog.messages) == (0, [])


@pytest.mark.parametrize("fault", ["midway", "nearly full", "a file in the folder's place"])
def test_a_disk_that_fails_costs_one_warning_and_leaves_nothing(
    random_models, packings, cache, caplog, monkeypatch, fault
):
    model = random_models["llama"]
    expected = logits_of(model)
    shutil.rmtree(cache.folder.parent)
    if fault == "midway":
        write_at = host.write_at
        monkeypatch.setattr(host, "write_at", lambda *args: refuse() if args[2] > 50_000 else write_at(*args))
    elif fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2 * SIZE))
    else:
        cache.folder.parent.touch()
    np.testing.assert_array_equal(logits_of(model), expected)
    [warning] = caplog.messages
    assert "OUTRIDER_WEIGHT_CACHE" in warning
    assert ("585.9 KiB is free" in warning) == (fault == "nearly full")
    assert not list(cache.folder.glob("*"))


def test_a_read_only_cache_still_serves_and_warns_of_what_it_cannot_keep(random_models, packings, caplog, monkeypatch):
    logits_of(random_models["llama"])
    for name in ("os.utime", "outrider.host.open_private", "outrider.host.lock_file"):
        monkeypatch.setattr(name, refuse)
    logits_of(random_models["llama"]), logits_of(random_models["qwen2"])
    assert (len(packings), len(caplog.messages)) == (2, 1)


def test_tiny_weights_and_those_over_a_given_limit_get_no_entry(random_models, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(tmp_path))
    logits_of(random_models["llama"])
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE_LIMIT", "100K")
    logits_of(random_models["llama"])
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("OUTRIDER_WEIGHT_CACHE_LIMIT")
    monkeypatch.setattr(weight_cache, "_DEFAULT_LIMIT_BYTES", 100 << 10)
    logits_of(random_models["llama"])
    assert len(list(tmp_path.iterdir())) == 1


def test_the_default_limit_keeps_one_larger_entry_beside_the_others(cache):
    huge, other_huge = (Packer(seed, [[0, 3 * SIZE]]) for seed in (8, 9))
    small = [Packer(seed) for seed in range(2)]
    for packer in (small[0], huge, small[1], huge, other_huge, *small, other_huge, huge):
        packer.fetch(replace(cache, is_limit_given=False))
    assert [packer.calls for packer in (*small, other_huge, huge)] == [1, 1, 1, 2]


@pytest.mark.parametrize(("is_limit_given", "calls"), [(False, 1), (True, 2)])
def test_a_draft_model_displaces_its_target_only_for_a_given_limit(cache, is_limit_given, calls):
    target, draft = Packer(1, [[0, 2 * SIZE]]), Packer(2)
    for _ in range(2):
        start = replace(cache, is_limit_given=is_limit_given)
        target.fetch(start), draft.fetch(start)
    assert (target.calls, draft.calls) == (calls, calls)


def test_the_disk_is_told_beforehand_and_is_the_plans(random_models, packings, cache, caplog, monkeypatch):
    monkeypatch.setattr(weight_cache, "_NOTABLE_BYTES", 1)
    model = random_models["qwen35_moe"]
    [disk] = plan_memory(ModelFiles(model), EngineOptions(**SMALL)).disk
    with monkeypatch.context() as patch:
        patch.setattr(loading, "find_source", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            logits_of(model)
    logits_of(model), logits_of(model)
    assert caplog.messages == [caplog.messages[0]] * 2
    assert f"{format_size(disk.size_bytes)} of disk in {cache.folder}" in caplog.text
    assert [path.stat().st_size for path in disk.folder.iterdir()] == [disk.size_bytes]


def test_a_model_resumes_with_the_same_bytes_and_its_progress_adds_up(random_models, packings, cache):
    files, options, updates = ModelFiles(random_models["kimi_k3"]), EngineOptions(weights="q4", **SMALL), []

    def start(most_share):
        def update(done, total):
            updates.append(done / total)
            if done > most_share * total:
                raise KeyboardInterrupt

        updates.clear()
        load(files, options, SimpleNamespace(bar=lambda *_, **__: contextlib.nullcontext(update)))
        assert (updates == sorted(set(updates)), updates[-1]) == (True, 1)
        return next(cache.folder.iterdir()).read_bytes()

    expected = start(1)
    shutil.rmtree(cache.folder)
    with pytest.raises(KeyboardInterrupt):
        start(0.6)
    assert not [thread for thread in threading.enumerate() if thread.name == "outrider-load"]
    assert start(1) == start(1) == expected
    assert [first > 10 for first in packings] == [False, False, True]


@pytest.mark.parametrize("threads", [1, 3, 9])
def test_slabs_and_threads_change_no_bit(random_models, monkeypatch, threads):
    expected = logits_of(random_models["qwen35_moe"])
    monkeypatch.setattr(loading, "_SLAB_VALUES", 1)
    np.testing.assert_array_equal(logits_of(random_models["qwen35_moe"], threads=threads), expected)


def test_a_model_loads_after_the_main_thread_has_ended(random_models):
    code = f"""
import threading
from outrider import LLM
def start():
    threading.main_thread().join()
    LLM({str(random_models["llama"])!r}).close()
    print("ok")
threading.Thread(target=start).start()
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "ok\n"


def test_the_environment_moves_bounds_or_stops_it(monkeypatch, tmp_path):
    assert WeightCache.from_environment() is None  # as in every other test
    monkeypatch.delenv("OUTRIDER_WEIGHT_CACHE")
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE_LIMIT", "3G")
    monkeypatch.setenv("XDG_CACHE_HOME", str(fast := Path(tmp_path.anchor, "fast")))
    assert WeightCache.from_environment() == WeightCache(fast / "outrider/weights", 3 << 30)
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert WeightCache.from_environment().folder == Path.home() / ".cache/outrider/weights"
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", "/elsewhere")
    assert WeightCache.from_environment().folder == Path("/elsewhere")
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE_LIMIT", "lots")
    with pytest.raises(OutriderError, match="OUTRIDER_WEIGHT_CACHE_LIMIT"):
        WeightCache.from_environment()


@pytest.mark.parametrize("weights", ["bf16", "q4"])
def test_a_cached_model_gives_the_same_logits(random_model, packings, monkeypatch, weights):
    first, second = logits_of(random_model, weights=weights), logits_of(random_model, weights=weights, threads=2)
    assert len(packings) == 1
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", "off")
    expected = logits_of(random_model, weights=weights)
    np.testing.assert_array_equal(first, expected)
    np.testing.assert_array_equal(second, expected)


def test_other_files_formats_kernels_or_code_get_another_entry(tmp_path, packings, monkeypatch):
    folder = write_random_model(tmp_path / "model", "llama")
    before = logits_of(folder)
    write_random_model(folder, "llama", seed=1)
    assert not np.array_equal(logits_of(folder), before)
    logits_of(folder, weights="q4")
    monkeypatch.setattr(packed_weights, "_PACKING_VERSION", "next")
    for isa in usable_isas():
        monkeypatch.setenv("OUTRIDER_ISA", isa)
        logits_of(folder)
    assert len(packings) == 3 + len(set(map(bits_of, usable_isas())))
