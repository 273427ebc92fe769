"""The files that Ollama's converter wrote are the same models as the same weights in llama.cpp's layout."""

from functools import cache

import gguf
import numpy as np
import pytest

from outrider import LLM, SamplingParams
from outrider.errors import CheckpointError
from outrider.models import open_checkpoint
from tests.checkpoints.gguf_cases import TOKENS, convert, our_logits, write_gguf
from tests.checkpoints.ollama_cases import MODELS, blob_of, write_source
from tests.checkpoints.test_gguf_models import assert_same_tensors, read_all

DENSE, MOE = "qwen35:0.24.0", "qwen35-moe:0.24.0"


@pytest.fixture(scope="module")
def llama_cpps(tmp_path_factory):
    """Gives the metadata and the tensors of a model in llama.cpp's layout."""
    return cache(lambda model: convert(write_source(tmp_path_factory.mktemp("source"), model)))


def ollamas(model):
    """The architecture's keys and the tensors of Ollama's file, for a test to change."""
    reader = gguf.GGUFReader(blob_of(model))
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith(("GGUF.", "tokenizer"))}
    tensors = {tensor.name: tensor.data.astype(np.float32) for tensor in reader.tensors if tensor.name[:2] != "v."}
    return {key: value for key, value in keys.items() if value != []}, tensors


@pytest.mark.parametrize("model", MODELS)
def test_logits_and_tensors_are_those_of_llama_cpps_layout(llama_cpps, tmp_path, model):
    other = write_gguf(tmp_path / "model.gguf", *llama_cpps(model))
    # The converters may round -exp(A_log) and RoPE's divisors differently.
    np.testing.assert_allclose(our_logits(blob_of(model)), our_logits(other), rtol=0, atol=1e-5)
    found, expected = read_all(blob_of(model)), read_all(other)
    assert found.keys() == expected.keys()
    assert ("mtp.fc.weight" in found) == model.startswith("qwen3")
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=3e-7, err_msg=name)


@pytest.mark.parametrize("model", [DENSE, MOE])
def test_quantised_they_give_the_same_tokens_and_drafts(llama_cpps, tmp_path, model):
    def run(name, keys, tensors):
        file = write_gguf(tmp_path / name, keys, tensors, "Q8_0")
        with LLM(file, threads=1, speculate="mtp", draft_tokens=2, max_context=256, memory="1GiB") as llm:
            [result] = llm.generate([TOKENS], SamplingParams(temperature=1, seed=0, max_tokens=150))
        return result.token_ids, result.stats.accepted_tokens

    tokens, num_accepted = run("ollama", *ollamas(model))
    assert (tokens, num_accepted) == run("llama.cpp", *llama_cpps(model))
    assert num_accepted > 0


def test_every_end_token_is_read():
    assert set(open_checkpoint(blob_of(DENSE)).generation_config["eos_token_id"]) == {3, 4}


def test_the_layers_kinds_need_no_interval(tmp_path):
    keys, tensors = ollamas(DENSE)
    file = write_gguf(tmp_path / "model.gguf", keys | {"qwen35.full_attention_interval": None}, tensors)
    assert_same_tensors(file, blob_of(DENSE))


def test_a_head_with_layers_of_its_own_beside_ollamas_keys(llama_cpps, tmp_path):
    """As newer versions write it, from a checkpoint in FP8 or from llama.cpp's file."""
    keys, tensors = llama_cpps(DENSE)
    added = {"source_quantization": "hf_fp8", "source_fp8_tensors": ["a"], "split.no": 0, "quantize.imatrix.file": "a"}
    changed = ollamas(DENSE)[0] | {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    changed |= {f"qwen35.{key}": value for key, value in added.items()}
    replaced = {"mtp.fc.weight": np.zeros((32, 64), np.float32)}
    file = write_gguf(tmp_path / "a", changed, tensors | replaced)
    assert_same_tensors(file, write_gguf(tmp_path / "b", keys, tensors))


def test_experts_weights_that_are_not_normalised(tmp_path):
    keys, tensors = ollamas(MOE)
    source = write_source(tmp_path / "source", MOE)
    config = source / "config.json"
    config.write_text(config.read_text().replace("{", '{"norm_topk_prob": false, ', 1))
    logits = our_logits(write_gguf(tmp_path / "model.gguf", keys | {"qwen35moe.norm_top_k_prob": False}, tensors))
    np.testing.assert_allclose(logits, our_logits(source), rtol=0, atol=1e-4)
    assert np.abs(logits - our_logits(blob_of(MOE))).max() > 0.01


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("qwen35.attention.head_count_kv", [0, 1]),
        ("qwen35.attention.head_count_kv", [0, 0, 0]),
        ("qwen35.attention.head_count_kv", [0, 1, 2]),
        ("qwen35.ssm.v_head_reordered", False),
        ("qwen35.attention.head_dim", 32),
        ("qwen35.attention.scale", 0.5),
        ("tokenizer.ggml.eos_token_ids", [1.5]),
    ],
)
def test_metadata_is_refused_by_its_key(tmp_path, key, value):
    keys, tensors = ollamas(DENSE)
    with pytest.raises(CheckpointError, match=key):
        open_checkpoint(write_gguf(tmp_path / "model.gguf", keys | {key: value}, tensors))


def test_a_heads_experts_must_all_be_there_and_of_one_type(tmp_path):
    keys, tensors = ollamas(MOE)
    name = "mtp.layers.0.mlp.experts.2.up_proj.weight"
    with pytest.raises(CheckpointError, match=f"'{name}' has another type"):
        open_checkpoint(write_gguf(tmp_path / "model.gguf", keys, tensors | {name: tensors[name][0]}, "Q8_0"))
    del tensors[name]
    with pytest.raises(CheckpointError, match=f"'{name}' is missing"):
        open_checkpoint(write_gguf(tmp_path / "model.gguf", keys, tensors))
