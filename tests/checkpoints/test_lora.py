"""Adapters on GGUF files and from the Hub, their exactness, the state that they keep apart, and their faults."""

import json
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from outrider import LLM, OutriderError, SamplingParams, load_circuit
from outrider.backends.native import weight_cache
from outrider.checkpoints.lora import merge
from outrider.loading import ModelFiles, plan_memory
from outrider.options import EngineOptions
from tests.checkpoints.fake_hub import REPO
from tests.checkpoints.gguf_cases import (
    CONFIGS,
    TOKENS,
    convert,
    our_logits,
    relative_error,
    write_checkpoint,
    write_gguf,
)
from tests.support import TINY
from tests.support.heads import write_head
from tests.support.on_gpu import assert_same_outputs, needs_gpu, open_on_cpu, open_on_gpu
from tests.support.random_model import write_random_model
from tests.support.stepping import Job, run_jobs

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def write_adapter(folder, model, ending="proj.weight", seed=0, **config):
    """An update of rank 3 for each matrix whose name ends so. Routed experts have theirs one by one."""
    graphs, rng, tensors = load_circuit(model).graphs, np.random.default_rng(seed), {}
    for weight in [*graphs["forward"].weights, *graphs["logits"].weights]:
        for name in (name for name in weight.names if name.endswith(ending) and len(weight.shape) == 2):
            for part, shape in (("A", (3, weight.shape[1])), ("B", (weight.shape[0], 3))):
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{part}.weight"
                tensors[key] = 0.06 * rng.standard_normal(shape, np.float32)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 3, "lora_alpha": 6} | config))
    return folder


def change_tensors(adapter, change):
    tensors = load_file(adapter / WEIGHTS) | change
    save_file({name: values for name, values in tensors.items() if values is not None}, adapter / WEIGHTS)


@pytest.mark.parametrize("case", ["llama", "phi3", "glm", "gpt-oss", "granite-moe", "qwen35-moe", "qwen3-next"])
def test_a_gguf_base_gives_what_its_checkpoint_gives(source, tmp_path, case):
    """The converter permutes, reorders, splits and stacks these."""
    adapter = write_adapter(tmp_path / "lora", source(case), ".weight")
    file, expected = write_gguf(tmp_path / "m.gguf", *convert(source(case))), our_logits(source(case), lora=adapter)
    np.testing.assert_allclose(our_logits(file, lora=adapter), expected, rtol=0, atol=1e-4)
    assert relative_error(our_logits(file), expected) > 0.05


@pytest.mark.parametrize("case", ["llama", "kimi-linear"])
def test_dora_on_a_gguf_base(source, tmp_path, case):
    """The converter permutes the rows of q_proj, and transposes half of kv_b_proj."""
    adapter = write_adapter(tmp_path / "lora", source(case))
    rows = {name: len(values) for name, values in load_file(adapter / WEIGHTS).items() if name.endswith("B.weight")}
    change_tensors(adapter, {name[:-8] + "magnitude_vector": np.linspace(0.5, 1.5, n) for name, n in rows.items()})
    file, expected = write_gguf(tmp_path / "m.gguf", *convert(source(case))), our_logits(source(case), lora=adapter)
    np.testing.assert_allclose(our_logits(file, lora=adapter), expected, rtol=0, atol=1e-4)


def test_square_experts_follow_the_others_of_an_older_peft(source, tmp_path):
    """It took the other axis as the inputs. gate_up_proj is 64 by 64, so that only down_proj shows it."""
    model, rng, count, logits = source("qwen3-moe"), np.random.default_rng(0), CONFIGS["qwen3-moe"]["num_experts"], []
    experts, new, old = "base_model.model.model.layers.0.mlp.experts", {}, {}
    for module, inputs in ((f"{experts}.base_layer", 64), (experts, 32)):
        a, b = rng.normal(0, 0.2, (count, 3, inputs)), rng.normal(0, 0.2, (64, 3, count))
        for tensors, pair in ((new, (a, b)), (old, (b.T.copy(), a.T.copy()))):
            tensors[f"{module}.lora_A.weight"] = pair[0].reshape(3 * count, -1)
            tensors[f"{module}.lora_B.weight"] = pair[1].reshape(-1, 3 * count)
    for tensors in (new, old):
        write_adapter(tmp_path, model, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
        save_file(tensors, tmp_path / WEIGHTS)
        logits.append(our_logits(model, lora=tmp_path))
    np.testing.assert_allclose(*logits, rtol=0, atol=1e-4)
    assert relative_error(our_logits(model), logits[0]) > 0.01


def test_a_quantised_file_keeps_its_blocks_where_the_adapter_changes_nothing(source, tmp_path):
    keys, tensors = convert(source("qwen35"))
    file = write_gguf(tmp_path / "m.gguf", keys, tensors, "Q4_0")
    adapter, files = write_adapter(tmp_path / "lora", source("qwen35"), "out_proj.weight"), ModelFiles(file)
    before, after = (plan_memory(files, EngineOptions(lora=lora)).circuit.stored for lora in (None, adapter))
    assert {weight.name.rsplit(".", 2)[1] for weight in before.keys() - after.keys()} == {"out_proj"}
    expected = our_logits(file, lora=adapter)
    rounding = relative_error(our_logits(file, weights="auto"), our_logits(file))  # of the activations
    assert relative_error(our_logits(file, lora=adapter, weights="auto"), expected) < 1.5 * rounding
    assert relative_error(our_logits(file), expected) > 3 * rounding


def test_what_a_converter_has_multiplied_out_cannot_be_adapted(source, tmp_path):
    file = write_gguf(tmp_path / "m.gguf", *convert(source("kimi-k3")))
    with pytest.raises(OutriderError, match=r"_res_proj\.weight', which a GGUF file keeps only as part of a product"):
        our_logits(file, lora=write_adapter(tmp_path / "lora", source("kimi-k3")))


@settings(max_examples=25)
@given(st.integers(0, 99), st.sampled_from([1, 2, 16, 255, 256]), st.booleans())
def test_a_merge_is_exact_so_that_no_order_of_sums_changes_it(seed, rank, has_magnitudes):
    rng = np.random.default_rng(seed)
    rows, left, right = (rng.random(shape, np.float32) - 0.1 for shape in [(9, 40), (9, rank), (rank, 40)])
    left *= np.exp(rng.normal(size=(9, 1))).astype(np.float32)
    lengths = rng.random(9, np.float32) if has_magnitudes else None
    ranks, columns = rng.permutation(rank), rng.permutation(40)
    merged = merge.merge_rows(rows, left, right, 0.3, lengths)
    shuffled = merge.merge_rows(rows[:, columns], left[:, ranks], right[ranks][:, columns], 0.3, lengths)
    assert (merged[:, columns] == shuffled).all()
    expected = rows + 0.3 * left.astype(np.float64) @ right
    expected *= (lengths / np.linalg.norm(expected, axis=1))[:, None] if has_magnitudes else 1
    np.testing.assert_allclose(merged, expected, rtol=0, atol=1e-6 * np.abs(expected).max())
    a, b = merge._exact_factors(left, right)
    assert Fraction((a @ b)[0, 0]) == sum(Fraction(x) * Fraction(y) for x, y in zip(a[0], b[:, 0], strict=True))


def test_universal_bits_hold_for_every_kernel_set_and_thread_count(random_models, tmp_path, isa, monkeypatch):
    def exported(threads):
        with LLM(random_models["qwen35"], lora=adapter, arithmetic="universal", threads=threads, max_context=64) as llm:
            return llm.export_prefix(TOKENS)

    adapter = write_adapter(tmp_path, random_models["qwen35"])
    here = exported(3)
    monkeypatch.setenv("OUTRIDER_ISA", "portable")
    assert exported(1) == here


def test_no_second_copy_of_a_large_matrix_is_held(tmp_path):
    model = write_random_model(
        tmp_path / "model", "llama", vocab_size=200_000, num_hidden_layers=1, tie_word_embeddings=True
    )
    adapter = write_adapter(tmp_path / "lora", model, "embed_tokens.weight")
    tracemalloc.start()
    with LLM(model, lora=adapter, threads=1, max_context=64):
        _, most_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most_bytes < 0.6 * 200_000 * 72 * 4


@pytest.mark.parametrize("ending", ["v_proj.weight", "lm_head.weight"])  # the latter changes no state
def test_it_shares_nothing_with_its_base_or_another_adapter(random_models, tmp_path, monkeypatch, ending):
    model, prompt = random_models["llama"], TOKENS * 3
    adapters = [None, *(write_adapter(tmp_path / name, model, ending, seed) for seed, name in enumerate("ab"))]
    adapters.append(write_adapter(tmp_path / "c", model, ending, lora_alpha=12))  # the tensors of the first

    def run(lora, blobs=(), **options):
        with LLM(model, lora=lora, threads=1, **options) as llm:
            for blob in blobs:
                with pytest.raises(OutriderError, match="another model"):
                    llm.import_prefix(blob)
            [result] = llm.generate(prompt, SamplingParams(max_tokens=1, seed=0, logprobs=3))
            return result.stats.cached_tokens, result.top_logprobs, llm.export_prefix(prompt)

    _, tops, blobs = zip(*map(run, adapters), strict=True)
    assert len(set(map(str, tops))) == 4
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(tmp_path / "weights"))
    for cached in (0, len(prompt) - 1):
        for lora, top, own in zip(adapters, tops, blobs, strict=True):
            assert run(lora, set(blobs) - {own}, cache_dir=tmp_path / "cache") == (cached, top, own)
    assert len(list((tmp_path / "weights").iterdir())) == 4


def test_drafts_change_no_token_when_a_tied_head_is_adapted(tmp_path):
    adapter, tensors = write_adapter(tmp_path, TINY, "down_proj.weight"), {}
    for part, shape in (("A", (3, 256)), ("B", (2048, 3))):
        tensors[f"base_model.model.lm_head.lora_{part}.weight"] = np.random.default_rng(0).normal(0, 0.02, shape)
    change_tensors(adapter, tensors)
    results = []
    for depth in (0, 3):
        with LLM(TINY, lora=adapter, threads=1, draft_tokens=depth, max_context=64) as llm:
            results += llm.generate("import os\nimport", SamplingParams(max_tokens=20, temperature=0, logprobs=0))
    assert results[0].logprobs == results[1].logprobs
    assert results[1].stats.accepted_tokens


def test_the_head_of_the_base_drafts_whatever_the_adapter_changes(random_models, tmp_path):
    model, params = random_models["llama"], SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
    adapter, head = write_adapter(tmp_path / "lora", model), write_head(tmp_path / "head", model, range(100))
    change_tensors(adapter, {"base_model.model.model.norm.weight": np.full(72, 2, np.float32)})
    results = []
    for options in ({"speculate": "off"}, {"draft_head": head, "draft_tokens": 2}):
        with LLM(model, lora=adapter, threads=1, max_context=64, **options) as llm:
            results += llm.generate(TOKENS, params)
    assert results[0].token_ids == results[1].token_ids
    assert results[1].stats.drafted_tokens


@needs_gpu
def test_a_gpu_gives_what_the_cpu_gives(random_models, tmp_path):
    model = random_models["llama"]
    adapter, jobs = write_adapter(tmp_path, model), [Job([5, 6, 7], SamplingParams(max_tokens=2, seed=0, logprobs=2))]
    with open_on_cpu(model) as base, open_on_cpu(model, lora=adapter) as adapted:
        expected = run_jobs(adapted, jobs)
        assert run_jobs(base, jobs)[0].logprobs != expected[0].logprobs
    with open_on_gpu(model, lora=adapter) as service:
        assert_same_outputs(service, jobs, expected)


def test_an_adapter_is_no_model(source, tmp_path, hub):
    adapter = write_adapter(tmp_path / "lora", source("llama"))
    hub.files = {name: (adapter / name).read_bytes() for name in (CONFIG, WEIGHTS)}
    for model in (adapter, REPO):
        with pytest.raises(OutriderError, match="It is a LoRA adapter: name its base model"):
            load_circuit(model)


def test_a_repo_is_downloaded_once(source, tmp_path, hub):
    adapter = write_adapter(tmp_path / "lora", source("llama"))
    with pytest.raises(OutriderError, match=f"{REPO} has no adapter_config.json"):
        our_logits(source("llama"), lora=REPO)
    hub.push({name: (adapter / name).read_bytes() for name in (CONFIG, WEIGHTS)})
    expected = our_logits(source("llama"), lora=adapter)
    assert (our_logits(source("llama"), lora=REPO) == expected).all()
    hub.requests.clear()
    assert (our_logits(source("llama"), lora=REPO) == expected).all()
    assert (len(hub.downloads), hub.requests) == (2, [])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (
            {"intermediate_size": 64},
            r"'model.layers.0.mlp.down_proj' is 64 by 64, and the model's has shape \[64, 96\]",
        ),
        ({"num_hidden_layers": 3}, "it adapts 'model.layers.2.mlp.down_proj', which that model does not have"),
        ({"num_hidden_layers": 1}, "it is for every layer, but has nothing for 'model.layers.1.self_attn.q_proj"),
    ],
)
def test_an_adapter_of_another_model(source, tmp_path, other, cause):
    model = write_checkpoint(tmp_path / "other", CONFIGS["llama"] | other)
    adapter = write_adapter(tmp_path / "lora", model, base_model_name_or_path="some/other", target_modules=["q_proj"])
    with pytest.raises(OutriderError, match=f"does not fit .*{cause}.* It was trained on some/other"):
        plan_memory(ModelFiles(source("llama")), EngineOptions(lora=adapter))  # so before any download of weights


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type is 'IA3', but Outrider merges only LORA"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights is 'pissa'"),
        ({"init_lora_weights": []}, {}, "init_lora_weights is"),
        ({"alora_invocation_tokens": [1]}, {}, "activated LoRA"),
        ({"lora_bias": True}, {}, "lora_bias is True"),
        ({"lora_alpha": "16"}, {}, "lora_alpha is '16'"),
        ({"alpha_pattern": {"(": 1}}, {}, "must map regular expressions to numbers"),
        ({}, {f"{QUERY}.lora_B.weight": None}, "has no lora_B"),
        ({}, {f"{QUERY}.lora_B.weight": np.ones((64, 2))}, "are no pair of matrices"),
        ({}, {f"{QUERY}.lora_B.weight": np.full((128, 3), np.nan)}, "not finite"),
        ({}, {f"{QUERY}.lora_B.weight": np.ones((128, 3), np.int8)}, "has dtype I8"),
        ({}, {f"{QUERY}.lora_magnitude_vector": np.ones(5)}, "DoRA"),
        ({}, {"base_model.model.score.weight": np.ones((2, 64))}, "'score.weight', which that model does not read"),
        ({}, {"base_model.model.lm_head.weight": np.ones((61, 64))}, "An adapter that adds tokens"),
    ],
)
def test_what_is_not_read_is_refused_by_name(source, tmp_path, config, tensors, cause):
    change_tensors(write_adapter(tmp_path, source("llama"), **config), tensors)
    with pytest.raises(OutriderError, match=cause):
        our_logits(source("llama"), lora=tmp_path)


def test_files_that_are_no_adapter(source, tmp_path):
    weights = write_adapter(tmp_path, source("llama")) / WEIGHTS
    weights.write_bytes(weights.read_bytes()[:-9])

    def refusal(lora):
        with pytest.raises(OutriderError) as caught:
            our_logits(source("llama"), lora=lora)
        return str(caught.value)

    assert "is truncated" in refusal(tmp_path)
    assert "is a file" in refusal(weights.rename(tmp_path / "adapter_model.bin"))
    assert "adapter_model.bin, a pickle" in refusal(tmp_path)
    assert "does not exist" in refusal(tmp_path / "missing")
    assert "is not a PEFT adapter" in refusal(source("llama"))
