import re
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider import LLM, OutriderError, SamplingParams, host
from outrider.backends import BLOCK_TOKENS
from outrider.loading import ModelFiles, plan_memory
from outrider.options import EngineOptions
from tests.support import TINY
from tests.support.blocks import write_blocks
from tests.support.random_model import write_random_model

FILES = ModelFiles(TINY)
CIRCUIT = FILES.circuit
MIB = 1 << 20


def spread(least_power, most_power):
    return st.integers(least_power * 64, most_power * 64).map(lambda power: round(2 ** (power / 64)))


@st.composite
def choices(draw):
    options = {
        "memory": draw(spread(21, 25) | spread(20, 29)),
        "weights": draw(st.sampled_from(["auto", "f32", "bf16", "q8", "q4"])),
        "kv_cache_dtype": draw(st.sampled_from(["f32", "f16", "q8"])),
        "max_context": draw(st.none() | spread(1, 15)),
        "kv_tokens": draw(st.none() | spread(1, 17)),
        "max_seqs": draw(st.none() | spread(0, 6)),
        "prefill_chunk": draw(st.none() | spread(0, 12)),
    }
    if options["kv_tokens"] and options["max_context"]:
        options["kv_tokens"] = max(options["kv_tokens"], options["max_context"])
    return options


def fit(**values):
    options = EngineOptions(**values)
    return plan_memory(FILES, options)


def suggestions(error):
    """Each way that the error says the model would fit, as options."""
    ways = re.search(r"would fit with (.*)\.$", str(error))[1].split(" or ")
    pairs = [re.findall(r"(\w+)=([\w.]+)", way) for way in ways]
    return [{name: int(value) if value.isdigit() else value for name, value in way} for way in pairs]


@settings(max_examples=300)
@given(choices())
def test_a_plan_meets_the_budget_and_what_was_given_and_all_that_an_error_says_would_fit_does(options):
    try:
        plan = fit(**options)
    except OutriderError as error:
        plan, *_ = [fit(**options | changes) for changes in suggestions(error)]
        options |= suggestions(error)[0]
    capacity = plan.capacity
    assert plan.total_bytes <= EngineOptions(**options).memory
    assert 2 <= capacity.max_context <= min(CIRCUIT.max_context, capacity.kv_blocks * BLOCK_TOKENS)
    assert options["max_context"] in (None, capacity.max_context)
    assert options["max_seqs"] in (None, capacity.max_seqs)
    if options["kv_tokens"]:
        assert 0 <= capacity.kv_blocks * BLOCK_TOKENS - options["kv_tokens"] < BLOCK_TOKENS
    if options["prefill_chunk"]:  # a step can never hold more than every context
        assert options["prefill_chunk"] >= capacity.prefill_chunk
        assert capacity.prefill_chunk >= min(options["prefill_chunk"], capacity.max_seqs * capacity.max_context)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    changes = {"num_experts": 64, "vocab_size": 5000, "max_position_embeddings": 1 << 15, "tie_word_embeddings": False}
    return ModelFiles(write_random_model(tmp_path_factory.mktemp("experts"), "qwen35_moe", **changes))


@settings(max_examples=80)
@given(choices())
def test_weights_are_mapped_only_where_no_plan_fitted_and_all_advice_holds(experts, tmp_path, monkeypatch, options):
    def plan(cache, **changes):
        monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", cache)
        return plan_memory(experts, EngineOptions(**options | changes))

    try:
        resident = plan("off")
    except OutriderError as error:
        could_map = "the weight cache is off" in str(error)
    else:
        assert plan(str(tmp_path)) == resident
        assert not resident.mapped_bytes
        return
    try:
        plans = [plan(str(tmp_path))]
        assert (could_map, plans[0].mapped_bytes > 0) == (True, True)
    except OutriderError as error:
        plans = [plan(str(tmp_path), **changes) for changes in suggestions(error)]
        assert not could_map
    for found in plans:
        assert found.total_bytes <= found.budget_bytes
        assert found.items[0].bytes + found.mapped_bytes == found.target.layout.weights_bytes


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", {"embed_tokens"}),
        ("qwen35", set()),  # its embedding is its LM head
        ("qwen35_moe", {"gate_proj", "up_proj", "down_proj"}),
        ("kimi_linear", {"embed_tokens", "w1", "w2", "w3"}),  # every token reads all of kv_b_proj's stacks
    ],
)
def test_only_routed_experts_and_untied_embeddings_are_mapped(random_models, family, names):
    plan = replace(plan_memory(ModelFiles(random_models[family]), EngineOptions(memory="1GiB")), spare_bytes=0)
    mapped = plan.target.layout.workload.mapped
    assert {weight.name.split(".")[-2] for weight in mapped} == names
    assert not any("shared" in weight.name for weight in mapped)


def test_a_given_limit_of_the_weight_cache_is_kept_even_if_the_model_then_cannot_run(experts, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(tmp_path))
    [disk] = plan_memory(experts, EngineOptions(memory="3MiB")).disk
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE_LIMIT", str(disk.size_bytes // 2))
    with pytest.raises(OutriderError, match="its limit is too low"):
        plan_memory(experts, EngineOptions(memory="3MiB"))


def test_a_budget_beyond_the_machine_is_warned_of_and_never_advised(monkeypatch, caplog):
    monkeypatch.setattr(host, "total_memory_bytes", lambda: 8 * MIB)
    for memory in ("8MiB", "9MiB"):
        LLM(TINY, memory=memory, threads=1).close()
    [warning] = caplog.messages
    assert "budget is 9.0 MiB, but this machine has 8.0 MiB" in warning
    with pytest.raises(OutriderError, match=r"This machine has 8\.0 MiB in all\. It would fit with weights=q8\.$"):
        fit(memory="8MiB", weights="f32")


def test_with_room_to_spare_the_defaults_stand():
    capacity = fit(memory="64GiB").capacity
    assert (capacity.max_context, capacity.max_seqs, capacity.prefill_chunk) == (32768, 8, 512)
    assert capacity.kv_blocks * BLOCK_TOKENS >= 8 * 32768


@pytest.mark.parametrize("budget_mib", [5, 8, 20, 100])
def test_defaults_shrink_to_fit_and_no_further(budget_mib):
    plan = fit(memory=budget_mib * MIB, speculate="off", prefix_cache=False)
    assert 0.98 * budget_mib * MIB < plan.total_bytes <= budget_mib * MIB


def test_the_default_budget_leaves_a_margin(monkeypatch):
    monkeypatch.setattr(host, "available_memory_bytes", lambda: 300 * MIB)
    assert fit().total_bytes < 100 * MIB
    monkeypatch.setattr(host, "available_memory_bytes", lambda: MIB)
    with pytest.raises(OutriderError, match="available memory"):
        fit()


def test_a_share_is_of_the_total_memory(monkeypatch):
    monkeypatch.setattr(host, "total_memory_bytes", lambda: 40 * MIB)
    assert fit(memory="50%").budget_bytes == 20 * MIB


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory": "1MiB"}, r"budget is 1\.0 MiB.*would fit with memory="),
        ({"memory": "8MiB", "weights": "f32"}, "would fit with .*weights=q8"),
        ({"memory": "8MiB", "max_context": 32768}, "would fit with .*max_context="),
        ({"memory": "8MiB", "max_seqs": 64}, "would fit with .*max_seqs="),
        ({"kv_tokens": 64, "max_context": 128}, "kv_tokens is 64.*max_context 128"),
        ({"kv_tokens": 1}, "kv_tokens must be a whole number from 2"),
        ({"cache_memory": 8}, r"cache_memory is given, .* at least 32\.0 KiB"),
        ({"cache_disk_limit": "1G"}, "no cache_dir"),
        ({"draft_vocab": 100, "speculate": "ngram"}, "draft_vocab .* another drafter"),
        ({"backend": "torch", "device": "cuda", "memory": "50%"}, "memory must be a size such as 8GiB on 'cuda'"),
    ],
)
def test_a_refusal_comes_before_any_weight_is_read(tmp_path, options, cause):
    shutil.copy(TINY / "config.json", tmp_path)
    with pytest.raises(OutriderError, match=cause):
        LLM(tmp_path, **options)


def test_a_cache_that_was_asked_for_is_never_dropped_in_silence(tmp_path):
    with pytest.raises(OutriderError) as refusal:
        fit(memory=1)
    least = suggestions(refusal.value)[0]
    with pytest.raises(OutriderError, match=r"cache_dir is given, .* no room"):
        fit(memory=fit(**least, prefix_cache=False, max_context=64).total_bytes, cache_dir=tmp_path)
    model = write_random_model(tmp_path, "qwen35", layer_types=["linear_attention"] * 3)
    with pytest.raises(OutriderError, match="no attention layer"):
        LLM(model, cache_dir=tmp_path, speculate="off")


@pytest.mark.parametrize("blocks", [["full", "window"], ["full", "mamba2"]])
@pytest.mark.parametrize("has_draft_model", [False, True])
def test_a_cache_that_can_hold_no_snapshot_is_warned_of(blocks, has_draft_model, monkeypatch, tmp_path, caplog):
    model = write_blocks(monkeypatch, tmp_path, blocks)
    options = {"threads": 1, "memory": "1GiB", "draft_model": model if has_draft_model else None}
    with LLM(model, **options) as llm:
        storage = llm._service.engine.cache._storage
    for num_blocks in (storage.snapshot_blocks + 1, storage.snapshot_blocks):
        assert not caplog.messages
        with LLM(model, **options, cache_memory=num_blocks * storage.block_bytes) as llm:
            _, again = (llm.generate([5] * 30, SamplingParams(max_tokens=1))[0] for _ in range(2))
        assert bool(again.stats.cached_tokens) == (num_blocks > storage.snapshot_blocks)
    [warning] = caplog.messages
    assert "no prompt will be reused" in warning


def test_a_whole_number_may_be_written_with_a_point():
    assert repr(EngineOptions(max_seqs=2.0).max_seqs) == "2"
