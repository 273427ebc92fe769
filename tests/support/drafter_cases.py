"""Published drafters with random weights, rewritten from seeds. `drafter_oracles` stores what others made of them."""

import json

import numpy as np
from safetensors.numpy import save_file

from outrider import load_circuit
from outrider.checkpoints import Checkpoint
from outrider.models.drafters import attach_drafter
from tests.checkpoints import gguf_cases
from tests.support import FIXTURES

ORACLE = FIXTURES / "drafters"
VOCAB, DEPTH = 59, 5
TOKENS = [(index * index * 7 + index * 3) % VOCAB for index in range(80)]
ANCHORS = (1, 2, 9, 29, 31, 33, 46, 70)  # the positions of the newest token, after which the oracles drafted
OWN_TOKENS = [token for token in range(VOCAB) if token % 3 != 1]

_SLIDING, _FULL = "sliding_attention", "full_attention"
_LAYERS = {
    "model_type": "qwen3",
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}
_WINDOW = {"layer_types": [_SLIDING, _FULL], "use_sliding_window": True, "sliding_window": 13}
_BLOCK = {"block_size": DEPTH + 1, "mask_token_id": 57}
_DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
_SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 1.5, "final_logit_softcapping": 3.0}
_ASSISTANT = {
    "model_type": "gemma4_assistant",
    "architectures": ["Gemma4AssistantForCausalLM"],
    "backbone_hidden_size": 64,
    "text_config": gguf_cases.CONFIGS["gemma4"]
    | {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    | {"layer_types": [_SLIDING, _FULL], "num_kv_shared_layers": 2, "use_double_wide_mlp": False}
    | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
}


def z_lab(architecture, own, layers=_LAYERS):
    """A config as DFlash's makers write it."""
    return layers | {"architectures": [architecture], "num_target_layers": 3, "dflash_config": _BLOCK | own}


def speculators(kind, layers=_LAYERS, **own):
    names = {"dflash": "DFlashSpeculator", "dflash2": "DFlash2DraftModel", "dspark": "DSparkSpeculator"}
    common = {"draft_vocab_size": layers["vocab_size"], "aux_hidden_state_layer_ids": [0, 1]}
    frame = {"speculators_model_type": kind, "architectures": [names[kind]], "transformer_layer_config": layers}
    return frame | _BLOCK | common | own


def _dspark(**own):
    return speculators("dspark", **{"markov_rank": 8, "block_size": DEPTH, "sample_from_anchor": True} | own)


_WIDE_WINDOW = _LAYERS | _WINDOW | {"sliding_window": 90}  # speculators counts a window from the block's start
CASES = {  # by name: the target in `gguf_cases`, and the drafter's config
    "dflash": ("qwen35", z_lab("DFlashDraftModel", {"target_layer_ids": [1, 0, 2]}, _LAYERS | _WINDOW)),
    "dflash-defaults": ("qwen35", z_lab("DFlashDraftModel", {}, _LAYERS | {"attention_bias": True})),
    "dflash-own-tokens": ("llama", speculators("dflash", _WIDE_WINDOW, draft_vocab_size=len(OWN_TOKENS))),
    "dflash2": (
        "gemma4",
        z_lab("DFlash2DraftModel", _DFLASH2 | _SCALES | {"target_layer_ids": [0, 2]}, _LAYERS | _WINDOW)
        | {"is_causal": False},
    ),
    "dflash2-speculators": ("llama", speculators("dflash2", _WIDE_WINDOW, **_DFLASH2 | {"conv_kernel_size": 2})),
    "dspark": ("qwen35", _dspark(draft_vocab_size=len(OWN_TOKENS))),
    "dspark-gated": ("llama", _dspark(markov_head_type="gated")),
    "dspark-rnn": ("llama", _dspark(markov_head_type="rnn", block_size=DEPTH + 1, sample_from_anchor=False)),
    "assistant": ("gemma4", _ASSISTANT),
}
CONVERTED = ("dflash", "dflash2", "dspark", "assistant")  # llama.cpp's converter made GGUF files of these


def write_target(folder, family):
    return gguf_cases.write_checkpoint(folder, gguf_cases.CONFIGS[family])


def write_drafter(folder, target, config):
    """Its weights are exact in 16 bits."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    circuit = attach_drafter(Checkpoint(str(folder), folder, config, {}), None, load_circuit(target))
    tensors = {
        weight.name.removeprefix("mtp.").replace("codebook.weight", "codebook"): gguf_cases.draw(weight.name, weight)
        for weight in circuit.draft_weights
    }
    tensors = {name: (values * (4 if "codebook" in name else 1)).astype(np.float16) for name, values in tensors.items()}
    if config.get("draft_vocab_size") == len(OWN_TOKENS):
        tensors["d2t"] = np.array(OWN_TOKENS) - np.arange(len(OWN_TOKENS))
        tensors["t2d"] = np.isin(np.arange(VOCAB), OWN_TOKENS)
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_case(folder, name):
    """The target's folder and the drafter's."""
    family, config = CASES[name]
    target = write_target(folder / family, family)
    return target, write_drafter(folder / name, target, config)
