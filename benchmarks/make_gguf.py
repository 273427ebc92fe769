"""Write a Llama or dense Qwen3.5 checkpoint as a bf16 GGUF file, for llama.cpp to run and quantise.

Usage: python -m benchmarks.make_gguf FOLDER FILE. Needs torch, transformers and gguf.
It covers the benchmark models and the fixture: one safetensors file, byte-level BPE, no RoPE scaling.
"""

import re
import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

NAMES = {
    "embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output", "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
    "linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate", "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta", "linear_attn.conv1d": "ssm_conv1d", "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out", "linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias",
    "mtp.fc": "nextn.eh_proj", "mtp.pre_fc_norm_embedding": "nextn.enorm", "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}  # fmt: skip


def gguf_name(name: str, config: PreTrainedConfig) -> str:
    match = re.fullmatch(r"(?:model\.(?:language_model\.)?|mtp\.(?=layers))?(?:layers\.(\d+)\.)?(.+?)(\.weight)?", name)
    assert match, name
    layer, part, suffix = match.groups()
    block = config.num_hidden_layers if name.startswith("mtp.") else layer
    names = NAMES | {"post_attention_layernorm": "ffn_norm" if config.model_type == "llama" else "post_attention_norm"}
    return ("" if block is None else f"blk.{block}.") + names[part] + (suffix or "")


def llama_values(name: str, tensor: torch.Tensor, config: PreTrainedConfig) -> torch.Tensor:
    if "q_proj" in name or "k_proj" in name:  # GGUF rotates neighbours, not halves
        return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    return tensor


def qwen35_values(name: str, tensor: torch.Tensor, config: PreTrainedConfig) -> torch.Tensor:
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads

    def retile(rows: torch.Tensor) -> torch.Tensor:  # in GGUF, value head i reads key head i % keys
        return rows.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)

    if "linear_attn" not in name:
        return tensor + 1 if "norm" in name else tensor
    if "in_proj_qkv" in name or "conv1d" in name:
        first_value = 2 * keys * config.linear_key_head_dim
        return torch.cat([tensor[:first_value], retile(tensor[first_value:])]).squeeze(1)
    if "out_proj" in name:
        return retile(tensor.T).T
    if "A_log" in name:
        return -retile(tensor).exp()
    return tensor if "norm" in name else retile(tensor)


def add_shape(out: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    heads = getattr(config, "mtp_num_hidden_layers", 0)
    rope = config.rope_parameters
    out.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    out.add_block_count(config.num_hidden_layers + heads)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_key_length(config.head_dim)
    out.add_value_length(config.head_dim)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_rope_freq_base(rope["rope_theta"])
    out.add_rope_dimension_count(int(config.head_dim * rope.get("partial_rotary_factor", 1)))
    if config.model_type != "llama":
        out.add_rope_dimension_sections([*rope["mrope_section"], 0])
        out.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        out.add_ssm_state_size(config.linear_key_head_dim)
        out.add_ssm_group_count(config.linear_num_key_heads)
        out.add_ssm_time_step_rank(config.linear_num_value_heads)
        out.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        out.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        out.add_nextn_predict_layers(heads)


def add_tokenizer(out: gguf.GGUFWriter, folder: Path, rows: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    kinds = [gguf.TokenType.NORMAL] * len(tokenizer) + [gguf.TokenType.UNUSED] * (rows - len(tokenizer))
    for token_id, token in tokenizer.added_tokens_decoder.items():
        kinds[token_id] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm" if "<repo_name>" in tokenizer.get_added_vocab() else "qwen35")
    out.add_token_list([tokenizer.convert_ids_to_tokens(i) or f"[PAD{i}]" for i in range(rows)])
    out.add_token_types(kinds)
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.chat_template = tokenizer.chat_template
    special.add_to_gguf(out, quiet=True)


def main(folder: Path, file: Path) -> None:
    config = AutoConfig.from_pretrained(folder).get_text_config()
    is_llama = config.model_type == "llama"
    out = gguf.GGUFWriter(file, "llama" if is_llama else "qwen35")
    add_shape(out, config)
    add_tokenizer(out, folder, config.vocab_size)
    for name, stored in load_file(folder / "model.safetensors").items():
        tensor = (llama_values if is_llama else qwen35_values)(name, stored.float(), config).contiguous()
        if tensor.ndim == 1 or "conv1d" in name:
            out.add_tensor(gguf_name(name, config), tensor.numpy())
        else:
            halves = tensor.bfloat16().view(torch.uint8).numpy()
            out.add_tensor(gguf_name(name, config), halves, raw_dtype=gguf.GGMLQuantizationType.BF16)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
