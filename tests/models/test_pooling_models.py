"""Embeddings and scores against transformers. scripts/check-embeddings does the same with sentence-transformers."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from outrider import LLM
from outrider.errors import CheckpointError
from tests.support.pooling_models import TEXTS, write_cross_encoder, write_embedder, write_judge

QUERY = "How many people live in Berlin?"
PASSAGES = ["Berlin has 3.5 million registered inhabitants.", "Berlin is known for its museums.", *TEXTS[::2]]
POOLS = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: np.average(rows, 0, 1 + np.arange(len(rows))),
    "lasttoken": lambda rows: rows[-1],
}


@torch.no_grad()
def outputs(auto_class, model, inputs, most_tokens):
    """The first output of transformers for each tuple of texts, run alone."""
    tokenizer, network = AutoTokenizer.from_pretrained(model), auto_class.from_pretrained(model, dtype=torch.float32)
    how = {"truncation": True, "max_length": most_tokens, "return_tensors": "pt"}
    return [network(**tokenizer(*([text] for text in texts), **how))[0][0].numpy() for texts in inputs]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("kind", "modes"),
    [
        ("bert", [*POOLS]),
        ("bert", ["cls"]),
        ("xlm-roberta", ["mean"]),
        ("nomic_bert", ["mean"]),
        ("nomic_bert", ["cls"]),
        ("qwen3", ["lasttoken"]),
        ("qwen3", [*POOLS]),
    ],
)
def test_embeddings_of_random_weights(tmp_path, kind, modes):
    model, texts = write_embedder(tmp_path, kind, pooling={"pooling_mode": modes}), [*TEXTS, "cut " * 50]
    rows = outputs(AutoModel, model, [(text,) for text in texts], 150)
    expected = unit(np.array([np.concatenate([POOLS[mode](own) for mode in modes]) for own in rows]))
    for backend in ("native", "torch"):
        with LLM(model, weights="f32", kv_cache_dtype="f32", threads=1, backend=backend) as llm:
            np.testing.assert_allclose(llm.embed(texts, truncate=True), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "activation", "bias"), [("cls", "activation.Tanh", True), ("mean", "linear.Identity", False)]
)
def test_a_dense_module_follows_the_pooling(tmp_path, mode, activation, bias):
    dense = {
        "in_features": 48,
        "out_features": 20,
        "bias": bias,
        "activation_function": f"torch.nn.modules.{activation}",
    }
    model = write_embedder(tmp_path, pooling={"pooling_mode": mode}, dense=dense)
    pooled = np.array([POOLS[mode](rows) for rows in outputs(AutoModel, model, [(text,) for text in TEXTS], 150)])
    tensors = load_file(file := model / "2_Dense/model.safetensors")
    expected = pooled @ tensors["linear.weight"].T + tensors.get("linear.bias", 0)
    with LLM(model, weights="f32", threads=1) as llm:
        np.testing.assert_allclose(llm.embed(TEXTS), unit(np.tanh(expected) if bias else expected), rtol=0, atol=1e-5)
    file.unlink()
    with pytest.raises(CheckpointError, match="weights of its Dense module"):
        LLM(model)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("query", [QUERY, "long " * 20, "longer " * 30])
def test_scores_of_random_weights(tmp_path, kind, query):
    model, documents = write_cross_encoder(tmp_path, kind), [*TEXTS, "z" * 90, "z" * 100, "z" * 300]
    logits = np.concatenate(outputs(AutoModelForSequenceClassification, model, [(query, d) for d in documents], 150))
    with LLM(model, weights="f32", threads=1) as llm:
        np.testing.assert_allclose(llm.rerank(query, documents, truncate=True), 1 / (1 + np.exp(-logits)), 0, 1e-5)


def test_a_decoder_scores_by_its_yes_and_no_logits(tmp_path):
    model = write_judge(tmp_path)
    prompts = [
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a '
        f"web search query, retrieve relevant passages that answer the query\n<Query>: {QUERY}\n<Document>: {text}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        for text in PASSAGES
    ]
    answers = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(["yes", "no"])
    logits = outputs(AutoModelForCausalLM, model, [(prompt,) for prompt in prompts], 512)
    expected = [torch.tensor(rows[-2, answers]).softmax(0)[0] for rows in logits]  # the tokenizer added an end token
    with LLM(model, weights="f32", kv_cache_dtype="f32", threads=1, max_context=512, memory="1GiB") as llm:
        np.testing.assert_allclose(llm.rerank(QUERY, PASSAGES), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "context"), [("sentence-transformers/all-MiniLM-L6-v2", 256), ("intfloat/e5-small-v2", 512)]
)
def test_published_embeddings(prose, model, context):
    texts = [*PASSAGES, "", "not", "provided,", prose[:4000]]
    expected = unit(np.array([rows.mean(0) for rows in outputs(AutoModel, model, [(t,) for t in texts], context)]))
    for weights, least in (("f32", 0.9999), ("auto", 0.999)):
        with LLM(model, weights=weights, threads=1) as llm:
            assert (llm.embed(texts, truncate=True) * expected).sum(1).min() >= least


def test_a_published_cross_encoder():
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = np.concatenate(outputs(AutoModelForSequenceClassification, model, [(QUERY, p) for p in PASSAGES], 512))
    for weights, error in (("f32", 1e-4), ("auto", 0.25)):  # its scores run from -11 to 9
        with LLM(model, weights=weights, threads=1) as llm:
            np.testing.assert_allclose(llm.rerank(QUERY, PASSAGES), expected, rtol=0, atol=error)
