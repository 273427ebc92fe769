"""Small pooling models with random weights, in the files that sentence-transformers saves."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from outrider.doctor.random_data import draw_weight
from outrider.models import open_checkpoint
from outrider.models.pooling import build_pooling_circuit
from tests.support.random_model import write_random_model

TEXTS = ["A cat sits on the mat.", "", " naïve café — 東京 🙂\n", "Why is the sky blue? " * 6, "x"]
_ENCODER = {"hidden_size": 48, "num_attention_heads": 3, "num_hidden_layers": 2, "intermediate_size": 136}
_ENCODER |= {"vocab_size": 270, "max_position_embeddings": 160, "id2label": {"0": "LABEL_0"}}
_CONFIGS = {
    "bert": {"model_type": "bert", "type_vocab_size": 2},
    "xlm-roberta": {"model_type": "xlm-roberta", "type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5},
    "nomic_bert": {"model_type": "nomic_bert", "type_vocab_size": 2},
}
_CLASSES = {"bert": "Bert", "xlm-roberta": "XLMRoberta", "nomic_bert": "NomicBert"}
_NORMS = ("LayerNorm.weight", "emb_ln.weight", "norm1.weight", "norm2.weight")
_SPECIAL = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>"]
# The special tokens around one text, and around two.
_FRAMES = {
    "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
    "xlm-roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "nomic_bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
    "qwen3": ("$A </s>", "$A $B </s>"),
}


def write_embedder(folder, kind="bert", *, config=None, **recipe):
    """`config` has changes to config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "qwen3":
        write_judge(folder, tie_word_embeddings=True, **config or {})
        tensors = load_file(folder / "model.safetensors")
        save_file(
            {name.removeprefix("model."): values for name, values in tensors.items()}, folder / "model.safetensors"
        )
    else:
        _write_encoder(folder, kind, "Model", prefix="", **config or {})
    return write_modules(folder, **recipe)


def write_modules(folder, *, pooling=None, normalise=True, dense=None, **settings):
    """`pooling` and `dense` are those modules' configs, and `settings` are the model's own, such as its prompts."""
    steps = ["Transformer", "Pooling", *["Dense"] * bool(dense), *["Normalize"] * normalise]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{step}" * bool(i), "type": f"sentence_transformers.models.{step}"}
        for i, step in enumerate(steps)
    ]
    config = json.loads((folder / "config.json").read_text())
    width = config.get("text_config", config)["hidden_size"]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, **(pooling or {})})
    if dense:
        write_json(folder / "2_Dense/config.json", dense)
        rng, shape = np.random.default_rng(0), (dense["out_features"], dense["in_features"])
        tensors = {"linear.weight": rng.standard_normal(shape, np.float32) / 8}
        tensors |= {"linear.bias": rng.standard_normal(shape[0], np.float32)} if dense["bias"] else {}
        save_file(tensors, folder / "2_Dense/model.safetensors")
    write_json(folder / "config_sentence_transformers.json", settings)
    return folder


def write_cross_encoder(folder, kind="bert", **changes):
    folder.mkdir(parents=True, exist_ok=True)
    _write_encoder(folder, kind, "ForSequenceClassification", prefix=kind.removeprefix("xlm-") + ".", **changes)
    return folder


def write_judge(folder, **changes):
    """A Qwen3 whose vocabulary has yes and no."""
    write_random_model(folder, "qwen3", vocab_size=270, architectures=["Qwen3ForCausalLM"], **changes)
    _write_tokenizer(folder, "qwen3")
    return folder


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def _write_encoder(folder, kind, head, prefix, **changes):
    write_json(folder / "config.json", _ENCODER | _CONFIGS[kind] | {"architectures": [_CLASSES[kind] + head]} | changes)
    _write_tokenizer(folder, kind)
    graphs, rng = build_pooling_circuit(open_checkpoint(folder)).graphs.values(), np.random.default_rng(0)
    tensors = {w.name: draw_weight(rng, w) + w.name.endswith(_NORMS) for graph in graphs for w in graph.weights}
    stored = {prefix * (not name.startswith("classifier")) + name: values for name, values in tensors.items()}
    save_file(stored, folder / "model.safetensors")


def _write_tokenizer(folder, kind):
    merges = [("y", "e"), ("ye", "s"), ("n", "o")]
    tokens = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(*_FRAMES[kind], [("<s>", 0), ("</s>", 2)])
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask", "token_type_ids"][: 2 + (kind == "bert")]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 150, "model_input_names": inputs}
    write_json(folder / "tokenizer_config.json", settings | {"pad_token": "<pad>", "eos_token": "</s>"})
