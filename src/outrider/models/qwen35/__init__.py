"""Qwen3.5, dense and with experts, and Qwen3-Next."""

from outrider.checkpoints import TextDefaults
from outrider.models.family import Family, ModelType, TowerType
from outrider.models.layers.advice import QWEN3_ADVICE
from outrider.models.qwen35 import gguf, model, tower, tower_gguf

_ADVICE = (
    "For Qwen3.5, Qwen advises top-k 20 and presence penalty 1.5, "
    "with temperature 1.0 and top-p 0.95 for thinking, and 0.7 and 0.8 without."
)
_TEXT = TextDefaults(forced_tokenizer_class="Qwen3_5Tokenizer", sampling_advice=_ADVICE)
_SEEING = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")

FAMILY = Family(
    model_types={
        "qwen3_5": ModelType(model.build, _TEXT),
        "qwen3_5_text": ModelType(
            model.build, TextDefaults(tokenizer_class="Qwen3_5Tokenizer", sampling_advice=_ADVICE)
        ),
        "qwen3_5_moe": ModelType(model.build_moe, _TEXT),
        "qwen3_5_moe_text": ModelType(model.build_moe, _TEXT),
        "qwen3_next": ModelType(
            model.build_next, TextDefaults(tokenizer_class="Qwen2Tokenizer", sampling_advice=QWEN3_ADVICE)
        ),
    },
    gguf_architectures={"qwen35": gguf.map_dense, "qwen35moe": gguf.map_moe, "qwen3next": gguf.map_next},
    towers=(TowerType(_SEEING, tower.build, ("qwen3vl_merger", "qwen35", "qwen35moe"), tower_gguf.map_tower),),
)
