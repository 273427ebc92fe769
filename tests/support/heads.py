"""Writes a head's folder without the trainer, so that it also stands for what users have stored."""

import json

import numpy as np
from safetensors.numpy import save
from xxhash import xxh3_128_hexdigest

from outrider.circuit import Transform
from outrider.models import build_circuit, open_checkpoint

SETTINGS = {
    1: {
        "attention": {"heads": 2, "kv_heads": 1, "head_dim": 16, "eps": 1e-6, "bias": False},
        "rope_frequencies": [1.0, 0.1],
        "rope_gain": 1.0,
        "mlp_width": 40,
    },
    2: {"heads": 2, "head_dim": 16, "rope_frequencies": [1.0, 0.1], "mlp_width": 40},
}


def write_head(folder, model, vocabulary, tensors=None, shape=None, version=2):
    """By default its weights are random."""
    checkpoint = open_checkpoint(model)
    circuit = build_circuit(checkpoint)
    with checkpoint.open_tensors(circuit.aliases) as store:
        rows = [row * (circuit.vocab_size // 2) // 8 for row in range(1, 9)]
        embedding = store.read(circuit.embedding.name)[rows, :32]
        last_norm = [weight for weight in circuit.forward.weights if "norm" in weight.name][-1]
        norm = store.read(last_norm.name)[:256] + (last_norm.transform is Transform.ONE_PLUS)
    weights = save(tensors or _random_tensors({1: _shapes_1, 2: _shapes_2}[version](circuit.width)))
    config = {
        "format": "outrider-draft-head",
        "version": version,
        "target": {
            "name": "the-target",
            "width": circuit.width,
            "vocab_size": circuit.vocab_size,
            "norm_probe": norm.tolist(),
            "embedding_probe": embedding.ravel().tolist(),
        },
        "shape": shape or SETTINGS[version],
        "checksum": xxh3_128_hexdigest(weights),
        "vocabulary": list(vocabulary),
    }
    folder.mkdir()
    (folder / "head.safetensors").write_bytes(weights)
    (folder / "head.json").write_text(json.dumps(config))
    return folder


def _shapes_1(width):
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (64, width),
        "self_attn.k_proj": (16, width),
        "self_attn.v_proj": (16, width),
        "self_attn.o_proj": (width, 32),
        "self_attn.q_norm": (16,),
        "self_attn.k_norm": (16,),
        "mlp.gate_proj": (40, width),
        "mlp.up_proj": (40, width),
        "mlp.down_proj": (width, 40),
    }
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()} | {"fc": (width, 2 * width)}
    shapes |= dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), (width,))
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _shapes_2(width):
    attention = {f"{name}_proj": (32, width) for name in ("q", "k", "v", "gate")} | {"o_proj": (width, 32)}
    attention |= dict.fromkeys(("norm", "q_mix", "k_mix", "v_mix"), (width,)) | {"q_norm": (16,), "k_norm": (16,)}
    mlp = {"norm": (width,), "up_proj": (40, width), "down_proj": (width, 40)}
    shapes = {f"attention.{name}.weight": shape for name, shape in attention.items()} | {
        "fc.weight": (width, 2 * width)
    }
    shapes |= {f"mlp.{index}.{name}.weight": shape for index in (0, 1) for name, shape in mlp.items()}
    return shapes | {
        f"{norm}.{part}": (width,) for norm in ("token_norm", "hidden_norm", "norm") for part in ("weight", "bias")
    }


def _random_tensors(shapes):
    rng = np.random.default_rng(0)
    return {f"mtp.{name}": 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
