"""Describes a model for a list of models, from its small files and headers alone."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, Self

from outrider.checkpoints import Checkpoint
from outrider.checkpoints.usage import files_digest
from outrider.errors import CheckpointError
from outrider.loading.model_files import ModelFiles
from outrider.models import build_circuit
from outrider.models.pooling import build_pooling_circuit, is_encoder, is_pooled, is_pooled_to_rank
from outrider.models.towers import find_tower
from outrider.text.chat_template import ChatTemplate
from outrider.text.formats import find_format
from outrider.text.infill import has_fim_tokens

# Ollama's words, but for the last.
Capability = Literal["completion", "tools", "thinking", "insert", "vision", "embedding", "rerank"]

_FLOAT_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclass(frozen=True)
class ModelCard:
    """The facts that a list of models shows. The defaults are for a model whose files are on another machine."""

    family: str = ""
    format: str = ""  # gguf or safetensors
    quantisation: str = ""  # the commonest type of its stored matrices, such as Q4_K or BF16
    num_parameters: int = 0  # those that Outrider runs, less any vision tower's
    width: int = 0  # of its embeddings, or else of its hidden states
    max_context: int = 0  # its own, of which a plan may take less
    capabilities: tuple[Capability, ...] = ("completion",)
    size_bytes: int = 0  # of its weights' files
    modified_at: float = 0  # in seconds since the epoch
    digest: str = ""  # 32 hex digits, which change when a file does

    def with_vision(self, sees_images: bool) -> Self:
        """The card as the model is served: a plan may leave its tower out, or take one from elsewhere."""
        others = tuple(each for each in self.capabilities if each != "vision")
        return replace(self, capabilities=(*others, "vision") if sees_images else others)


def read_card(files: ModelFiles | Checkpoint) -> ModelCard:
    """The card of a model whose weights are here. Raises CheckpointError if Outrider does not run it."""
    checkpoint, source = (files.checkpoint, files.template_source) if isinstance(files, ModelFiles) else (files, None)
    capabilities: list[Capability] = []
    if not is_encoder(checkpoint):
        circuit = build_circuit(checkpoint)
        family, graphs, width, context = circuit.family, circuit.graphs, circuit.width, circuit.max_context
        if is_pooled(checkpoint):
            capabilities = ["rerank" if is_pooled_to_rank(checkpoint) else "embedding"]
        else:
            capabilities += _text_capabilities(checkpoint, width, source)
    else:
        pooling = build_pooling_circuit(checkpoint)
        family, graphs, width = pooling.family, dict(pooling.graphs), pooling.width
        context = min(pooling.recipe.max_context or pooling.longest_context, pooling.longest_context)
        capabilities = ["embedding" if pooling.recipe.task == "embed" else "rerank"]
    sizes = {(weight.name, weight.rows): weight.size for graph in graphs.values() for weight in graph.weights}
    stats = [path.stat() for path in checkpoint.weight_files]
    return ModelCard(
        family,
        "gguf" if checkpoint.list_projectors else "safetensors",
        _quantisation(checkpoint),
        sum(sizes.values()),
        width,
        context,
        tuple(capabilities),
        sum(stat.st_size for stat in stats),
        max((stat.st_mtime for stat in stats), default=0),
        files_digest(checkpoint.weight_files),
    )


def _text_capabilities(checkpoint: Checkpoint, width: int, template_source: str | None) -> Iterator[Capability]:
    yield "completion"
    if template := ChatTemplate.load(checkpoint, template_source):
        yield "tools"  # a template with none gets them in its system prompt
        form = find_format(template)
        if form.efforts or template.mentions(form.think_close.strip()) or template.mentions("enable_thinking"):
            yield "thinking"
    with suppress(CheckpointError):
        if has_fim_tokens(checkpoint.special_token_finder(), checkpoint.read_json("tokenizer_config.json") or {}):
            yield "insert"
    with suppress(CheckpointError):
        find_tower(checkpoint, width, None, may_download=False)
        yield "vision"


def _quantisation(checkpoint: Checkpoint) -> str:
    if types := Counter(checkpoint.quantised_types):
        return types.most_common(1)[0][0]
    if kind := checkpoint.declared_block_type or checkpoint.float_type:
        return _FLOAT_NAMES.get(kind, kind)
    return ""
