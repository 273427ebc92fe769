"""Each mistake gets an error that names its cause, and harms no other request."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from outrider import LLM, OutriderError, SamplingParams
from tests.support import TINY
from tests.support.random_model import write_random_model

PARAMS = SamplingParams(max_tokens=40, seed=1, ignore_eos=True, logprobs=0)
TENSOR = "model.layers.1.mlp.down_proj.weight"
HUGE = 10**5000  # too long for repr


@pytest.fixture(scope="module")
def llm():
    with LLM(TINY, threads=1, max_context=64) as llm:
        yield llm


@pytest.fixture
def folder(random_models, tmp_path):
    return shutil.copytree(random_models["llama"], tmp_path / "model")


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_a_folder_that_is_not_there(tmp_path):
    with pytest.raises(OutriderError, match="absent does not exist"):
        LLM(tmp_path / "absent")


def test_an_unknown_architecture(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with pytest.raises(OutriderError, match=r"architecture 'mamba'.*llama"):
        LLM(folder)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_truncated_weights(folder, kept_bytes):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(OutriderError, match=r"model\.safetensors.*truncated"):
        LLM(folder)


def test_a_missing_tensor(folder):
    edit_tensors(folder, lambda tensors: tensors.pop(TENSOR))
    with pytest.raises(OutriderError, match=f"{TENSOR}' is missing"):
        LLM(folder)


def test_a_misshapen_tensor(folder):
    edit_tensors(folder, lambda tensors: tensors.update({TENSOR: tensors[TENSOR].T.copy()}))
    with pytest.raises(OutriderError, match=rf"{TENSOR}.*\[150, 72\].*\[72, 150\]"):
        LLM(folder)


def test_a_model_with_no_tokenizer_refuses_text(folder):
    with LLM(folder, threads=1) as llm:
        for call in (
            lambda: llm.generate("Hi"),
            lambda: llm.generate([1], SamplingParams(stop=["a"])),
            lambda: llm.chat([{"role": "user", "content": "Hi"}]),
            lambda: llm.tokenize("Hi"),
            lambda: llm.detokenize([1]),
        ):
            with pytest.raises(OutriderError, match="no tokenizer"):
                call()


def test_a_model_with_no_template_refuses_chat(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    with LLM(folder, threads=1) as llm, pytest.raises(OutriderError, match="no chat template"):
        llm.chat([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(""), "prompt is empty"),
        (lambda llm: llm.generate([[]]), "prompt is empty"),
        (lambda llm: llm.stream([]), "prompt is empty"),
        (lambda llm: llm.logits([]), "prompt is empty"),
        (lambda llm: llm.generate(["a", ""]), r"prompts\[1\].*empty"),
        (lambda llm: llm.generate([1, 2048]), "2048, at index 1.*0 to 2047"),
        (lambda llm: llm.stream([-1]), "-1, at index 0"),
        (lambda llm: llm.logits([HUGE]), "out of range"),
        (lambda llm: llm.detokenize([2048]), "out of range"),
        (lambda llm: llm.generate([1, 2.0]), "item 1 is 2.0"),
        (lambda llm: llm.generate([1, True]), "item 1 is True"),
        (lambda llm: llm.generate([1, [HUGE]]), "item 1"),
        (lambda llm: llm.generate(None), "not NoneType"),
        (lambda llm: llm.generate(b"Hi"), "not bytes"),
        (lambda llm: llm.generate("\ud800"), "surrogate"),
        (lambda llm: llm.tokenize(5), "not int"),
        (lambda llm: llm.generate([1] * 65), "65 tokens.*context of 64.*max_context"),
        (lambda llm: llm.generate([1] * 64), "64 tokens.*no room"),
        (lambda llm: llm.logits([1] * 65), "65 tokens.*context of 64"),
        (lambda llm: llm.chat([{"role": "user", "content": "👋" * 20}]), "context of 64"),
        (lambda llm: llm.chat([]), "messages"),
        (lambda llm: llm.chat("Hi"), "messages"),
        (lambda llm: llm.chat([{"role": "usr", "content": "Hi"}]), "role"),
        (lambda llm: llm.stream("Hi", tools=[]), "need a conversation"),
        (lambda llm: llm.generate("Hi", {"max_tokens": 1}), "SamplingParams, not dict"),
        (lambda llm: llm.generate(["a", "b"], [PARAMS]), "2 prompts and 1 SamplingParams"),
        (lambda llm: llm.generate("Hi", SamplingParams(logit_bias={2048: 1})), "2048.*logit_bias|logit_bias.*2048"),
    ],
)
def test_a_bad_request(llm, call, cause):
    [expected] = llm.generate("import", PARAMS)
    bystander = llm.stream("import", PARAMS)
    next(bystander)
    with pytest.raises(OutriderError, match=cause):
        call(llm)
    assert list(bystander)[-1].result.logprobs == expected.logprobs


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [0, -1, 1.5, "5", True, -HUGE],
        "temperature": [-0.1, math.nan, math.inf, "hot", HUGE],
        "top_k": [-2, 0.5, 2**31],
        "top_p": [0, 7, math.nan],
        "min_p": [-0.1, 1.1],
        "seed": [2**64, 0.5, "1"],
        "stop": [[""], [1], 5, [HUGE]],
        "ignore_eos": ["no", 1],
        "presence_penalty": [math.inf],
        "frequency_penalty": [math.nan],
        "repetition_penalty": [0, -1],
        "logit_bias": [[1], {-1: 1}, {"a": 1}, {1: math.nan}, {1: math.inf}, {1: "2"}, {1: -HUGE}],
        "logprobs": [-1, True],
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sampling_option_out_of_range(name, values):
    for value in values:
        with pytest.raises(OutriderError, match=f"{name}.* must be"):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weights", "q3"),
        ("kv_cache_dtype", "bf16"),
        ("ssm_h_storage", "f16"),
        ("backend", "jax"),
        ("device", "tpu"),
        ("threads", 0),
        ("memory", "lots"),
        ("memory", "101%"),
        ("kv_tokens", 0),
        ("max_context", 1),
        ("max_context", 32769),
        ("max_seqs", 2.5),
        ("prefill_chunk", -1),
        ("speculate", "maybe"),
        ("prefix_cache", "no"),
        ("progress", "yes"),
    ],
)
def test_an_engine_option_out_of_range(name, value):
    with pytest.raises(OutriderError, match=f"{name}.*{value}"):
        LLM(TINY, **{name: value})


def test_a_misspelt_option_gets_a_guess():
    with pytest.raises(OutriderError, match=r"'temprature'.*Did you mean temperature"):
        SamplingParams(temprature=1)
    with pytest.raises(OutriderError, match=r"'gpu'.*weights, kv_cache_dtype"):
        LLM(TINY, gpu=True)


def test_an_unknown_kernel_set(monkeypatch):
    monkeypatch.setenv("OUTRIDER_ISA", "mmx")
    with pytest.raises(OutriderError, match=r"OUTRIDER_ISA.*mmx.*portable"):
        LLM(TINY)


@pytest.mark.kernels
@pytest.mark.parametrize("family", ["llama", "qwen35"])
@pytest.mark.parametrize(
    ("weights", "kv", "h"), [("f32", "f32", "f32"), ("bf16", "f16", "bf16"), ("q8", "q8", "f32"), ("q4", "f16", "bf16")]
)
def test_nan_logits_fail_that_request_alone(isa, tmp_path, family, weights, kv, h):
    poison = 77
    folder = write_random_model(tmp_path, family, tie_word_embeddings=False)
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][poison].fill(np.nan))
    params = SamplingParams(max_tokens=12, seed=1, ignore_eos=True, logprobs=0, logit_bias={poison: -np.inf})
    prompts = [[3], list(range(5, 40))]
    options = {"threads": 1, "max_seqs": 2, "max_context": 96, "kv_cache_dtype": kv, "ssm_h_storage": h}

    def outputs(llm):
        return [(result.token_ids, result.logprobs) for result in llm.generate(prompts, params)]

    with LLM(folder, weights=weights, **options) as llm:
        expected = outputs(llm)
    with LLM(folder, weights=weights, **options) as llm, ThreadPoolExecutor() as pool:
        with pytest.raises(OutriderError, match="not finite"):
            llm.generate([[poison] * 95] * 2, params)  # spoils every slot and block
        assert outputs(llm) == expected

        bystander = llm.stream(prompts[1], params)
        next(bystander)
        failures = [
            pool.submit(llm.generate, [*prompts[1], poison, 4], params),
            pool.submit(llm.generate, [3], SamplingParams(max_tokens=5, logit_bias={poison: 100})),
        ]
        assert outputs(llm) == expected
        assert list(bystander)[-1].result.logprobs == expected[1][1]
        for failure in failures:
            with pytest.raises(OutriderError, match="not finite"):
                failure.result()
