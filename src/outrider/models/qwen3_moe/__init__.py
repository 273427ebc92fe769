"""Qwen3's models with experts, such as Qwen3-30B-A3B and Qwen3-Coder."""

from outrider.checkpoints import TextDefaults
from outrider.models.family import Family, ModelType
from outrider.models.qwen3_moe import gguf, model

FAMILY = Family(
    model_types={"qwen3_moe": ModelType(model.build, TextDefaults(tokenizer_class="Qwen2Tokenizer"))},
    gguf_architectures={"qwen3moe": gguf.map_qwen3_moe},
)
