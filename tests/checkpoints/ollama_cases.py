"""The checkpoints that Ollama's converter was run on, rewritten from seeds. `ollama_oracle` stores what it made."""

import json
import re

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.checkpoints.gguf_cases import CONFIGS, write_checkpoint
from tests.support import FIXTURES

STORE = FIXTURES / "ollama"
PARAMETERS = {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5, "repeat_penalty": 1.1}

_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_HYBRID = _SMALL | {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "partial_rotary_factor": 0.5,
}
_MOE = _HYBRID | {"num_experts": 3, "shared_expert_intermediate_size": 32}
_ROPE = {"rope_parameters": CONFIGS["qwen35"]["rope_parameters"] | {"mrope_interleaved": True}}
_VISION = {
    "vision_config": {"depth": 1, "hidden_size": 4, "num_heads": 1, "in_channels": 3, "patch_size": 2},
    "image_token_id": 50,
    "vision_start_token_id": 51,
    "vision_end_token_id": 52,
}
_TOWER = {"patch_embed.proj.weight": (4, 3, 2, 2, 2), "blocks.0.attn.qkv.weight": (12, 4), "merger.norm.bias": (4,)}
_CASES = {
    "llama": ("LlamaForCausalLM", CONFIGS["llama-llama3"] | _SMALL | {"head_dim": 16}),
    "qwen2": ("Qwen2ForCausalLM", CONFIGS["qwen2"] | _SMALL),
    "qwen35": ("Qwen3_5ForConditionalGeneration", CONFIGS["qwen35"] | _HYBRID | _ROPE | _VISION),
    "qwen35-moe": ("Qwen3_5MoeForConditionalGeneration", CONFIGS["qwen35-moe"] | _MOE | _ROPE | _VISION),
    "qwen36-moe": ("Qwen3_5MoeForConditionalGeneration", CONFIGS["qwen35-moe"] | _MOE | _ROPE),
    "qwen3-next": ("Qwen3NextForCausalLM", CONFIGS["qwen3-next"] | _MOE | {"norm_topk_prob": True}),
}
_JOINED_EXPERTS = {"qwen35-moe": ("model.",), "qwen36-moe": ("model.", "mtp.")}
# A model's tag is the version of Ollama that converted it. Qwen3-Next's architecture has had two names.
MODELS = [*(f"{case}:0.24.0" for case in _CASES), "qwen3-next:0.15.6"]


def write_source(folder, model):
    """A checkpoint whose matrices lose nothing in f16, which is what Ollama stores."""
    architecture, config = _CASES[model.partition(":")[0]]
    file = write_checkpoint(folder, config | {"architectures": [architecture]}) / "model.safetensors"
    save_file({name: t.astype(np.float16).astype(np.float32) for name, t in load_file(file).items()}, file)
    return folder


def complete_as_published(folder, model):
    """Adds what Ollama's converter reads but our tests do not: a tokenizer, a vision tower, and joined experts."""
    case, file = model.partition(":")[0], folder / "model.safetensors"
    tensors = load_file(file)
    if "vision_config" in _CASES[case][1]:
        tensors |= {f"model.visual.{name}": np.ones(shape, np.float32) for name, shape in _TOWER.items()}
    for first in sorted(tensors):
        if (match := re.fullmatch(r"(.*experts\.)0\.up_proj\.weight", first)) and first.startswith(
            _JOINED_EXPERTS.get(case, ())
        ):
            gate, up, down = (
                np.stack([tensors.pop(f"{match[1]}{i}.{name}_proj.weight") for i in range(_MOE["num_experts"])])
                for name in ("gate", "up", "down")
            )
            tensors |= {f"{match[1]}gate_up_proj": np.concatenate([gate, up], 1), f"{match[1]}down_proj": down}
    save_file(tensors, file)
    added = [{"id": 3 + i, "content": f"<{name}>", "special": True} for i, name in enumerate(("end", "other"))]
    files = {
        "tokenizer.json": {"added_tokens": added, "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}},
        "tokenizer_config.json": {"eos_token": "<end>", "chat_template": "{{ messages[0].content }}"},
        "generation_config.json": {"eos_token_id": [3, 4]},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def manifest_of(model, store=STORE):
    return store.joinpath("manifests", "registry.ollama.ai", "library", *model.split(":"))


def blob_of(model, store=STORE):
    [layer] = [layer for layer in json.loads(manifest_of(model, store).read_text())["layers"] if is_model(layer)]
    return store / "blobs" / layer["digest"].replace(":", "-")


def is_model(layer):
    return layer["mediaType"] == "application/vnd.ollama.image.model"
