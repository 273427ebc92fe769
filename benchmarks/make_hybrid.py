"""Write a hybrid checkpoint with random weights, MTP head included.

Usage: python -m benchmarks.make_hybrid FOLDER [hybrid|moe]. Needs torch and transformers.
`hybrid` has Qwen3.5-0.8B's shape. `moe` has 2.0B parameters: 8 layers of Qwen3.5-35B-A3B, with 64 experts each.
It costs what a real model of its shape costs per step; its text and its acceptance rates mean nothing.
The tokenizer is SmolLM2's, under the fixture's chat template.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TEMPLATE = Path(__file__).parents[1] / "tests/fixtures/qwen35-tiny/chat_template.jinja"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
SHAPES: dict[str, dict[str, Any]] = {
    "hybrid": {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "linear_num_value_heads": 16,
    },
    "moe": {
        "model_type": "qwen3_5_moe_text",
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "vocab_size": 49280,  # a fifth of the layers gets a fifth of the LM head
        "hidden_size": 2048,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}


def main(folder: Path, shape: str = "hybrid") -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    plain_tokens = slice(17, len(tokenizer))
    tokenizer.add_tokens(MARKERS)
    tokenizer.chat_template = TEMPLATE.read_text()
    tokenizer.model_max_length = 262144
    config = AutoConfig.for_model(
        **SHAPES[shape],
        dtype="bfloat16",
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        mtp_num_hidden_layers=1,
        max_position_embeddings=262144,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    )
    weights = {f"model.{name}": t for name, t in AutoModelForCausalLM.from_config(config).model.state_dict().items()}

    # Only ordinary tokens that the tokenizer knows can win, so output is text and never ends early.
    embedding = weights["model.embed_tokens.weight"]
    embedding *= 0.1
    embedding[plain_tokens] *= 10

    width = config.hidden_size
    for name, tensor in list(weights.items()):
        if name.startswith("model.layers.3."):
            weights[name.replace("model.layers.3.", "mtp.layers.0.")] = torch.randn_like(tensor) * 0.02
    weights["mtp.fc.weight"] = torch.randn(width, 2 * width) * 0.02
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        weights[f"mtp.{norm}.weight"] = torch.zeros(width)

    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_file({name: t.bfloat16() for name, t in weights.items()}, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or not set(sys.argv[2:]) <= set(SHAPES):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), *sys.argv[2:])
