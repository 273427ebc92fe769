"""Qwen2 and Qwen2.5."""

from outrider.checkpoints import TextDefaults
from outrider.models.family import Family, ModelType
from outrider.models.qwen2 import gguf, model

FAMILY = Family(
    model_types={"qwen2": ModelType(model.build, TextDefaults(forced_tokenizer_class="Qwen2Tokenizer"))},
    gguf_architectures={"qwen2": gguf.map_qwen2},
)
