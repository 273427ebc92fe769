"""A quantised file runs as it is stored."""

import mmap

import gguf
import numpy as np
import pytest

from outrider import LLM, SamplingParams
from outrider.doctor.random_gguf import CODED, VOCAB, WIDTH, write_hybrid
from outrider.errors import BlobError
from outrider.loading import ModelFiles, plan_memory
from outrider.options import EngineOptions
from tests.support.stepping import Job, open_service, output_of, run_jobs

pytestmark = pytest.mark.kernels

PROMPT = np.random.default_rng(0).integers(0, VOCAB, 40).tolist()
SMALL = {"threads": 1, "memory": "1GiB", "max_context": 128}


@pytest.fixture(scope="module", params=[None, CODED], ids=["integers", "coded"])
def quantised(tmp_path_factory, request):
    return write_hybrid(tmp_path_factory.mktemp("stored") / "mixed.gguf", types=request.param)


def weights_item(model, **options):
    return plan_memory(ModelFiles(model), EngineOptions(**SMALL | options)).items[0]


def test_logits_are_those_of_the_dequantised_file(isa, quantised):
    with LLM(quantised, **SMALL) as stored, LLM(quantised, weights="f32", **SMALL) as wide:
        logits, expected = stored.logits(PROMPT), wide.logits(PROMPT)
    assert np.linalg.norm(logits - expected) < 0.05 * np.linalg.norm(expected)


def test_every_matrix_with_a_kernel_keeps_its_type(quantised):
    places = plan_memory(ModelFiles(quantised), EngineOptions(**SMALL)).target.layout.weights
    formats = {weight.name: place.format.name for weight, place in places.items() if place.format}
    in_file = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(quantised).tensors}
    for part in ("gate", "up", "down"):
        assert formats[f"mtp.layers.0.mlp.experts.{{}}.{part}_proj.weight"] == in_file[f"blk.2.ffn_{part}_exps.weight"]
    assert "Q8" not in formats.values()
    assert sum(place.input_order is not None for place in places.values()) == 1


def test_the_plan_names_the_types_and_takes_about_the_files_size(quantised):
    item = weights_item(quantised)
    assert item.detail.startswith("stored ")
    tensors = gguf.GGUFReader(quantised).tensors
    types = {tensor.tensor_type.name for tensor in tensors}
    assert set(item.detail.removeprefix("stored ").split(",")[0].split(" + ")) == types
    padding = 4 * WIDTH * (3 * 29 + 3 * 31 + 28) + 2 * WIDTH * 28  # narrow float matrices are padded to 32 rows
    assert 1 <= (item.bytes - padding) / sum(tensor.n_bytes for tensor in tensors) < 1.03
    with open_service(quantised) as service:
        assert f"{item.detail.split(',')[0]} weights" in service.summary


def test_other_types_are_widened_with_one_notice(tmp_path, caplog):
    file = write_hybrid(tmp_path / "ternary.gguf", types={"attn_q": "TQ2_0"})
    with LLM(file, **SMALL) as stored:
        logits = stored.logits(PROMPT)
    [notice] = caplog.messages
    assert "2 tensors of type TQ2_0" in notice
    with LLM(file, weights="f32", **SMALL) as wide:
        expected = wide.logits(PROMPT)
    assert np.linalg.norm(logits - expected) < 0.05 * np.linalg.norm(expected)


def test_a_format_that_is_asked_for_requantises(quantised, tmp_path):
    plain = write_hybrid(tmp_path / "plain.gguf", is_quantised=False)
    assert weights_item(quantised, weights="q4") == weights_item(plain, weights="q4")
    assert weights_item(quantised, weights="q8") == weights_item(plain, weights="auto")


def test_whoever_brings_state_from_widened_weights_is_told_how_to_use_it(quantised, tmp_path, caplog):
    with LLM(quantised, weights="widened", cache_dir=tmp_path, **SMALL) as widened:
        blob = widened.export_prefix(PROMPT)
    assert "q8" in weights_item(quantised, weights="widened").detail
    assert not caplog.messages
    with LLM(quantised, cache_dir=tmp_path, **SMALL) as stored, pytest.raises(BlobError, match="weights=widened"):
        stored.import_prefix(blob)
    [notice] = caplog.messages
    assert "weights=widened" in notice
    with LLM(quantised, weights="widened", **SMALL) as widened:
        assert widened.import_prefix(blob) == len(PROMPT) - 1


def test_so_is_whoever_had_only_a_draft_model_widened(quantised, tmp_path, caplog):
    target = write_hybrid(tmp_path / "plain.gguf", is_quantised=False)
    options = SMALL | {"speculate": "draft", "draft_model": quantised, "cache_dir": tmp_path / "prefixes"}
    for weights in ("widened", "auto"):
        with LLM(target, weights=weights, **options) as llm:
            llm.export_prefix(PROMPT)
    [notice] = caplog.messages
    assert "weights=widened" in notice


def test_the_bytes_reserved_equal_the_plans(quantised, monkeypatch):
    reserved = []

    class Watched(mmap.mmap):
        def __init__(self, descriptor, size_bytes, **options):
            reserved.append(size_bytes)

    monkeypatch.setattr(mmap, "mmap", Watched)
    options = SMALL | {"prefix_cache": False, "draft_vocab": 100}
    with LLM(quantised, **options) as llm:
        llm.generate([1, 2], SamplingParams(max_tokens=2))  # the sampler reserves its row on first use
    assert sum(reserved) == plan_memory(ModelFiles(quantised), EngineOptions(**options)).total_bytes


@pytest.mark.parametrize(
    "options", [{"speculate": "mtp", "draft_vocab": 100}, {"speculate": "draft", "threads": 2, "prefill_chunk": 7}]
)
def test_drafters_batches_and_threads_change_no_bit(isa, quantised, options):
    jobs = [Job(PROMPT[:size], SamplingParams(max_tokens=12, seed=size, logprobs=2)) for size in (5, 40)]
    with open_service(quantised, speculate="off") as plain:
        expected = [output_of(*run_jobs(plain, [job])) for job in jobs]
    draft_model = quantised if options["speculate"] == "draft" else None
    with open_service(quantised, draft_tokens=3, draft_model=draft_model, **options) as service:
        results = run_jobs(service, jobs)
    assert list(map(output_of, results)) == expected
    assert all(result.stats.drafted_tokens for result in results)
