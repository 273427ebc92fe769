"""Llama, and the models that share its architecture, such as SmolLM2. SmolVLM is one behind a vision tower."""

from outrider.models.family import Family, ModelType, TowerType
from outrider.models.llama import gguf, model, tower, tower_gguf

_SMOLVLM = ("idefics3", "smolvlm")  # in a GGUF file, their text model is any Llama

FAMILY = Family(
    model_types={"llama": ModelType(model.build), **dict.fromkeys(_SMOLVLM, ModelType(model.build_smolvlm))},
    gguf_architectures={"llama": gguf.map_llama},
    towers=(TowerType((*_SMOLVLM, "llama"), tower.build, ("idefics3",), tower_gguf.map_tower),),
)
