"""Small checkpoints with a vision tower and random weights, named as published, and the chats that they are asked."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks import make_gguf
from outrider import SamplingParams
from outrider.doctor.random_data import draw_weight
from outrider.engine import Outputs
from outrider.loading import ModelFiles
from outrider.service import GenerationRequest
from outrider.text import Conversation
from tests.support import FIXTURES
from tests.support.pictures import noise
from tests.support.random_model import CONFIGS as TEXT_CONFIGS
from tests.support.random_model import write_random_model

ORACLE = FIXTURES / "images"
WIDTH, ROW_STEP = 64, 5  # of every text model; the logits of each fifth row are stored

_SPECIAL = [
    *("<end>", "<turn>", "<image>", "<fake_token_around_image>", "<global-img>"),
    *("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|image|>", "<|image>", "<image|>"),
]
_IDS = {token: 256 + index for index, token in enumerate(_SPECIAL)}
_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
_TEXT = {
    "vocab_size": 288,
    "hidden_size": WIDTH,
    "intermediate_size": 33,
    "eos_token_id": _IDS["<end>"],
    "rms_norm_eps": 1e-6,
}
_SIZES = {"hidden_size": 24, "intermediate_size": 43, "patch_size": 4}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
_RAW = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}  # llama.cpp cannot read whole numbers here


def _qwen(family, architecture):
    rope = {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 2, 1], "mrope_interleaved": True}
    text = TEXT_CONFIGS[family] | _TEXT | {"rope_parameters": rope | {"rope_type": "default"}}
    return {
        "architectures": [architecture],
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": False,
        "text_config": text | {"tie_word_embeddings": False, "linear_conv_kernel_dim": 4},
        "vision_config": _SIZES
        | {"depth": 2, "num_heads": 2, "num_position_embeddings": 25, "out_hidden_size": WIDTH}
        | {"in_channels": 3, "spatial_merge_size": 2, "temporal_patch_size": 2},
        "image_token_id": _IDS["<|image_pad|>"],
    }


def _gemma(text, vision):
    ropes = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    }
    common = {"enable_moe_block": False, "sliding_window": 50, "vocab_size_per_layer_input": 288, "pad_token_id": 5}
    heads = {"num_key_value_heads": 2, "head_dim": 12, "position_embedding_size": 210}
    return {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "tie_word_embeddings": True,
        "text_config": TEXT_CONFIGS["gemma4"] | _TEXT | common | {"rope_parameters": ropes} | text,
        "vision_config": _SIZES | _LAYERS | heads | vision,
        "image_token_id": _IDS["<|image|>"],
    }


CONFIGS = {
    "smolvlm": {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "scale_factor": 2,
        "text_config": TEXT_CONFIGS["llama"] | _TEXT | {"num_attention_heads": 4, "pad_token_id": 5},
        "vision_config": _SIZES | _LAYERS | {"model_type": "idefics3", "image_size": 32, "layer_norm_eps": 1e-3},
        "image_token_id": _IDS["<image>"],
    },
    "qwen35": _qwen("qwen35", "Qwen3_5ForConditionalGeneration"),
    "qwen35-moe": _qwen("qwen35_moe", "Qwen3_5MoeForConditionalGeneration"),
    "gemma4-small": _gemma({"attention_k_eq_v": False, "pad_token_id": 0}, {"use_clipped_linears": True}),
    "gemma4-large": _gemma(
        {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_bidirectional_attention": "vision"},
        {"standardize": True},
    ),
}
CONFIGS["gemma4-unified"] = CONFIGS["gemma4-large"] | {
    "architectures": ["Gemma4UnifiedForConditionalGeneration"],
    "model_type": "gemma4_unified",
    "text_config": CONFIGS["gemma4-large"]["text_config"] | {"model_type": "gemma4_unified_text"},
    "vision_config": {
        "patch_size": 2,
        "pooling_kernel_size": 3,
        "mm_embed_dim": 24,
        "output_proj_dims": 24,
        "mm_posemb_size": 70,
    },
}
_QWEN_PROCESSOR = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 4096}}
PROCESSORS = {
    "idefics3": _COLOURS | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    "qwen3_5": _COLOURS | _QWEN_PROCESSOR,
    "qwen3_5_moe": _COLOURS | _QWEN_PROCESSOR,
    "gemma4": {"patch_size": 4, "max_soft_tokens": 70} | _RAW,
    # Its own processor needs torchvision. With these settings, Gemma 4's gives the same patches.
    "gemma4_unified": {"patch_size": 6, "pooling_kernel_size": 1, "max_soft_tokens": 70} | _RAW,
}
ONE_EACH = ("smolvlm", "qwen35", "gemma4-large")
PICTURES = [noise(90, 41), noise(37, 150, seed=1)]
SIZES = [(2, 2), (7, 300), (300, 7), (64, 64), (65, 33), (63, 31), (100, 101), (1000, 30), (333, 777), (12, 20)]
MMPROJ_TOKENS = 70  # the limit on an image
# The cases with an mmproj file, and llama.cpp's pictures: one that needs no resizing, and one that does.
# That one is wide: Pillow 13 resizes some tall pictures down their columns first, and so rounds otherwise.
MMPROJ = {
    "smolvlm": [noise(64, 32), noise(150, 70)],
    "qwen35": [noise(56, 80), noise(250, 130)],
    "gemma4-small": [noise(120, 84), noise(250, 130)],
    "gemma4-large": [noise(120, 84), noise(250, 130)],
    "gemma4-unified": [noise(60, 42), noise(250, 130)],
}


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


CHAT = [
    user("Look:", PICTURES[0], "What is it?"),
    {"role": "assistant", "content": "Noise."},
    user(PICTURES[1], "And this one, is it any different?"),
]


def write_checkpoint(folder, case, tower_seed=1):
    """Its weights lose nothing in f16, which is what Ollama stores."""
    config = CONFIGS[case]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[config["model_type"]]))
    files = ModelFiles(folder)
    tower, rng = files.find_tower(None).tower, np.random.default_rng(0)
    nested = "model.text_model." if case == "smolvlm" else "model.language_model."
    weights = {name: w for graph in files.circuit.graphs.values() for w in graph.weights for name in w.names}
    tensors = {
        nested + name[6:] if name.startswith("model.") else name: draw_weight(rng, w) for name, w in weights.items()
    }
    rng = np.random.default_rng(tower_seed)
    for weight in (*tower.encoder.weights, *tower.projector.weights):
        values = draw_weight(rng, weight)
        if weight.name.endswith(("_min", "_max")):  # bounds that clip a few values
            values = (2 + values) * (-1 if weight.name.endswith("_min") else 1)
        tensors[weight.name] = values.reshape(tower.stored_shapes.get(weight.name, weight.shape))
    save_file({n: t.astype(np.float16).astype(np.float32) for n, t in tensors.items()}, folder / "model.safetensors")
    write_tokenizer(folder, tower.processor.placeholder)
    return folder


def write_tokenizer(folder, placeholder):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet())[:-1], "~~"]  # a GGUF file must have a merge
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("~", "~")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([*_SPECIAL, *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<end>", "chat_template": _TEMPLATE.replace("IMAGE", placeholder)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_llama_gguf(folder):
    """A text model that the mmproj files are as wide as."""
    write_random_model(folder, "llama", **_TEXT, rope_theta=1e4)
    write_tokenizer(folder, "<image>")
    make_gguf.main(folder, folder / "model.gguf")
    return folder / "model.gguf"


def logits_of(service, messages):
    """A chat's token ids, and the logits of them all."""
    prompt = service.prompts.build(Conversation(messages))
    outputs = Outputs(logit_rows=len(prompt.token_ids))
    [generation] = service.submit(GenerationRequest([prompt], SamplingParams(seed=0), outputs=outputs))
    generation.result()
    return prompt.token_ids, generation.logits


def embeddings_of(service, picture):
    """What the text model's layers get for a picture."""
    [image] = service.vision.place(service.prompts.build(Conversation([user(picture)]))).images
    while image.embeddings.rows is None:
        image.embeddings.encode()
    return image.embeddings.rows * (WIDTH**0.5 if service.plan.circuit.family == "Gemma 4" else 1)
