"""Gemma 4, alone or as the text model of a multimodal checkpoint."""

from outrider.checkpoints import TextDefaults
from outrider.models.family import Family, ModelType, TowerType
from outrider.models.gemma4 import embedder, gguf, model, tower, tower_gguf

_SAMPLING = {"temperature": 1.0, "top_p": 0.95, "top_k": 64}  # the model card's, for all uses
_TEXT = TextDefaults(sampling=_SAMPLING, suppresses_tokens=True)

FAMILY = Family(
    model_types={
        **dict.fromkeys(("gemma4", "gemma4_text"), ModelType(model.build, _TEXT)),
        **dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), ModelType(model.build_unified, _TEXT)),
    },
    gguf_architectures={"gemma4": gguf.map_gemma4},
    towers=(
        TowerType(("gemma4", "gemma4_text"), tower.build, ("gemma4v", "gemma4"), tower_gguf.map_tower),
        # A GGUF file does not say that its text model is a unified one.
        TowerType(
            ("gemma4_unified", "gemma4_unified_text", "gemma4_text"),
            embedder.build,
            ("gemma4uv",),
            embedder.map_embedder,
        ),
    ),
)
