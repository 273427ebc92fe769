"""Weights that do not fit are mapped from the weight cache. That changes speed and memory, and no bit."""

import gc
import mmap
import os
import shutil
import tempfile
import weakref
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import xxhash

from outrider import LLM, OutriderError, SamplingParams, host
from outrider.backends.native import loading, weight_cache
from outrider.backends.native._native import Device, Program
from outrider.circuit import Weight
from outrider.doctor.random_gguf import write_hybrid
from outrider.loading import ModelFiles, plan_memory
from outrider.options import EngineOptions
from tests.support.blocks import write_blocks
from tests.support.heads import write_head
from tests.support.random_model import write_random_model
from tests.support.stepping import Job, open_service, output_of, run_jobs, watch_drafts
from tests.support.systems import needs_proc, not_on_windows

pytestmark = pytest.mark.kernels

FIXED = {"max_context": 96, "kv_tokens": 192, "max_seqs": 2, "prefill_chunk": 16, "cache_memory": "400K", "threads": 2}
PROMPT = np.random.default_rng(0).integers(3, 200, 50).tolist()
JOBS = [Job(PROMPT[:size], SamplingParams(max_tokens=10, seed=size, logprobs=2, ignore_eos=True)) for size in (5, 50)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Turns the weight cache on, and gives a small table many parts."""
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(tmp_path / "weights"))
    monkeypatch.setattr(loading, "_SLAB_VALUES", 1)
    return tmp_path / "weights"


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """One token uses a 32nd of its experts."""
    return write_random_model(tmp_path_factory.mktemp("many"), "qwen3_moe", num_experts=64, num_experts_per_tok=2)


def plan_of(model, **options):
    return plan_memory(ModelFiles(model), EngineOptions(**options))


def tight(model, **options):
    """Options whose budget is a byte short of holding all weights."""
    options = FIXED | {"draft_tokens": 0} | options
    options["memory"] = plan_of(model, **options).total_bytes - 1
    assert plan_of(model, **options).mapped_bytes
    return options


def outputs(model, **options):
    with open_service(model, **options) as service:
        return [output_of(result) for result in run_jobs(service, JOBS)]


def mapped_of(llm):
    return llm._service.engine.runner.model.packed.mapped


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"weights": "q4"}),
        ("qwen3_moe", {"weights": "f32", "draft_tokens": 2, "speculate": "ngram"}),
        ("qwen35_moe", {"draft_tokens": 3, "speculate": "mtp", "draft_vocab": 100}),
        ("kimi_k3", {"weights": "q4"}),
        ("gguf", {"draft_tokens": 3, "speculate": "mtp"}),
    ],
)
def test_tokens_do_not_change(random_models, tmp_path, monkeypatch, family, options):
    model = random_models.get(family) or write_hybrid(tmp_path / "model.gguf")
    options = tight(model, **options)
    first, later = outputs(model, **options), outputs(model, **options | {"threads": 3})
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", "off")
    assert first == later == outputs(model, **options | {"memory": "1GiB"})


def test_a_trained_head_reads_a_mapped_embedding(experts, tmp_path):
    def run(options):
        with open_service(experts, **options) as service:
            drafts = watch_drafts(service)
            return [output_of(result) for result in run_jobs(service, JOBS)], drafts

    head = write_head(tmp_path / "head", experts, range(200))
    options = tight(experts, draft_head=head, speculate="mtp", draft_tokens=3)
    plan = plan_of(experts, **options)
    assert plan.circuit.embedding in plan.target.layout.workload.mapped
    mapped = run(options)
    assert mapped[1]
    assert mapped == run(options | {"memory": "1GiB"})


def test_a_table_of_ngrams_and_ungated_experts_are_mapped(tmp_path, monkeypatch):
    model = write_blocks(monkeypatch, tmp_path / "model", ["full", "ngrams", "ungated_experts"])
    options = tight(model)
    with LLM(model, **options) as llm:
        llm.logits(PROMPT[:1])
        [parts] = [parts for weight, parts in mapped_of(llm).used_parts.items() if weight.name.endswith(".table")]
        assert 0 < len(parts) <= 4  # one for each head
    assert outputs(model, **options) == outputs(model, **options | {"memory": "1GiB"})


@pytest.mark.parametrize("weights", ["q8", "f32"])
def test_a_huge_table_has_smaller_parts_and_the_same_values(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_SLAB_VALUES", 1 << 20)
    huge, vocabulary = (Weight("table", (rows, 160)) for rows in (320_000_000, 262_144))
    assert (loading.slab_rows(huge), loading.slab_rows(vocabulary)) == (384, 6528)

    model, found = write_blocks(monkeypatch, tmp_path / "model", ["full", "ngrams"]), []
    monkeypatch.setattr(loading, "_HASHED_SLAB_VALUES", 1)
    for most_rows in (1000, 300):  # the table has 425 rows, and the vocabulary 203
        monkeypatch.setattr(loading, "_MOST_VOCABULARY_ROWS", most_rows)
        monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(tmp_path / str(most_rows)))
        with LLM(model, **tight(model, weights=weights)) as llm:
            found.append(llm.logits(PROMPT))
            used = {weight.out_features: parts for weight, parts in mapped_of(llm).used_parts.items()}
        assert used == {203: {0}, 425: {0} if most_rows == 1000 else set(range(14))}
    np.testing.assert_array_equal(*found)


def test_stored_state_passes_between_mapped_cached_and_plain_weights(experts, folder, monkeypatch):
    options = tight(experts)
    with LLM(experts, **options) as llm:
        blobs = [llm.export_prefix(PROMPT)]
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)
    for setting in (folder, "off"):
        monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(setting))
        with LLM(experts, **options | {"memory": "1GiB"}) as llm:
            blobs.append(llm.export_prefix(PROMPT))
    assert blobs == [blobs[0]] * 3
    assert len(list(folder.iterdir())) == 1


def test_a_mapped_part_is_read_once_and_only_if_it_is_used(experts, tmp_path, monkeypatch):
    options, counts, read_into = tight(experts, cache_dir=tmp_path / "prefixes"), [], host.read_into
    plan = plan_of(experts, **options)
    LLM(experts, **options).close()
    monkeypatch.setattr(host, "read_into", lambda *args: counts.append(read_into(*args)) or counts[-1])
    sizes, digest = [], xxhash.xxh3_128_digest
    monkeypatch.setattr(xxhash, "xxh3_128_digest", lambda data: sizes.append(len(data)) or digest(data))
    with LLM(experts, **options) as llm:
        assert sum(counts) == plan.target.resident_bytes
        assert 0 < max(sizes) < 1000  # the fingerprint has been taken, from records
        for _ in range(2):
            llm.logits([70])
            used = mapped_of(llm).used_parts
            assert [len(parts) for parts in used.values()] == [1] + [2] * 6
            assert used[plan.circuit.embedding] == {70 // 32}
            part_bytes = sum(len(parts) * mapped_of(llm).slabs(weight)[1] for weight, parts in used.items())
            assert sum(counts) == plan.target.resident_bytes + part_bytes


def test_only_the_checked_parts_are_read_by_the_kernels(experts, folder):
    options = tight(experts)
    with LLM(experts, **options) as llm:
        expected, used = llm.logits(PROMPT[:9]), mapped_of(llm).used_parts
    with next(folder.iterdir()).open("r+b") as file:
        for weight, parts in used.items():
            bounds = loading.part_bounds(weight, plan_of(experts, **options).target.layout.weights[weight])
            for part in set(range(len(bounds) - 1)) - parts:
                file.seek(bounds[part])
                file.write(b"\xff" * (bounds[part + 1] - bounds[part]))
    with LLM(experts, **options) as llm:
        np.testing.assert_array_equal(llm.logits(PROMPT[:9]), expected)
        with pytest.raises(OutriderError, match="damaged"):
            llm.logits(PROMPT)


@pytest.mark.parametrize("fault", ["embed_tokens", "layers.1.mlp.experts.{}.down_proj", "truncated"])
@not_on_windows("neither cuts nor deletes a mapped file")
def test_damage_fails_the_request_that_meets_it_and_the_next_start_mends_it(experts, folder, caplog, fault):
    options = tight(experts)
    places = plan_of(experts, **options).target.layout.weights
    with LLM(experts, **options) as llm:
        expected, [entry] = llm.logits(PROMPT), folder.iterdir()
    with LLM(experts, **options) as llm, entry.open("r+b") as file:
        if fault == "truncated":
            file.truncate(1000)
        else:
            [weight] = (weight for weight in places if fault in weight.name)
            for start in loading.part_bounds(weight, places[weight])[:-2]:
                host.write_at(file.fileno(), bytes([host.read_at(file.fileno(), 1, start)[0] ^ 1]), start)
        for _ in range(2):
            with pytest.raises(OutriderError, match=r"weight cache: the file is damaged\. Start the model again"):
                llm.logits(PROMPT)
        assert (str(entry) in caplog.text, entry.exists()) == (True, False)
        with LLM(experts, **options) as other:
            np.testing.assert_array_equal(other.logits(PROMPT), expected)
        with pytest.raises(OutriderError, match="damaged"):
            llm.logits(PROMPT)
        assert entry.exists()


def test_a_damaged_entry_that_was_in_use_is_mended_by_the_start_after_its_last_user(experts, folder):
    options = tight(experts)
    places = plan_of(experts, **options).target.layout.weights
    [weight] = (weight for weight in places if "embed_tokens" in weight.name)
    expected, [entry] = outputs(experts, **options), folder.iterdir()
    with LLM(experts, **options) as llm, entry.open("r+b") as file:
        for start in loading.part_bounds(weight, places[weight])[:-2]:
            host.write_at(file.fileno(), b"damage", start)
        with pytest.raises(OutriderError, match="Start the model again"):
            llm.logits(PROMPT)
    gc.collect()  # the error held the model
    assert outputs(experts, **options) == expected


def test_damage_to_a_resident_weight_is_mended_at_the_start(experts, folder, caplog):
    options = tight(experts)
    expected, [entry] = outputs(experts, **options), folder.iterdir()
    with entry.open("r+b") as file:
        file.seek(plan_of(experts, **options).target.layout.weights_bytes - 100)
        file.write(b"damage")
    assert outputs(experts, **options) == expected
    assert "will be packed again" in caplog.text


def test_a_full_disk_is_an_error_and_the_model_is_not_loaded_whole(experts, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(OutriderError, match=r"No space left.* is free.*does not fit in memory.*OUTRIDER_WEIGHT_CACHE"):
        LLM(experts, **tight(experts))


def test_all_but_the_room_for_mapped_weights_is_reserved_and_close_frees_it(experts, folder, caplog, monkeypatch):
    reserved, live, options = [], weakref.WeakSet(), tight(experts)

    class Watched(mmap.mmap):
        def __init__(self, descriptor, size_bytes, **options):
            reserved.append(size_bytes * (descriptor < 0))
            live.add(self)

    monkeypatch.setattr(mmap, "mmap", Watched)
    gc.disable()  # it would hide a cycle
    try:
        with LLM(experts, **options) as llm:
            llm.generate(PROMPT, SamplingParams(max_tokens=2))
        assert not live
        assert not [file for file in psutil.Process().open_files() if str(folder) in file.path]
    finally:
        gc.enable()
    assert sum(reserved) == sum(item.bytes for item in plan_of(experts, **options).items if "mapped" not in item.name)
    assert "are mapped, and read from disk" in caplog.text


def test_a_file_larger_than_memory_can_be_mapped(tmp_path):
    size_bytes = 16 * psutil.virtual_memory().total  # beyond any swap too
    with (tmp_path / "holes").open("w+b") as file:
        host.set_size(file.fileno(), size_bytes)
        assert host.map_file(file.fileno(), size_bytes, in_huge_pages=False)[-1] == 0


@needs_proc
def test_the_chosen_parts_are_read_from_disk_whole_and_no_others():
    part_bytes, counters = 600 << 10, psutil.Process().io_counters
    with tempfile.TemporaryFile(buffering=0, dir="/var/tmp") as file:  # /tmp may be in memory
        file.write(np.random.default_rng(0).bytes(20 * part_bytes))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        program, checked = Program(Device("portable", 1), 2), []
        stack = host.map_file(file.fileno(), 20 * part_bytes, in_huge_pages=False)
        program.fetch_experts(np.float32([[9, 2, 0, 0], [19, 9, 0, 0]]), [(stack, part_bytes)], checked.append)
        before = counters().read_bytes
        program.run([], 2), program.run([], 2)
        read_bytes = counters().read_bytes - before
    assert checked == [[2, 9, 19]]
    assert 3 * part_bytes <= read_bytes < 3.5 * part_bytes


def test_a_fetch_reaches_past_no_buffer():
    program, stack, checked = Program(Device("portable", 1), 2), np.zeros(50, np.uint8), []
    routes = np.float32([[-1, 5, 0, 0], [np.nan, 1e30, 0, 0]])
    for stacks, cause in (([], "nothing"), ([(stack, 0)], "empty"), ([(stack, 10), (stack, 20)], "unequal")):
        with pytest.raises(ValueError, match=cause):
            program.fetch_experts(routes, stacks, checked.append)
    program.fetch_experts(routes, [(stack, 10)], checked.append)
    program.fetch_tokens(4, (stack, 20), checked.append)
    program.run([([11, 0], 0, 0, [], 0, 0)], 2)
    assert checked == [[0], [0, 2]]
    with pytest.raises(ValueError, match="out of range"):
        program.run([([12], 0, 0, [], 0, 0)], 1)
