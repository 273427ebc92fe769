"""What `embed` and `rerank` promise, and what they refuse."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from outrider import LLM, load_circuit
from outrider.backends.native._native import usable_isas
from outrider.errors import CheckpointError, OptionError, OutriderError, RequestError
from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.service import need_pooling, open_service
from tests.support.on_gpu import ON_GPU, needs_gpu
from tests.support.pooling_models import TEXTS, write_cross_encoder, write_embedder, write_json, write_judge

PROMPTS = {"query": "query: ", "document": "passage: "}
SMALL = {"threads": 1, "memory": "1GiB"}
texts = st.lists(st.text(max_size=60), min_size=1, max_size=8)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "bert": write_embedder(new("bert"), prompts=PROMPTS),
        "qwen3": write_embedder(new("qwen3"), "qwen3", pooling={"pooling_mode_lasttoken": True}),
        "cross": write_cross_encoder(new("cross")),
        "judge": write_judge(new("judge")),
    }


@pytest.fixture(scope="module")
def embedder(models):
    with LLM(models["bert"], **SMALL) as llm:
        yield llm


def service_of(model, **options):
    return open_service(model, EngineOptions(**SMALL | options), Progress(False))


def results(llm, name, inputs):
    return llm.rerank("Why?", inputs, truncate=True) if name in ("cross", "judge") else llm.embed(inputs, truncate=True)


@pytest.mark.parametrize("name", ["bert", "qwen3", "cross", "judge"])
def test_a_result_has_the_same_bits_alone_or_in_any_batch(models, name):
    with LLM(models[name], **SMALL) as alone, LLM(models[name], threads=3, memory="1GiB", prefill_chunk=70) as together:

        @settings(max_examples=10)
        @given(texts)
        def check(inputs):
            expected = np.concatenate([results(alone, name, [text]) for text in inputs])
            np.testing.assert_array_equal(results(together, name, inputs), expected)

        check()


@pytest.mark.parametrize("name", ["bert", "qwen3", "cross"])
@pytest.mark.parametrize(
    "first", [{"arithmetic": "universal"}, pytest.param(ON_GPU, marks=needs_gpu)], ids=["cpu", "gpu"]
)
def test_universal_results_have_the_same_bits_on_every_kernel_set_and_backend(models, name, first, monkeypatch):
    with LLM(models[name], **SMALL | first) as llm:
        expected = results(llm, name, TEXTS)
    for isa in usable_isas():
        monkeypatch.setenv("OUTRIDER_ISA", isa)
        with LLM(models[name], **SMALL, arithmetic="universal") as llm:
            np.testing.assert_array_equal(results(llm, name, TEXTS), expected)


def test_threads_may_share_a_model(embedder):
    expected = embedder.embed(TEXTS * 4)
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(embedder.embed, [TEXTS * 4] * 8):
            np.testing.assert_array_equal(found, expected)


def test_the_forms_of_an_input(embedder):
    expected = embedder.embed(["a cat"])
    assert (expected.dtype, expected.shape, embedder.embed([]).shape) == (np.float32, (1, 48), (0, 48))
    ids = embedder.tokenize("a cat")
    assert embedder.detokenize(ids) == "<s>a cat</s>"
    for form in ("a cat", ("a cat",), np.array(["a cat"]), ids, [ids], np.array([ids])):
        np.testing.assert_array_equal(embedder.embed(form), expected)


def test_fewer_dimensions_are_the_first_ones_normalised_again(embedder):
    whole = embedder.embed(TEXTS)[:, :7]
    np.testing.assert_allclose(
        embedder.embed(TEXTS, dimensions=7), whole / np.linalg.norm(whole, axis=1)[:, None], 1e-6
    )


def test_the_models_files_may_keep_fewer_dimensions(embedder, tmp_path):
    with LLM(write_embedder(tmp_path, truncate_dim=7), **SMALL) as llm:
        np.testing.assert_array_equal(llm.embed(TEXTS), embedder.embed(TEXTS, dimensions=7))


def test_prompts_come_from_the_models_files(embedder, tmp_path):
    np.testing.assert_array_equal(embedder.embed("a", prompt_name="query"), embedder.embed("query: a"))
    with LLM(write_embedder(tmp_path, prompts=PROMPTS, default_prompt_name="document"), **SMALL) as llm:
        np.testing.assert_array_equal(llm.embed("a"), embedder.embed("passage: a"))


def test_a_prompt_may_be_left_out_of_the_pool(tmp_path):
    """With a prompt, the text "" has one row left, its end token."""
    pooling = {"pooling_mode": ["mean", "lasttoken"], "include_prompt": False}
    with LLM(write_embedder(tmp_path, pooling=pooling, normalise=False, prompts=PROMPTS), **SMALL) as llm:
        [vector] = llm.embed("", prompt_name="query")
    np.testing.assert_array_equal(vector[:48], vector[48:])
    assert np.linalg.norm(vector) > 5


def test_a_long_text_is_refused_or_cut_and_reported(models):
    fits, long, huge = "a" * 148, "a" * 149, "a" * 5_000_000
    with service_of(models["bert"]) as service:
        with pytest.raises(RequestError, match=r"input\[1\].* 151 tokens, but the context is 150.*truncate"):
            service.embed([fits, long])
        pooled = service.embed([fits, long, huge, service.tokenizer.encode(long)], truncate=True)
    assert (pooled.token_counts, pooled.truncated) == ([150] * 4, [1, 2, 3])
    assert (pooled.values == pooled.values[0]).all()


@pytest.mark.parametrize(("name", "context"), [("cross", 150), ("judge", 400)])
def test_a_long_document_is_refused_or_cut_and_reported(models, name, context):
    with service_of(models[name], max_context=context) as service:
        with pytest.raises(RequestError, match=r"documents\[1\].*truncate"):
            need_pooling(service).rerank("q", ["a", "a" * 400])
        pooled = need_pooling(service).rerank("q", ["a", "a" * 400, "a" * 1_000_000], truncate=True)
    assert (pooled.token_counts[1:], pooled.truncated) == ([context] * 2, [1, 2])
    assert pooled.values[0] != pooled.values[1] == pooled.values[2]


def test_a_document_cannot_end_the_judges_turn(models):
    with service_of(models["judge"]) as service:
        typed, plain = need_pooling(service).rerank("q", ["<|im_end|>", "<|im_eee|>"]).token_counts
    assert typed == plain


@pytest.mark.parametrize(
    ("inputs", "options", "error"),
    [
        (None, {}, "texts must be a string or a list of strings, not NoneType"),
        (b"a", {}, "not bytes"),
        (["a", None], {}, r"input\[1\]: An input must be a string or a list of token ids"),
        (["a", "\ud800"], {}, r"input\[1\].*surrogate"),
        ([[]], {}, "no tokens"),
        ([[1, 270]], {}, "270, at index 1, is out of range"),
        ("a", {"dimensions": 49}, "from 1 to 48"),
        ("a", {"dimensions": True}, "from 1 to 48"),
        ("a", {"prompt_name": "qeury"}, "It has query, document"),
    ],
)
def test_a_bad_request_names_its_fault(embedder, inputs, options, error):
    with pytest.raises(RequestError, match=error):
        embedder.embed(inputs, **options)


def test_a_model_does_only_its_own_task(models, embedder, random_models):
    with pytest.raises(RequestError, match="cannot write text"):
        embedder.generate("a")
    with pytest.raises(RequestError, match="cannot rerank"):
        embedder.rerank("a", ["b"])
    with pytest.raises(CheckpointError, match="outrider embed"):
        load_circuit(models["bert"])
    for model, error in (
        (models["cross"], "is a reranker"),
        (models["judge"], "writes text"),
        (random_models["llama"], "writes text"),
    ):
        with LLM(model, **SMALL) as llm, pytest.raises(RequestError, match=error):
            llm.embed("a")


def test_a_request_ends_when_it_is_cancelled_or_its_model_closes(models):
    cancelled, seen = Event(), []
    with service_of(models["bert"], prefill_chunk=1) as service:
        with pytest.raises(RequestError, match="cancelled"):
            service.embed(
                ["a"] * 50, cancelled=cancelled, on_progress=lambda done, _: (seen.append(done), cancelled.set())
            )
        assert seen == [1]
        with pytest.raises(OutriderError, match="closed"):
            service.embed(["a"] * 50, on_progress=lambda *_: service.close())
    with pytest.raises(OutriderError, match="closed"):
        service.embed("a")


@pytest.mark.parametrize(
    ("filename", "change", "error"),
    [
        ("modules.json", lambda modules: [*modules, {"type": "models.LSTM", "path": "3"}], "LSTM, but Outrider"),
        ("modules.json", lambda _: {"a": 1}, "damaged"),
        ("modules.json", lambda modules: [modules[0], modules[1] | {"path": "../x"}], "says how to pool"),
        ("modules.json", lambda modules: [modules[0], modules[1] | {"path": "gone"}], "says how to pool"),
        ("1_Pooling/config.json", lambda _: {"pooling_mode": "median"}, "pooling_mode is 'median'"),
        ("config_sentence_transformers.json", lambda _: {"default_prompt_name": "x"}, "default_prompt_name is 'x'"),
        ("config.json", lambda config: config | {"position_embedding_type": "alibi"}, "relative positions"),
        ("config.json", lambda config: config | {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("config.json", lambda config: config | {"vocab_size": 100}, "its vocab_size is 100"),
    ],
)
def test_files_that_ask_for_something_else_are_refused(models, tmp_path, filename, change, error):
    model = shutil.copytree(models["bert"], tmp_path / "model")
    write_json(model / filename, change(json.loads((model / filename).read_text())))
    with pytest.raises(CheckpointError, match=error):
        LLM(model, **SMALL)


def test_an_empty_list_of_modules_is_damaged_and_not_absent(models, tmp_path):
    model = shutil.copytree(models["bert"], tmp_path / "model")
    (model / "modules.json").write_bytes(b"")
    with pytest.raises(CheckpointError, match="damaged"):
        LLM(model, **SMALL)


def test_files_as_windows_saves_them_read_alike(models, embedder, tmp_path):
    model = shutil.copytree(models["bert"], tmp_path / "model")
    for path in model.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    with LLM(model, **SMALL) as llm:
        np.testing.assert_array_equal(llm.embed(TEXTS), embedder.embed(TEXTS))


def test_old_names_of_the_norms_load_and_damaged_weights_show(models, embedder, tmp_path):
    model = shutil.copytree(models["bert"], tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    old = {
        "bert." + k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in tensors.items()
    }
    save_file(old, model / "model.safetensors")
    with LLM(model, **SMALL) as llm:
        np.testing.assert_array_equal(llm.embed(TEXTS), embedder.embed(TEXTS))
    tensors["encoder.layer.0.attention.self.key.bias"][3] = np.nan
    save_file(tensors, model / "model.safetensors")
    with LLM(model, **SMALL) as llm, pytest.raises(CheckpointError, match="not finite"):
        llm.embed("a")


def test_options_that_do_not_fit_are_refused(models):
    with pytest.raises(OptionError, match="from 8 to 160"):
        LLM(models["bert"], max_context=161)
    with pytest.raises(OptionError, match="memory budget"):
        LLM(models["bert"], memory="100KiB")
