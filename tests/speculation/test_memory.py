"""The memory drafter: what it learns, whom it tells, what it reserves, and its files."""

import logging
import random
import struct
import threading
from dataclasses import replace

import numpy as np
import pytest

from outrider import LLM, OutriderError, SamplingParams
from outrider.backends.draft_memory import DraftMemory, start_trail
from outrider.backends.host_sampling import sampling_rule
from outrider.backends.native import _native
from outrider.backends.native.device import open_device
from outrider.cache.folder import Folder
from outrider.loading import ModelFiles, plan_memory
from outrider.options import EngineOptions
from outrider.speculation.drafters import memory as memory_drafter
from outrider.state.frames import frame, unframe
from tests.support import TINY
from tests.support.stepping import Job, open_service, output_of, run_jobs, simulate_clock, watch_drafts
from tests.support.systems import others_have_access

GREEDY = SamplingParams(temperature=0)
VOCAB = 5000
STORY = SamplingParams(temperature=1.5, seed=3, max_tokens=60, ignore_eos=True)  # nothing in it repeats
OPTIONS = {"speculate": "memory", "max_context": 128, "draft_tokens": 6, "draft_memory": "1MiB"}


def new_draft_memory(size_bytes, num_tokens):
    return DraftMemory(np.zeros(size_bytes, np.uint8), num_tokens)


def teach(memory, prompt, output):
    trail = start_trail(memory, prompt, len(prompt), GREEDY)
    for token in output:
        memory.learn(trail, [token], [], [])


def recall(memory, tokens, most=8, params=GREEDY):
    return [token for token, _ in memory.guess(start_trail(memory, tokens, len(tokens), params), [], most, 0.0)]


def rivals(**scores):
    return b"".join(struct.pack("<fi", score, int(name[1:])) for name, score in scores.items())


@pytest.mark.kernels
def test_the_longest_context_wins_and_a_run_is_picked_up_after_an_edit():
    memory, run = new_draft_memory(1 << 20, VOCAB), list(range(100, 160))
    teach(memory, [1, 2], run)
    for other in range(3):
        teach(memory, [other], [120, 9, 9])
    assert recall(memory, [1, 2, *run[:21]]) == run[21:29]
    assert recall(memory, [3, 4, 120], 1) == [9]
    assert recall(memory, [1, 2, *run[:19], 77, 120], 3) == run[21:24]
    assert recall(memory, [4321]) == []


@pytest.mark.kernels
def test_answers_that_share_a_long_passage_are_told_apart_by_what_came_before():
    memory, passage = new_draft_memory(1 << 20, VOCAB), list(range(100, 140))
    for name in range(3):
        teach(memory, [name] * 30, [*passage, 1000 + name])
    assert [recall(memory, [name] * 30 + passage, 1) for name in range(3)] == [[1000], [1001], [1002]]


@pytest.mark.kernels
def test_what_the_target_nearly_said_outvotes_what_it_said_once():
    memory = new_draft_memory(1 << 20, VOCAB)
    for said in range(20, 24):
        trail = start_trail(memory, [said + 100, 7], 2, GREEDY)
        memory.learn(trail, [said], [], [rivals(**{f"t{said}": 5.0, "t50": 4.9})])
    assert recall(memory, [1, 7], 1) == [50]


@pytest.mark.kernels
def test_a_rejected_row_teaches_what_follows_its_draft():
    memory = new_draft_memory(1 << 20, VOCAB)
    trail = start_trail(memory, [1], 1, GREEDY)
    memory.learn(trail, [2], [30, 31], [rivals(t2=0.0), rivals(t40=0.0), rivals(t41=0.0)])
    assert [recall(memory, [token], 1) for token in (30, 31, 2)] == [[40], [41], []]


@pytest.mark.parametrize("filters", [{}, {"top_k": 2}, {"min_p": 0.5}, {"top_p": 0.6}])
@pytest.mark.kernels
def test_it_guesses_with_the_samplers_own_noise(filters):
    logits, scratch = np.full(VOCAB, -30, np.float32), np.zeros(VOCAB * _native.SAMPLER_BYTES_PER_TOKEN, np.uint8)
    logits[[11, 12, 13, 14, 15]] = 2, 1.8, 1.2, 1, 0.8
    memory, context, device, hits, picks = new_draft_memory(1 << 20, VOCAB), list(range(40)), open_device(1), 0, []
    for seed in range(200):
        params = SamplingParams(temperature=0.9, seed=seed, **filters)
        sampler = _native.Sampler(device, VOCAB, [], **sampling_rule(params, VOCAB))
        picks.append(sampler.pick(logits, len(context), scratch))
        hits += recall(memory, context, 1, params) == picks[-1:]
        if not seed:
            memory.learn(start_trail(memory, context, 40, params), picks, [], [sampler.rivals(logits, scratch)])
    assert hits > 180
    assert max(map(picks.count, picks)) < 130  # which is all that a guess with no noise could get


@pytest.mark.kernels
def test_rivals_are_the_best_eight_that_are_near_the_best():
    rng, scratch = np.random.default_rng(0), np.zeros(VOCAB * _native.SAMPLER_BYTES_PER_TOKEN, np.uint8)
    sampler = _native.Sampler(open_device(1), VOCAB, [], **sampling_rule(replace(GREEDY, seed=0), VOCAB))
    for spread in [0, 0.3, 1, 4, 10, 100] * 5:
        logits = (rng.gumbel(size=VOCAB) * spread).round().astype(np.float32)  # with ties
        logits[rng.integers(VOCAB, size=9)] = -np.inf
        best = [token for token in np.argsort(-logits, kind="stable")[:8] if logits[token] >= logits.max() - 8]
        assert sampler.rivals(logits, scratch) == rivals(**{f"t{token}": logits[token] for token in best})
    for value in (np.nan, np.inf, -np.inf):
        assert sampler.rivals(np.full(VOCAB, value, np.float32), scratch) == b""


@pytest.mark.kernels
def test_a_full_memory_forgets_the_oldest_and_a_saved_one_guesses_the_same():
    rng, memory = random.Random(0), new_draft_memory(40_000, VOCAB)
    texts = [rng.sample(range(index * 100, index * 100 + 100), 100) for index in range(20)]
    for text in texts:
        teach(memory, text[:1], text[1:])
    restored, newest = new_draft_memory(40_000, VOCAB), new_draft_memory(40_000, VOCAB)
    restored.load(memory.save(1 << 30))
    newest.load(memory.save(10_000))
    assert len(memory.save(10_000)) <= 10_000 < len(memory.save(1 << 30)) < 40_000
    for each, num_kept in ((memory, 3), (restored, 3), (newest, 1)):
        assert all(recall(each, text[:3]) == text[3:11] for text in texts[-num_kept:])
        assert not any(recall(each, text[:3]) for text in texts[:5])


@pytest.mark.kernels
def test_native_code_takes_any_bytes():
    rng, size = random.Random(0), len(saved_record())
    for _ in range(50):
        memory = new_draft_memory(rng.choice([1000, 50_000]), 3)
        # Few values in a byte, so that contexts match and tokens are often in range.
        damaged = bytes(rng.choices([0, 0, 0, 0, 1, 2, 255], k=size * rng.randrange(40)))
        try:
            memory.load(damaged)
        except ValueError:
            assert memory.save(1 << 20) == b""
        params = SamplingParams(temperature=rng.choice([0, 1, 1e6]), seed=1, top_p=rng.choice([1, 1e-9]))
        trail = start_trail(memory, rng.choices(range(5), k=rng.randrange(9)), 8, params)
        for _ in range(20):
            row = b"".join(
                struct.pack("<4si", rng.randbytes(4), rng.randrange(-1, 4)) for _ in range(rng.randrange(12))
            )
            memory.learn(trail, [rng.randrange(3)], [rng.randrange(9)], [row, row[1:]])
            assert all(0 <= token < 3 and 0 <= chance <= 1 for token, chance in memory.guess(trail, [7], 5, 0.0))
    with pytest.raises(ValueError, match="whole"):
        memory.load(b"x" * (size + 1))
    with pytest.raises(ValueError, match="too small"):
        DraftMemory(np.zeros(8, np.uint8), 3)


def saved_record():
    memory = new_draft_memory(1000, 3)
    teach(memory, [], [1])
    return memory.save(1000)


def tell(service, salt=None, prompt=(5, 6, 7), **changes):
    return run_jobs(service, [Job(list(prompt), replace(STORY, cache_salt=salt, **changes))])[0]


def counts(result):
    return result.stats.drafted_by_depth, result.stats.accepted_by_depth


@pytest.mark.parametrize("options", [{}, {"speculate": "auto", "draft_tokens": None}], ids=str)
def test_an_answer_that_comes_again_is_drafted_and_the_same(options):
    with open_service(TINY, **OPTIONS | options) as service:
        simulate_clock(service)
        first, again = (tell(service, temperature=0.8, logprobs=2) for _ in range(2))
    assert output_of(again) == output_of(first)
    assert again.stats.accepted_tokens > max(40, first.stats.accepted_tokens + 8)


def test_it_drafts_for_torch_whose_bits_depend_on_the_rows_of_a_step():
    exact = {"weights": "f32", "kv_cache_dtype": "f32"}
    with open_service(TINY, **OPTIONS | exact, backend="torch") as service:
        first, again = (tell(service, temperature=0.8, logprobs=0, max_tokens=24) for _ in range(2))
    assert again.token_ids == first.token_ids
    np.testing.assert_allclose(again.logprobs, first.logprobs, rtol=0, atol=1e-3)
    assert again.stats.accepted_tokens > max(15, first.stats.accepted_tokens + 4)


def test_grammars_and_cache_hits_change_no_token():
    schema = {"type": "array", "items": {"enum": ["red", "green", 12, 345]}, "minItems": 9, "maxItems": 9}
    params = [SamplingParams(temperature=t, seed=1, max_tokens=50, json_schema=schema) for t in (0, 0, 1, 1)]
    params += [SamplingParams(temperature=0, max_tokens=20)]
    results = []
    for options in (OPTIONS, {"speculate": "off", "max_context": 128, "prefix_cache": False}):
        with open_service(TINY, **options) as service:
            results.append([run_jobs(service, [Job(list(range(5, 45)), each)])[0] for each in params])
    assert list(map(output_of, results[0])) == list(map(output_of, results[1]))
    assert results[0][1].stats.cached_tokens
    assert results[0][1].stats.accepted_tokens > results[0][0].stats.accepted_tokens


@pytest.mark.parametrize("salt", [None, "ours"])
def test_what_other_salts_wrote_changes_no_draft_and_no_count(salt):
    def session(others):
        with open_service(TINY, **OPTIONS) as service:
            results, drafts = [], []
            for turn in range(3):
                for other, seed in others:
                    tell(service, other, seed=seed + turn * (seed > 3))
                seen = watch_drafts(service)
                results.append(counts(tell(service, salt)))
                drafts.append(dict(seen))
            return results, drafts

    alone = session([])
    assert sum(alone[0][1][1]) > sum(alone[0][0][1]) + 8
    # The same text as ours, and then far more than a share holds.
    assert session([("theirs", 3), ("ours" if salt is None else None, 3), ("theirs", 10), ("theirs", 20)]) == alone


def test_what_another_salt_wrote_changes_no_count_at_an_adaptive_depth():
    def session(their_seeds):
        with open_service(TINY, **OPTIONS | {"speculate": "auto", "draft_tokens": None}) as service:
            service.engine.speculator._clock = (ticks := iter(range(10**9))).__next__
            service.engine.speculator._controller._costs_by_batch = FixedCosts()
            for seed in their_seeds:
                tell(service, "theirs", seed=seed)
            assert next(ticks) or not their_seeds
            return [counts(tell(service, "ours")) for _ in range(2)]

    assert session([3, 3, 3]) == session([8, 9]) == session([])


class FixedCosts(dict):
    """In place of what the controller measures, which is all that salts share."""

    def setdefault(self, num_sequences, costs):
        costs.record_step = costs.record_guesses = lambda *measured: None
        return costs


@pytest.mark.parametrize("has_folder", [False, True])
def test_one_salt_too_many_takes_the_oldests_share_unless_there_is_a_folder(has_folder, tmp_path):
    def again_after(num_others):
        folder = tmp_path / str(num_others) if has_folder else None
        with open_service(TINY, **OPTIONS, cache_dir=folder) as service:
            first = [counts(tell(service, salt, temperature=0.8)) for salt in ("ours", None)]
            for other in range(num_others):
                tell(service, str(other), max_tokens=1)
            return first, [counts(tell(service, salt, temperature=0.8)) for salt in ("ours", None)]

    (cold, warm), (_, crowded) = again_after(memory_drafter.MOST_SALTS - 1), again_after(memory_drafter.MOST_SALTS)
    assert cold[0] != warm[0]
    assert crowded == [warm[0] if has_folder else cold[0], warm[1]]


@pytest.fixture
def saved(tmp_path):
    """The file that one request leaves."""
    with open_service(TINY, **OPTIONS, cache_dir=tmp_path) as service:
        tell(service, temperature=0.8)
    [file] = tmp_path.glob("memory-v1-*/*")
    return file


def accepted_after_restart(folder, salt=None):
    with open_service(TINY, **OPTIONS, cache_dir=folder) as service:
        return tell(service, salt, temperature=0.8).stats.accepted_tokens


def test_it_survives_a_restart_in_a_private_file(saved, tmp_path, caplog):
    assert not any(map(others_have_access, (saved, saved.parent)))
    assert accepted_after_restart(tmp_path) > 40 > accepted_after_restart(tmp_path, "another")
    assert not caplog.records
    files = [path for path in tmp_path.glob("*/**/*") if path.is_file()]
    assert int((tmp_path / "outrider-usage").read_text()) == sum(path.stat().st_size for path in files)


def reframed(data, change):
    label, records = map(bytes, unframe(data, b"DRFT")[1])
    return frame(b"DRFT", change(label, records))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:200] + b"?" + data[201:],
        lambda data: reframed(data, lambda label, records: [label + b"x", records]),
        lambda data: reframed(data, lambda label, records: [label]),
        lambda data: reframed(data, lambda label, records: [label, records[1:]]),
        lambda data: reframed(data, lambda label, records: [label, b"\x7f" * len(records)]),
    ],
    ids=["empty", "cut", "flipped", "renamed", "no records", "part of a record", "no such tokens"],
)
def test_a_damaged_file_costs_one_warning(damage, saved, tmp_path, caplog):
    saved.write_bytes(damage(saved.read_bytes()))
    with caplog.at_level(logging.WARNING):
        assert accepted_after_restart(tmp_path) < 40 < accepted_after_restart(tmp_path)
    [warning] = caplog.messages
    assert f"cannot use {saved}, so drafts start cold" in warning


def test_a_folder_that_cannot_be_written_costs_a_warning(saved, tmp_path, caplog):
    saved.unlink()
    saved.mkdir()
    (saved / "in the way").touch()
    accepted_after_restart(tmp_path)
    assert "cannot be written" in caplog.messages[-1]


def test_it_is_saved_while_it_runs_and_within_a_share_of_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_drafter, "_SAVE_SECONDS", 0)
    with open_service(TINY, **OPTIONS, prefix_cache=False, cache_dir=tmp_path, cache_disk_limit=32_000) as service:
        tell(service)
        service.engine.speculator.drafters[0]._files._writer.submit(int).result()
        [file] = tmp_path.glob("memory-v1-*/*")
    assert 1500 < file.stat().st_size < 2200


def test_no_request_waits_for_a_stalled_disk(tmp_path, monkeypatch):
    may_write, write, waits = threading.Event(), Folder.write, []

    def stalled(*arguments):
        waits.append(may_write.wait(20))
        may_write.set()
        return write(*arguments)

    monkeypatch.setattr(Folder, "write", stalled)
    with open_service(TINY, **OPTIONS, prefix_cache=False, cache_dir=tmp_path) as service:
        tell(service, "ours", temperature=0.8)
        for other in range(memory_drafter.MOST_SALTS + 9):
            tell(service, str(other), max_tokens=1)
        again = tell(service, "ours", temperature=0.8)
        may_write.set()
    assert all(waits)
    assert again.stats.accepted_tokens > 40  # from the copy that was yet to be written
    assert len(list(tmp_path.glob("memory-v1-*/*"))) == memory_drafter.MOST_SALTS + 3  # 4 waited, and one is ours


def test_at_a_fixed_depth_autos_drafts_depend_on_no_other_request():
    with open_service(TINY, max_context=128, draft_tokens=6) as service:
        job = Job([5, 6, 7], replace(STORY, temperature=0.8))
        alone, *together = run_jobs(service, [job]) + run_jobs(service, [job, job])
    assert list(map(counts, together)) == [counts(alone)] * 2


def plan_of(model=TINY, **options):
    return plan_memory(ModelFiles(model), EngineOptions(**{"memory": "1GiB"} | options))


def size_in(plan):
    return next((item.bytes for item in plan.items if item.name == "draft_memory"), None)


def test_it_runs_with_the_prefix_cache_or_by_name():
    assert size_in(plan_of(max_context=256)) == 128 << 20
    assert size_in(plan_of(max_context=256, prefix_cache=False, speculate="memory")) == 128 << 20
    assert size_in(plan_of(prefix_cache=False, draft_memory="3MiB")) == 3 << 20
    assert size_in(plan_of(draft_tokens=3, draft_memory="3MiB")) == 3 << 20
    for options in ({"prefix_cache": False}, {"draft_memory": 0}, {"speculate": "ngram"}, {"draft_tokens": 0}):
        assert "memory" not in plan_of(**options).drafter_names


def test_by_default_it_takes_only_what_a_plan_can_spare(random_models):
    sizes = set()
    for model in (TINY, random_models["llama"]):
        for megabytes in (1, 4, 6, 9, 14, 20, 45, 70, 110, 400):
            try:
                without = plan_of(model, memory=megabytes << 20, draft_memory=0)
            except OutriderError:
                continue
            plan = plan_of(model, memory=megabytes << 20)
            assert plan.fits
            assert replace(plan.capacity, kv_blocks=0, cache_blocks=0) == replace(
                without.capacity, kv_blocks=0, cache_blocks=0
            )
            assert plan.capacity.kv_blocks >= max(0.93 * without.capacity.kv_blocks, plan.capacity.max_context / 32)
            assert plan.capacity.cache_blocks >= 0.93 * without.capacity.cache_blocks
            assert [name for name in plan.drafter_names if name != "memory"] == without.drafter_names
            sizes.add(size_in(plan))
    assert {None, 128 << 20} < sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "memory", "draft_memory": 0}, "draft_memory is 0"),
        ({"speculate": "ngram", "draft_memory": "8MiB"}, "must be auto or memory"),
        ({"draft_memory": 100}, "at least 1.0 MiB"),
        ({"draft_memory": "lots"}, "draft_memory must be a size"),
        ({"draft_memory": "2GiB", "memory": "1GiB"}, "needs at least"),
    ],
)
def test_sizes_that_cannot_be_met_are_refused(options, message):
    with pytest.raises(OutriderError, match=message):
        LLM(TINY, **options)
