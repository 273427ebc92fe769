"""The cache of packed weights changes how long a start takes, and nothing else."""

import errno
import os
import resource
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from outrider import LLM, OutriderError
from outrider.backends.native import model, weight_cache
from outrider.backends.native._native import usable_isas
from outrider.backends.native.weight_cache import WeightCache
from tests.support.random_model import write_random_model

SIZE = 300_000
SMALL = {"threads": 1, "memory": "1GiB", "max_context": 64}


class Packer:
    def __init__(self, seed=0):
        self.expected, self.calls = np.random.default_rng(seed).integers(0, 256, SIZE, np.uint8), 0
        self._key = bytes([seed])

    def __call__(self):
        self.calls += 1
        return self.expected.copy()

    def fetch(self, cache):
        memory = cache.fetch(self._key, SIZE, self)
        np.testing.assert_array_equal(memory, self.expected)
        return memory


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """It has room for two entries, and takes tiny ones."""
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)
    return WeightCache(tmp_path / "new" / "weights", 2 * SIZE + 1000)


@pytest.fixture
def packings(cache, monkeypatch):
    """Turns the cache on for whole models. It gains an item whenever one is packed."""
    calls, pack_weights = [], model.pack_weights
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(cache.folder))
    monkeypatch.setattr(model, "pack_weights", lambda *args: calls.append(pack_weights(*args)))
    return calls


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
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache.folder, entry)] == [0o700, 0o600]


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-1],
    "longer": lambda data: data + b"\0",
    "first bit": flip(0),
    "last weight": flip(SIZE - 1),
    "tag": flip(SIZE + 17),
    "checksum": flip(-1),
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


def test_a_damaged_entry_that_cannot_be_removed_is_never_used(cache, caplog, monkeypatch):
    packer = Packer()
    packer.fetch(cache)
    [entry] = cache.folder.iterdir()
    entry.write_bytes(flip(5)(entry.read_bytes()))
    monkeypatch.setattr(Path, "unlink", refuse)
    packer.fetch(cache)
    assert len(caplog.messages) == 1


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
    next(cache.folder.iterdir()).chmod(0o666)
    packer.fetch(cache)
    assert "another user" in caplog.text
    assert packer.calls == 2


def test_the_least_recently_used_leaves_and_its_mapping_lives_on(cache):
    packers = [Packer(seed) for seed in range(3)]
    mapped = [packer.fetch(cache) for packer in packers[:2]]
    for entry in cache.folder.iterdir():
        os.utime(entry, (1, 1))
    for index in (0, 2, 0, 2):
        packers[index].fetch(cache)
    assert [packer.calls for packer in packers] == [1, 1, 1]
    assert sum(entry.stat().st_size for entry in cache.folder.iterdir()) <= cache.limit_bytes
    np.testing.assert_array_equal(mapped[1], packers[1].expected)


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


def test_the_next_start_deletes_what_a_killed_one_left_and_spares_a_live_one(cache):
    writer = f"""
import pathlib, numpy
from outrider.backends.native import weight_cache
weight_cache.LEAST_BYTES, weight_cache._trailer = 1, lambda *_: input("writing\\n")
cache = weight_cache.WeightCache(pathlib.Path({str(cache.folder)!r}), 1 << 30)
cache.fetch(b"other", {SIZE}, lambda: numpy.zeros({SIZE}, "uint8"))
"""
    with subprocess.Popen([sys.executable, "-c", writer], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"writing\n"
        Packer().fetch(cache)
        assert len(list(cache.folder.glob("*.partial"))) == 1
        process.kill()
    packer = Packer()
    packer.fetch(cache)
    assert (packer.calls, list(cache.folder.glob("*.partial"))) == (0, [])


def test_of_two_that_pack_at_once_the_first_entry_stays(cache, caplog):
    packer, inodes = Packer(), []

    def be_overtaken():
        packer.fetch(cache)
        inodes.extend(entry.stat().st_ino for entry in cache.folder.iterdir())
        return packer()

    np.testing.assert_array_equal(cache.fetch(bytes([0]), SIZE, be_overtaken), packer.expected)
    assert [entry.stat().st_ino for entry in cache.folder.iterdir()] == inodes
    assert not caplog.messages


def test_a_write_that_fails_midway_leaves_nothing(cache, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))
    try:
        Packer().fetch(cache)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (len(caplog.messages), list(cache.folder.iterdir())) == (1, [])


def test_a_nearly_full_disk_is_left_alone(cache, caplog, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2 * SIZE))
    Packer().fetch(cache)
    [warning] = caplog.messages
    assert os.strerror(errno.ENOSPC) in warning
    assert not list(cache.folder.iterdir())


def test_a_read_only_cache_still_serves_and_warns_of_what_it_cannot_keep(cache, caplog, monkeypatch):
    kept = Packer(1)
    kept.fetch(cache)
    for name in ("os.utime", "tempfile.mkstemp"):
        monkeypatch.setattr(name, refuse)
    kept.fetch(cache), Packer(2).fetch(cache)
    assert (kept.calls, len(caplog.messages)) == (1, 1)


def test_a_file_in_the_folders_place_costs_one_warning(cache, caplog):
    cache.folder.parent.touch()
    Packer().fetch(cache)
    [warning] = caplog.messages
    assert "OUTRIDER_WEIGHT_CACHE" in warning


def test_tiny_and_oversized_weights_get_no_entry(tmp_path, monkeypatch):
    Packer().fetch(WeightCache(tmp_path, 1 << 40))
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)
    Packer().fetch(WeightCache(tmp_path, SIZE))
    assert not list(tmp_path.iterdir())


def test_the_environment_moves_bounds_or_stops_it(monkeypatch):
    assert WeightCache.from_environment() is None  # as in every other test
    monkeypatch.delenv("OUTRIDER_WEIGHT_CACHE")
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE_LIMIT", "3G")
    monkeypatch.setenv("XDG_CACHE_HOME", "/fast")
    assert WeightCache.from_environment() == WeightCache(Path("/fast/outrider/weights"), 3 << 30)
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
    monkeypatch.setattr(model, "_PACKING_VERSION", "next")
    for isa in usable_isas():
        monkeypatch.setenv("OUTRIDER_ISA", isa)
        logits_of(folder)
    assert len(packings) == 3 + len(usable_isas())
