"""Small checkpoints with random weights and no tokenizer, written without torch.

They serve tests that compare Outrider with itself. No size is a multiple of a SIMD vector unless it has to be.
"""

import json
import math

import numpy as np
from safetensors.numpy import save_file

from outrider import load_circuit
from outrider.circuit import Weight

_COMMON = {
    "vocab_size": 203,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "eos_token_id": 2,
}
CONFIGS = {
    "llama": {**_COMMON, "model_type": "llama", "num_hidden_layers": 2},
    "qwen35": {
        **_COMMON,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 38,
        "mtp_num_hidden_layers": 1,
        "tie_word_embeddings": True,
    },
}


def write_random_model(folder, family, seed=0, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | changes))
    circuit = load_circuit(folder)
    ops = [value.op for entry in (circuit.forward, circuit.logits, circuit.draft) if entry for value in entry.values]
    shapes = {field.name: field.shape for op in ops for field in vars(op).values() if isinstance(field, Weight)}
    rng = np.random.default_rng(seed)
    save_file({name: _draw(rng, name, shape, family) for name, shape in shapes.items()}, folder / "model.safetensors")
    return folder


def _draw(rng, name, shape, family):
    values = rng.standard_normal(shape, np.float32)
    if len(shape) > 1:
        return values * np.float32(1.5 / math.sqrt(shape[-1]))
    scales_by_itself = "norm" in name and (family == "llama" or "linear_attn" in name)
    mean = -2 if name.endswith("A_log") else int(scales_by_itself)  # slow decays, so that old tokens still count
    return values * np.float32(0.3) + np.float32(mean)
