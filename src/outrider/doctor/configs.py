"""A small config of each family. No size is a multiple of a SIMD vector unless it has to be."""

from typing import Any

Config = dict[str, Any]

_COMMON: Config = {
    "vocab_size": 203,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "eos_token_id": 2,
}
_HYBRID: Config = {
    **_COMMON,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 38,
    "mtp_num_hidden_layers": 1,
    "tie_word_embeddings": True,
}
_EXPERTS: Config = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 70}
_MOE = _EXPERTS | {"shared_expert_intermediate_size": 41}
_KDA: Config = {
    "kda_layers": [1, 3],
    "full_attn_layers": [2],
    "num_heads": 2,
    "head_dim": 38,
    "short_conv_kernel_size": 4,
}
_KIMI: Config = {
    **_COMMON,
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "linear_attn_config": _KDA,
    "kv_lora_rank": 42,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 10,
    "v_head_dim": 22,
    "first_k_dense_replace": 1,
    "num_experts": 6,
    "num_experts_per_token": 3,
    "num_shared_experts": 1,
    "moe_intermediate_size": 70,
    "routed_scaling_factor": 1.5,
}
_LONGROPE: Config = {
    "original_max_position_embeddings": 512,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 8.0]},
}
_GLM: Config = {
    "q_lora_rank": 27,
    "kv_lora_rank": 42,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 10,
    "v_head_dim": 22,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 70,
    "num_nextn_predict_layers": 1,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_WINDOWED: Config = {**_COMMON, "num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL], "sliding_window": 13}
_GEMMA4: Config = {
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 40,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": 203,
    "final_logit_softcapping": 5.0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 35,
}
_NEMOTRON: Config = {
    "hybrid_override_pattern": "M*E",
    "mamba_num_heads": 4,
    "mamba_head_dim": 38,
    "ssm_state_size": 20,
    "n_groups": 2,
    "n_routed_experts": 6,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 70,
    "moe_shared_expert_intermediate_size": 41,
    "moe_latent_size": 37,
    "num_nextn_predict_layers": 1,
}
_GRANITE: Config = {
    "num_hidden_layers": 2,
    "layer_types": ["attention", "mamba"],
    "mamba_n_heads": 4,
    "mamba_d_state": 20,
    "num_local_experts": 3,
    "shared_intermediate_size": 41,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
}
_QWEN4: Config = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "partial_rotary_factor": 0.25,
    "hc_count": 2,
    "hc_lowrank": 11,
    "indexer_n_heads": 2,
    "indexer_head_dim": 10,
    "indexer_budget": 12,
    "indexer_compress_ratio": 3,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
}
_INKLING: Config = {
    "layer_types": ["hybrid", "hybrid_sliding"],
    "n_layers_per_attn_res_block": 1,
    "loop_config": {"core_start": 1, "core_end": 2, "num_passes": 2, "gate_rank": 9},
    "unpadded_vocab_size": 203,
    "vocab_size": 208,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 10,
    "d_rel": 5,
    "rel_extent": 40,
    "log_scaling_n_floor": 20,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "route_scale": 1.5,
}
CONFIGS: dict[str, Config] = {
    "llama": {**_COMMON, "model_type": "llama", "num_hidden_layers": 2},
    "qwen35": {**_HYBRID, "model_type": "qwen3_5_text"},
    "qwen2": {**_COMMON, "model_type": "qwen2", "num_hidden_layers": 2},
    "qwen3": {**_COMMON, "model_type": "qwen3", "num_hidden_layers": 2},
    "qwen3_moe": {**_COMMON, **_EXPERTS, "model_type": "qwen3_moe", "num_hidden_layers": 2},
    "ministral3": {**_COMMON, "model_type": "ministral3", "num_hidden_layers": 2, "sliding_window": 13},
    "phi3": {**_COMMON, **_LONGROPE, "model_type": "phi3", "num_hidden_layers": 2, "partial_rotary_factor": 0.25},
    "smollm3": {**_COMMON, "model_type": "smollm3", "num_hidden_layers": 2, "no_rope_layers": [0, 1]},
    "glm4_moe_lite": {**_COMMON, **_GLM, "model_type": "glm4_moe_lite", "num_hidden_layers": 2},
    "gemma3": {**_WINDOWED, "model_type": "gemma3_text", "tie_word_embeddings": False},  # tied, it only repeats
    "gemma4": {**_WINDOWED, **_GEMMA4, "model_type": "gemma4_text"},
    "gpt_oss": {**_WINDOWED, "model_type": "gpt_oss", "num_local_experts": 5, "num_experts_per_tok": 2},
    "lfm3": {**_WINDOWED, "model_type": "lfm3", "num_hidden_layers": 3, "layer_types": [_SLIDING, _FULL, "conv"]},
    "muse_glimmer": {**_WINDOWED, "model_type": "muse_glimmer_text", "output_multiplier": 1.0},
    "nemotron_h": {**_COMMON, **_NEMOTRON, "model_type": "nemotron_h"},
    "granite": {**_COMMON, **_GRANITE, "model_type": "granitemoehybrid"},
    "qwen4": {**_HYBRID, **_MOE, **_QWEN4, "model_type": "qwen4_exp_text"},
    "inkling": {**_WINDOWED, **_INKLING, "model_type": "inkling2_loop_text"},
    "qwen35_moe": {**_HYBRID, **_MOE, "model_type": "qwen3_5_moe_text"},
    "qwen3_next": {**_HYBRID, **_MOE, "model_type": "qwen3_next"},
    "kimi_linear": {**_KIMI, "model_type": "kimi_linear"},
    "kimi_k3": {
        **_KIMI,
        "model_type": "kimi_k3",
        "linear_attn_config": _KDA | {"gate_lower_bound": -0.5, "use_full_rank_gate": True},
        "hidden_act": "situ",
        "activation_situ_beta": 2.0,
        "activation_situ_linear_beta": 3.0,
        "attn_res_block_size": 2,
        "q_lora_rank": 27,
        "mla_use_output_gate": True,
        "routed_expert_hidden_size": 37,
        "latent_moe_use_norm": True,
    },
}
KERNEL_FAMILIES = ("llama", "qwen35", "kimi_k3")  # between them, they use every kernel
