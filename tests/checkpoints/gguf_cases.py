"""The GGUF files that llama.cpp was run on, rewritten from seeds. `llama_cpp_oracle` stores what it gave."""

import json
import zlib

import numpy as np
from gguf import GGMLQuantizationType
from safetensors.numpy import save_file

from benchmarks import make_gguf
from outrider import LLM, load_circuit
from outrider.circuit import Transform
from tests.support import FIXTURES

ORACLE = FIXTURES / "llama-cpp"
TOKENS = [(index * index * 7 + index * 3) % 59 for index in range(40)]

# llama.cpp uses rms_norm_eps where the hybrids' own code has a fixed 1e-6.
_DENSE = {
    "vocab_size": 59,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-2,
    "rope_theta": 500.0,
}
_LLAMA = _DENSE | {"model_type": "llama"}
_HYBRID = _DENSE | {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]},
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_MOE = _EXPERTS | {"shared_expert_intermediate_size": 96}
_KDA = {"kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4}
_KIMI = _DENSE | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "linear_attn_config": _KDA,
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "mla_use_nope": True,
    "first_k_dense_replace": 1,
    "num_experts": 5,
    "num_experts_per_token": 2,
    "num_shared_experts": 2,
    "moe_intermediate_size": 32,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 1.5,
}
_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
_PHI3 = _DENSE | {"model_type": "phi3", "original_max_position_embeddings": 512}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5], "long_factor": [1.5, 2, 3, 5, 8, 9]}
_PHI4_MINI = _PHI3 | {"partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE, "max_position_embeddings": 2048}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_WINDOWED = _DENSE | {"head_dim": 32, "sliding_window": 9}
_LAYER_ROPES = {
    _SLIDING: {"rope_theta": 100.0},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
}
_GEMMA4 = _WINDOWED | {
    "model_type": "gemma4_text",
    "layer_types": [_SLIDING, _FULL],
    "global_head_dim": 64,
    "rope_parameters": _LAYER_ROPES,
    "final_logit_softcapping": 3.0,
}
_LFM = _DENSE | {"layer_types": ["conv", _FULL], "conv_L_cache": 3, "norm_eps": 1e-2}
_GRANITE = _DENSE | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_GRANITE_HYBRID = _GRANITE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 96,
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "mamba_n_groups": 1,
    "mamba_d_state": 16,
    "mamba_d_conv": 4,
}
_NEMOTRON = _DENSE | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*M",
    "head_dim": 32,
    "layer_norm_epsilon": 1e-2,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_latent_size": 96,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "moe_shared_expert_intermediate_size": 64,
}
_QWEN4 = {
    "model_type": "qwen4_exp_text",
    "partial_rotary_factor": 0.25,
    "output_gate_type": "sigmoid",
    "hc_count": 2,
    "hc_lowrank": 32,
    "eos_token_id": 10,
    "indexer_n_heads": 16,
    "indexer_head_dim": 32,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ngram_size": 3,
    "heads_per_ngram": 1,
    "ple_conv_kernel_size": 4,
    "ngram_hash": {"multipliers": [23703573157769, 20109073645365, 8052911324071], "sizes": [53, 59], "rows": 128},
}
_INKLING = _DENSE | {
    "model_type": "inkling2_loop_text",
    "unpadded_vocab_size": 59,
    "rms_norm_eps": 1e-6,  # which llama.cpp's message gates have fixed
    "num_hidden_layers": 4,
    "layer_types": ["hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid_sliding"],
    "n_layers_per_attn_res_block": 1,
    "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 32},
    "head_dim": 32,
    "swa_head_dim": 32,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 1,
    "sliding_window_size": 9,
    "d_rel": 4,
    "rel_extent": 20,
    "sconv_kernel_size": 4,
    "qk_l2_clip_threshold": 0.8,
    "rel_l2_clip_threshold": 0.8,
    "log_scaling_n_floor": 10,
    "log_scaling_alpha": 0.3,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "route_scale": 1.5,
    "mlp_gate_softcap": 1.0,
    "mlp_up_softcap": 2.0,
    "final_logit_softcapping": 3.0,
}
CONFIGS = {
    "llama": _LLAMA | {"head_dim": 32, "attention_bias": True, "mlp_bias": True},
    "llama-linear": _LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "tie_word_embeddings": True},
    "llama-llama3": _LLAMA
    | {"rope_scaling": _ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen2": _DENSE | {"model_type": "qwen2"},
    "qwen3-yarn": _DENSE | {"model_type": "qwen3", "head_dim": 32, "rope_scaling": _ORIGINAL | {"rope_type": "yarn"}},
    "qwen3-moe": _DENSE | _EXPERTS | {"model_type": "qwen3_moe", "head_dim": 32, "norm_topk_prob": True},
    "mistral3": {
        "model_type": "mistral3",
        "text_config": _DENSE | {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
    },
    "ministral3": _DENSE
    | {"model_type": "ministral3", "head_dim": 32, "max_position_embeddings": 2048, "tie_word_embeddings": True}
    | {
        "rope_parameters": _ORIGINAL
        | {"rope_type": "yarn", "original_max_position_embeddings": 512}
        | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.1}
    },
    "phi3": _PHI3 | {"sliding_window": 512},
    "phi3-short": _PHI4_MINI | {"tie_word_embeddings": True},
    "phi3-long": _PHI4_MINI | {"original_max_position_embeddings": 64},  # less than the context that is asked for
    "smollm3": _DENSE | {"model_type": "smollm3", "num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1]},
    "glm": _DENSE
    | {"model_type": "glm4_moe_lite", "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "num_nextn_predict_layers": 1}
    | {"q_lora_rank": 32, "kv_lora_rank": 96, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64}
    | {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 2}
    | {"first_k_dense_replace": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.5},
    "gemma3": _WINDOWED
    | {"model_type": "gemma3_text", "num_hidden_layers": 6, "query_pre_attn_scalar": 32}
    | {"rope_parameters": _LAYER_ROPES | {_FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}},
    "gemma4": _GEMMA4
    | {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}
    | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 59},
    "gemma4-moe": _GEMMA4
    | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gpt-oss": _WINDOWED
    | {"model_type": "gpt_oss", "num_local_experts": 5, "num_experts_per_tok": 2}
    | {"rope_parameters": _ORIGINAL | {"rope_type": "yarn", "rope_theta": 500.0, "truncate": True}},  # as llama.cpp
    "lfm2": _LFM | {"model_type": "lfm2", "block_auto_adjust_ff_dim": False},
    "lfm2-moe": _LFM | _EXPERTS | {"model_type": "lfm2_moe", "num_dense_layers": 1},
    "lfm3": _LFM
    | _WINDOWED
    | {"model_type": "lfm3", "num_hidden_layers": 3, "layer_types": ["conv", _FULL, _SLIDING]}
    | {"rope_parameters": _LAYER_ROPES},
    "muse": _WINDOWED
    | {"model_type": "muse_glimmer_text", "layer_types": [_SLIDING, _FULL]}
    | {"qk_scale_factor": 1.7, "output_multiplier": 1.3, "final_logit_softcapping": 3.0},
    "nemotron": _NEMOTRON | {"num_nextn_predict_layers": 1},
    "granite": _GRANITE | {"model_type": "granite"},
    "granite-hybrid": _GRANITE_HYBRID | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "granite-moe": _GRANITE_HYBRID | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32},
    "qwen4": _HYBRID | _MOE | _QWEN4,
    "inkling": _INKLING,
    "qwen35": _HYBRID | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen35-moe": _HYBRID | _MOE | {"model_type": "qwen3_5_moe_text"},
    "qwen3-next": _HYBRID | _MOE | {"model_type": "qwen3_next", "rope_parameters": None},
    "kimi-linear": _KIMI | {"model_type": "kimi_linear"},
    "kimi-k3": _KIMI
    | {
        "model_type": "kimi_k3",
        "linear_attn_config": _KDA | {"gate_lower_bound": -0.5, "use_full_rank_gate": True},
        "hidden_act": "situ",
        "activation_situ_beta": 2.0,
        "activation_situ_linear_beta": 3.0,
        "attn_res_block_size": 2,
        "q_lora_rank": 32,
        "mla_use_output_gate": True,
        "routed_expert_hidden_size": 96,
        "latent_moe_use_norm": True,
    },
}
# Wide enough for K-quants, which nothing in Python can write: the quantised file is stored.
WIDE = CONFIGS["qwen35"] | {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_value_heads": 8,
    "mtp_num_hidden_layers": 0,
}
WIDE_FILE = ORACLE / "wide-Q4_K_M.gguf"


def write_checkpoint(folder, config):
    """A tensor's values depend on its name and shape alone."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    circuit = load_circuit(folder)
    graphs = circuit.graphs.values()
    tensors = {name: draw(name, weight) for graph in graphs for weight in graph.weights for name in weight.names}
    save_file(tensors, folder / "model.safetensors")
    return folder


def draw(name, weight):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(weight.shape)
    if len(weight.shape) > 1:
        return (values / np.sqrt(weight.shape[-1])).astype(np.float32)
    scales = ("norm" in name or name.endswith(("scale", "scalar"))) and weight.transform is Transform.NONE
    mean = -2 if name.endswith("A_log") else int(scales)
    return (0.3 * values + mean).astype(np.float32)


def convert(folder):
    """The metadata and the tensors, for a test to change."""
    keys, tensors = make_gguf.convert(folder)
    return keys, dict(tensors)


def write_gguf(file, keys, tensors, kind="F32", **options):
    make_gguf.write(file, keys, tensors.items(), lambda name: GGMLQuantizationType[kind], **options)
    return file


def joined(tensors):
    """As converters store the matrices that have one input, when they are new or are told to."""
    tensors = dict(tensors)
    joins = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "attn_qkv": ("attn_q", "attn_k", "attn_v"),
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }
    for whole, parts in joins.items():
        for first in [name for name in tensors if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if all(name in tensors for name in names):
                axis = int(tensors[first].ndim == 3)
                tensors[first.replace(parts[0], whole)] = np.concatenate([tensors.pop(name) for name in names], axis)
    return tensors


def our_logits(model, tokens=TOKENS, **options):
    settings = {"weights": "f32", "kv_cache_dtype": "f32", "speculate": "off", "max_context": 512, "max_seqs": 1}
    with LLM(model, threads=1, memory="1GiB", progress=False, **settings | options) as llm:
        return llm.logits(tokens)


def relative_error(logits, expected):
    return float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
