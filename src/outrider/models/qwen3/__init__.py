"""Qwen3's dense models."""

from outrider.checkpoints import TextDefaults
from outrider.models.family import Family, ModelType
from outrider.models.qwen3 import gguf, model

FAMILY = Family(
    model_types={"qwen3": ModelType(model.build, TextDefaults(tokenizer_class="Qwen2Tokenizer"))},
    gguf_architectures={"qwen3": gguf.map_qwen3},
)
