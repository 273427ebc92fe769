"""Embedders and rerankers as GGUF files, against what llama.cpp's server gave for them."""

import json

import numpy as np
import pytest
from gguf import GGUFReader, GGUFValueType, GGUFWriter

from outrider import LLM
from outrider.errors import CheckpointError, RequestError
from outrider.loading.card import read_card
from outrider.models import open_checkpoint
from tests.models.pooling_oracle import ORACLE, QUERY, TEXTS

EXPECTED = json.loads((ORACLE / "llama-cpp.json").read_text())
SMALL = {"threads": 1, "memory": "1GiB"}


def results(llm, name, texts=TEXTS):
    return llm.rerank(QUERY, texts) if "reranker" in name else llm.embed(texts)


def rewritten(name, folder, changes=None, *, dropped=()):
    """A copy with other keys, where None is none, and without the tensors whose names start so. Axes of one go."""
    reader, file = GGUFReader(ORACLE / f"{name}.gguf"), folder / "model.gguf"
    writer = GGUFWriter(file, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        value = (changes or {}).get(key, lambda same: same)
        value = value(field.contents()) if callable(value) else value
        if value is not None and not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(
                key, value, field.types[0], field.types[-1] if field.types[0] == GGUFValueType.ARRAY else None
            )
    for tensor in reader.tensors:
        if not tensor.name.startswith(dropped):
            writer.add_tensor(tensor.name, tensor.data[0] if tensor.data.shape[:-1] == (1,) else tensor.data)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return file


@pytest.mark.parametrize("name", EXPECTED)
def test_tokens_and_results_are_llama_cpps(name):
    """It rounds activations to the file's type, and looks GELU up in 16 bits. It leaves a cross-encoder's logit raw."""
    expected = np.array(EXPECTED[name]["values"])
    expected = 1 / (1 + np.exp(-expected)) if name == "xlm-roberta-reranker" else expected
    with LLM(ORACLE / f"{name}.gguf", weights="f32", **SMALL) as llm:
        assert [llm.tokenize(text) for text in TEXTS] == EXPECTED[name]["token_ids"]
        np.testing.assert_allclose(results(llm, name), expected, rtol=0, atol=1e-2 if "q8_0" in name else 1e-3)
        with pytest.raises(RequestError, match="cannot write text"):
            llm.generate("a")
    card = read_card(open_checkpoint(ORACLE / f"{name}.gguf"))
    assert card.capabilities == (("rerank",) if "reranker" in name else ("embedding",))


def test_a_quantised_encoder_runs_as_stored_with_the_same_bits_in_any_batch(caplog):
    with caplog.at_level("INFO", "outrider"), LLM(ORACLE / "bert-q8_0.gguf", **SMALL) as llm:
        vectors = llm.embed(TEXTS)
        np.testing.assert_array_equal(vectors, np.concatenate([llm.embed(text) for text in TEXTS]))
    assert "stored Q8_0" in caplog.text
    assert (vectors * EXPECTED["bert-q8_0"]["values"]).sum(1).min() > 0.999


def test_a_cased_model_keeps_its_capitals(tmp_path):
    """This vocabulary has none, so a word with one is unknown."""
    with LLM(rewritten("bert", tmp_path, {"tokenizer.ggml.normalizer.lowercase": False}), **SMALL) as llm:
        assert llm.detokenize(llm.tokenize("the Program")) == "[CLS] the [UNK] [SEP]"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bert", {"tokenizer.ggml.normalizer.lowercase": None, "bert.pooling_type": None}),
        ("bert", {"tokenizer.ggml.token_type": lambda kinds: [1] * len(kinds)}),
        ("xlm-roberta-reranker", {"bert.classifier.output_labels": None, "tokenizer.ggml.add_bos_token": None}),
    ],
)
def test_files_as_older_converters_wrote_them(tmp_path, name, changes):
    with LLM(rewritten(name, tmp_path, changes), **SMALL) as old, LLM(ORACLE / f"{name}.gguf", **SMALL) as new:
        np.testing.assert_array_equal(results(old, name), results(new, name))


@pytest.mark.parametrize(
    ("name", "changes", "dropped", "error"),
    [
        ("xlm-roberta-reranker", {}, ("cls.weight", "cls.bias"), "without its pooler"),
        ("bert", {"bert.attention.causal": True}, (), "attention.causal is True"),
        ("bert", {"tokenizer.ggml.seperator_token_id": 9999}, (), "seperator_token_id is 9999"),
        ("nomic", {"nomic-bert.pooling_type": 4}, (), "pooling_type is 4"),
        ("nomic", {}, ("blk.1.ffn_gate",), "ffn_gate.weight' is missing"),
        ("xlm-roberta", {"tokenizer.ggml.precompiled_charsmap": lambda data: data[:9]}, (), "tokenizer .* damaged"),
    ],
)
def test_files_that_would_give_wrong_results_are_refused(tmp_path, name, changes, dropped, error):
    with pytest.raises(CheckpointError, match=error):
        LLM(rewritten(name, tmp_path, changes, dropped=dropped), **SMALL)
