"""The encoders' GGUF mappings."""

from collections.abc import Iterator
from typing import Any

from outrider.checkpoints import Metadata, Views
from outrider.errors import CheckpointError
from outrider.models.layers.gguf import GGUF_POOLING, RANK, read_pooling_type

_BERT_LAYER = {
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_BERT_ATTENTION = {"query": "attn_q", "key": "attn_k", "value": "attn_v"}
_NOMIC_MATRICES = {
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
}
_NOMIC_NORMS = {"norm1": "attn_output_norm", "norm2": "layer_output_norm"}


def map_bert(meta: Metadata, views: Views) -> dict[str, Any]:
    """XLM-RoBERTa too: the converter drops its unused positions, which leaves a BERT."""
    config = _map_encoder(meta, views, "embeddings.LayerNorm")
    views.rename("embeddings.", "", {"position_embeddings": "position_embd"})
    for layer, block in _layers(meta, "encoder.layer"):
        _rename_with_biases(views, layer, block, _BERT_LAYER)
        _rename_with_biases(views, f"{layer}attention.self.", block, _BERT_ATTENTION)
    if views.is_stored("cls.output.weight") or config[GGUF_POOLING] == RANK:
        _add_classifier(meta, views, config["hidden_size"])
        config |= {GGUF_POOLING: RANK, "num_labels": 1}
    return config | {"model_type": "bert"}


def map_nomic_bert(meta: Metadata, views: Views) -> dict[str, Any]:
    config = _map_encoder(meta, views, "emb_ln")
    if config[GGUF_POOLING] == RANK:
        raise meta.bad("pooling_type", "that of a model that embeds")
    for layer, block in _layers(meta, "encoder.layers"):
        views.rename(layer, block, _NOMIC_MATRICES)
        _rename_with_biases(views, layer, block, _NOMIC_NORMS)
    return config | {"model_type": "nomic_bert", "rope_theta": meta.number("rope.freq_base", 10_000.0)}


def _map_encoder(meta: Metadata, views: Views, first_norm: str) -> dict[str, Any]:
    width, heads = meta.count("embedding_length"), meta.count("attention.head_count", most=4096)
    if meta.flag("attention.causal", True):
        raise meta.bad("attention.causal", "false in an encoder")
    meta.require("attention.head_count_kv", heads)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        meta.require(key, width // heads)
    # Ollama's server normalises whatever its converter says, as llama.cpp's does. Any config may name labels.
    meta.ignore("normalize_embeddings", "classifier.output_labels")
    views.rename("embeddings.", "", {"word_embeddings": "token_embd"})
    _rename_with_biases(views, "", "", {first_norm: "token_embd_norm"})
    types = views.take("token_types.weight")
    num_types = types.shape[0] if len(types.shape) > 1 else 1  # an axis of one may be dropped
    views["embeddings.token_type_embeddings.weight"] = types.reshape(num_types, width)
    return {
        "vocab_size": meta.count("vocab_size", views.take("token_embd.weight").shape[0]),
        "type_vocab_size": num_types,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_hidden_layers": meta.count("block_count", most=1024),
        "intermediate_size": meta.count("feed_forward_length"),
        "max_position_embeddings": meta.count("context_length"),
        "layer_norm_eps": meta.number("attention.layer_norm_epsilon"),
        GGUF_POOLING: read_pooling_type(meta) or "mean",
    }


def _add_classifier(meta: Metadata, views: Views, width: int) -> None:
    if not views.is_stored("cls.weight"):
        raise CheckpointError(
            f"{meta.model} is a reranker without its pooler, which llama.cpp's converter drops from a BERT, so its "
            "scores would be wrong. Use the model's safetensors."
        )
    _rename_with_biases(views, "", "", {"pooler.dense": "cls"})
    views["classifier.weight"] = views.take("cls.output.weight").reshape(1, width)
    views["classifier.bias"] = views.take("cls.output.bias")


def _layers(meta: Metadata, module: str) -> Iterator[tuple[str, str]]:
    return ((f"{module}.{index}.", f"blk.{index}.") for index in range(meta.count("block_count", most=1024)))


def _rename_with_biases(views: Views, prefix: str, stored_prefix: str, names: dict[str, str]) -> None:
    for suffix in (".weight", ".bias"):
        views.rename(prefix, stored_prefix, names, suffix)
