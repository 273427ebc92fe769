"""Qwen2 and Qwen2.5."""

from outrider.checkpoints import TextDefaults
from outrider.models.family import Family, ModelType
from outrider.models.qwen2 import gguf, model

_TEXT = TextDefaults(
    forced_tokenizer_class="Qwen2Tokenizer",
    sampling_advice="For Qwen2.5-Instruct, Qwen advises temperature 0.7, top-p 0.8 and top-k 20.",
)

FAMILY = Family(
    model_types={"qwen2": ModelType(model.build, _TEXT)},
    gguf_architectures={"qwen2": gguf.map_qwen2},
)
