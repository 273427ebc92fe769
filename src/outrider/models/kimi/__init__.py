"""Kimi Linear and Kimi K3."""

from pathlib import Path

from outrider.checkpoints import TextDefaults
from outrider.models.family import Family, ModelType
from outrider.models.kimi import gguf, model
from outrider.models.kimi.vocabulary import read_vocabulary

_K3_TEMPLATE = Path(__file__).with_name("k3.jinja")

FAMILY = Family(
    model_types={
        "kimi_linear": ModelType(model.build, TextDefaults(read_tiktoken=read_vocabulary)),
        "kimi_k3": ModelType(model.build, TextDefaults(read_tiktoken=read_vocabulary, chat_template=_K3_TEMPLATE)),
    },
    gguf_architectures={"kimi-linear": gguf.map_linear, "kimi-k3": gguf.map_k3},
)
