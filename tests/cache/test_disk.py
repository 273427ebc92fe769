"""Whatever happens to the folder, the result is a miss and one warning at worst."""

import errno
import os
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from outrider import LLM, OutriderError, SamplingParams
from outrider.cache.folder import Folder
from tests.support.random_model import rows_run_again, write_random_model
from tests.support.systems import IS_WINDOWS, not_on_windows, others_have_access

PARAMS = SamplingParams(seed=0, max_tokens=20, ignore_eos=True, logprobs=2)
PROMPT = random.Random(0).choices(range(200), k=150)
OPTIONS = {"threads": 1, "memory": "1GiB"}


@pytest.fixture(params=["llama", "qwen35"])
def model(request, random_models):
    return random_models[request.param]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "cache"


def cached(model, folder, prompt=PROMPT, params=PARAMS, **options):
    """Of a new engine, whose output must be a cold one's."""
    with LLM(model, **OPTIONS | options, cache_dir=folder) as llm:
        [result] = llm.generate(prompt, params)
    with LLM(model, **OPTIONS | options, prefix_cache=False) as llm:
        [expected] = llm.generate(prompt, params)
    assert (result.token_ids, result.top_logprobs) == (expected.token_ids, expected.top_logprobs)
    return result.stats.cached_tokens


def files(folder):
    return sorted(path for path in folder.glob("v1-*/**/*") if path.is_file())


def size(folder):
    return sum(path.stat().st_size for path in files(folder))


def start(model, folder, script):
    opening = "import os, sys, random\nfrom outrider import *\n"
    opening += "def open_llm(**options): return LLM(sys.argv[1], threads=1, cache_dir=sys.argv[2], **options)\n"
    return subprocess.Popen([sys.executable, "-c", opening + script, model, folder], stderr=subprocess.PIPE, text=True)


def test_a_restart_hits_and_warns_of_nothing(random_model, folder, caplog):
    assert [cached(random_model, folder) for _ in range(2)] == [0, 149 - rows_run_again(random_model)]
    assert not caplog.records


def test_a_process_that_exits_without_closing_still_writes(model, folder):
    process = start(model, folder, f"llm = open_llm(); llm.generate({PROMPT}, SamplingParams(max_tokens=1))")
    assert process.communicate() == (None, "")
    assert cached(model, folder) == 149


def test_salts_hold_on_disk(model, folder):
    salted = [SamplingParams(seed=0, max_tokens=1, cache_salt=salt) for salt in ("a", "../b\ud800", "a")]
    assert [cached(model, folder, params=params) for params in salted] == [0, 0, 149]


def test_shared_blocks_are_stored_once(model, folder):
    for last in range(3):
        cached(model, folder, [*PROMPT[:130], last, *PROMPT[:20]], speculate="off")
    assert len(list(folder.glob("*/blocks/*"))) == 4 + 3


def test_a_shared_prefix_is_a_hit_from_the_third_process(model, folder):
    hits = [cached(model, folder, [*PROMPT[:130], last, *PROMPT[:40]]) for last in range(3)]
    assert hits[2] == 128


def test_what_is_hit_in_memory_stays_on_disk(model, folder):
    params = SamplingParams(seed=0, max_tokens=1)
    cached(model, folder, params=params)
    with LLM(model, **OPTIONS, cache_dir=folder, cache_disk_limit=int(3.5 * size(folder))) as llm:
        for first in range(6):
            for prompt in (PROMPT, [first, *PROMPT]):
                llm.generate(prompt, params)
    assert [cached(model, folder, prompt) for prompt in (PROMPT, [0, *PROMPT])] == [149, 0]


def test_only_the_owner_can_read(model, folder):
    mask = os.umask(0)
    try:
        cached(model, folder)
    finally:
        os.umask(mask)
    assert {others_have_access(path) for path in [folder, *folder.rglob("*")]} == {False}


def test_the_limit_holds_and_the_oldest_go_first(model, folder):
    prompts = [[first, *PROMPT] for first in range(6)]
    cached(model, folder, prompts[0])
    limit = int(2.5 * size(folder))
    for prompt in prompts:
        cached(model, folder, prompt, cache_disk_limit=limit)
        assert size(folder) <= limit
    assert [cached(model, folder, prompts[index]) for index in (5, 4, 0)] == [150, 150, 0]
    cached(model, folder, cache_disk_limit=100)
    assert not files(folder)


def flip(path, rng):
    data = bytearray(path.read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def truncate(path, rng):
    os.truncate(path, rng.choice([0, 10, rng.randrange(path.stat().st_size)]))


@pytest.mark.parametrize("damage", [flip, truncate])
def test_each_damaged_file_is_a_miss_and_one_warning_and_is_mended(model, folder, caplog, damage):
    rng, params = random.Random(0), SamplingParams(seed=0, max_tokens=1)
    cached(model, folder, PROMPT[:70], params)
    assert len(files(folder)) >= 3
    for path in files(folder):
        damage(path, rng)
        caplog.clear()
        if cached(model, folder, PROMPT[:70], params) == 69:  # a prompt's very end is beyond a repeat's reach
            assert not caplog.records
            assert path.parent.parent.name == "points"
        else:
            assert len(caplog.records) == 1
        assert cached(model, folder, PROMPT[:70], params) >= 69 - 16


def test_a_sound_file_under_another_name_is_refused(model, folder, caplog):
    cached(model, folder, speculate="off")
    first, *others = folder.glob("*/blocks/*")
    for path in others:
        shutil.copy(first, path)
    assert cached(model, folder, speculate="off") <= 32
    assert len(caplog.records) == 1


def test_a_kill_in_mid_write(model, folder, caplog):
    script = f"""
import pathlib
pathlib.Path.replace = lambda path, target: os.truncate(path, 99) or os.kill(os.getpid(), 9)
with open_llm() as llm: llm.generate({PROMPT}, SamplingParams(max_tokens=1))"""
    process = start(model, folder, script)
    process.communicate()
    assert process.returncode in (-9, 9)  # the second on Windows
    assert [cached(model, folder) for _ in range(2)] == [0, 149]
    assert ["half written" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_still_serves_reads(model, folder, caplog, monkeypatch, code):
    cached(model, folder)

    def refuse(*args, **options):
        raise OSError(code, os.strerror(code))

    for name in ("outrider.host.open_private", "outrider.host.locks.open_private"):
        monkeypatch.setattr(name, refuse)
    with LLM(model, **OPTIONS, cache_dir=folder) as llm:
        results = [llm.generate(prompt, PARAMS)[0] for prompt in (PROMPT, PROMPT[1:], PROMPT[1:])]
    assert [result.stats.cached_tokens for result in results] == [149, 0, 148]
    assert [os.strerror(code) in record.message for record in caplog.records] == [True]


@not_on_windows("has no limit on a file's size to set")
def test_a_write_that_the_system_cuts_short(model, folder):
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
with open_llm() as llm: llm.generate({PROMPT}, SamplingParams(max_tokens=1))"""
    process = start(model, folder, script)
    assert (process.communicate()[1].count("cannot be written"), process.returncode) == (1, 0)
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["outrider-usage"]


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"seed": 1}, {}),
        ({"rope_theta": 500}, {}),
        ({"rms_norm_eps": 1e-3}, {}),
        ({}, {"weights": "q4"}),
        ({}, {"kv_cache_dtype": "f32"}),
        ({}, {"ssm_h_storage": "bf16"}),
    ],
)
def test_another_models_or_formats_cache(random_models, folder, tmp_path, caplog, changes, options):
    cached(random_models["qwen35"], folder)
    assert cached(write_random_model(tmp_path / "other", "qwen35", **changes), folder, **options) == 0
    assert len(caplog.records) == 1
    assert cached(random_models["qwen35"], folder) == 149


def test_a_later_versions_cache(model, folder, caplog):
    cached(model, folder)
    for model_folder in folder.glob("v1-*"):
        model_folder.rename(folder / model_folder.name.replace("v1", "v2"))
    assert (cached(model, folder), len(caplog.records)) == (0, 1)


def test_what_changes_no_bit_changes_no_hit(model, folder, tmp_path):
    cached(model, folder)
    moved = shutil.copytree(model, tmp_path / "moved")
    assert cached(moved, folder, threads=2, max_context=200, max_seqs=1, prefill_chunk=9, speculate="off") == 149


def test_two_processes_at_once(model, folder):
    script = """
params = SamplingParams(seed=0, max_tokens=3, logprobs=0)
with open_llm(cache_disk_limit="600K", cache_memory="300K") as llm, open_llm(prefix_cache=False) as cold:
    for seed in random.choices(range(12), k=60):
        prompt = random.Random(seed).choices(range(200), k=100)
        assert llm.generate(prompt, params)[0].logprobs == cold.generate(prompt, params)[0].logprobs"""
    for process in [start(model, folder, f"random.seed({seed})" + script) for seed in range(2)]:
        assert (process.communicate()[1], process.returncode) == ("", 0)
    assert 0 < size(folder) <= 600 << 10


def test_a_stalled_disk_holds_up_no_request(model, folder, monkeypatch):
    go_on, write = threading.Event(), Folder.write
    monkeypatch.setattr(Folder, "write", lambda *arguments: go_on.wait() and write(*arguments))
    with LLM(model, **OPTIONS, cache_dir=folder) as llm:
        assert [llm.generate(PROMPT, PARAMS)[0].stats.cached_tokens for _ in range(2)] == [0, 149]
        assert not files(folder)
        go_on.set()
    assert files(folder)


def test_a_lock_that_is_never_released_is_waited_for_once(folder, monkeypatch):
    clock = SimpleNamespace(now=0)
    clock.monotonic, clock.sleep = lambda: clock.now, lambda _: setattr(clock, "now", clock.now + 1)
    monkeypatch.setattr("outrider.host.locks.time", clock)
    ours = Folder(folder)
    for outage in (1, 2):
        with Folder(folder).locked():
            for _ in range(3):
                with pytest.raises(TimeoutError), ours.locked():
                    pass
        with ours.locked():
            assert clock.now == 10 * outage


def test_a_file_that_another_program_holds_open_costs_no_other(model, folder, caplog):
    cached(model, folder)
    with (held := files(folder)[0]).open("rb"):
        cached(model, folder, cache_disk_limit=100)
        assert files(folder) == [held] * IS_WINDOWS  # which deletes no open file
    assert not caplog.records


def test_a_folder_with_a_long_path(model, tmp_path, caplog):
    folder = tmp_path / ("a" * 100) / ("b" * 100) / ("c" * 100)
    assert ([cached(model, folder) for _ in range(2)], caplog.messages) == ([0, 149], [])


def test_a_file_for_a_folder_is_found_before_the_model_is_opened(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OutriderError, match="cache_dir must be a folder"):
        LLM(tmp_path / "absent", cache_dir=tmp_path / "file")


def test_a_drive_that_is_absent_fails_as_any_unwritable_folder_does(folder, monkeypatch):
    def mkdir(path, *_, **__):
        raise FileNotFoundError(errno.ENOENT, "No such drive")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "is_dir", lambda path: False)  # on Windows, not even a path's root need exist
        patch.setattr(Path, "mkdir", mkdir)
        with pytest.raises(FileNotFoundError, match="No such drive"), Folder(folder).locked():
            pass
