"""What a LoRA adapter makes of a model: its circuit, its tensors and its vision tower."""

import re
from dataclasses import dataclass, replace

from outrider.checkpoints import Checkpoint, TensorStore
from outrider.checkpoints.lora.adapter import Adapter
from outrider.circuit import Circuit, Graph, Value, Weight, ops
from outrider.circuit.stored import StoredAs
from outrider.errors import CheckpointError
from outrider.loading.adapter_fit import AdapterFit
from outrider.loading.stored import FLOAT_TYPES
from outrider.models.layers.decoder import NESTED
from outrider.models.towers import TowerFiles

_LM_HEAD = "lm_head.weight"
# An adapter has the names of the class that it was trained in, which may have a tower, or no LM head.
_CLASSES = (*NESTED, ("model.", ""), ("model.", "model.text_model."))
_OF_IMAGES = re.compile(r"(^|\.)(visual|vision_\w+|embed_vision|multi_modal_projector|connector)\.")
_MULTIPLIED = re.compile(r"_res_(proj|norm)\.")  # Kimi K3's attention residuals
_OF_SOUND = re.compile(r"(^|\.)(audio_\w+|embed_audio)\.")


class AdaptedModel:
    """A base model and an adapter that fits it. No weight has been read."""

    def __init__(self, adapter: Adapter, checkpoint: Checkpoint, base: Circuit) -> None:
        model = checkpoint.name
        self._model, self._of_images = model, _part(adapter, is_of_images=True)
        embedding, head = base.embedding, replace(base.lm_head, name=_LM_HEAD)
        is_tied = base.lm_head == embedding
        weights = [*base.forward.weights, head if is_tied else base.lm_head]
        self._fit = fit = AdapterFit(_part(adapter, is_of_images=False), model, weights, (*base.aliases, *_CLASSES))
        for name in filter(_MULTIPLIED.search, [*fit.factors, *fit.replaced]):
            if checkpoint.stored_type(name):
                raise CheckpointError(
                    f"The adapter {adapter.name} changes {name!r}, which a GGUF file keeps only as part of a product. "
                    "Use the model's safetensors."
                )
        self._renamed = {head.name: embedding.name} if is_tied else {}
        if is_tied:
            self._share_frozen_copy(embedding.name, head.name)
            is_same = fit.replaced.get(embedding.name) == fit.replaced.get(head.name)
            is_same &= embedding.name not in fit.factors and head.name not in fit.factors
            if not is_same and not (adapter.config.keeps_tying and fit.changes(embedding)):
                base = _untied(base, head)
        stored = {weight: form for weight, form in base.stored.items() if self._may_keep(weight, form)}
        long_context = base.long_context and replace(base.long_context, adapter=adapter.digest)
        self.circuit = replace(base, stored=stored, adapter=adapter.digest, long_context=long_context)

    def merge(self, base: TensorStore) -> TensorStore:
        """The merged store, which closes `base`."""
        return self._fit.open(base, self._renamed)

    def adapt_tower(self, files: TowerFiles) -> TowerFiles:
        if not self._of_images.updates and not self._of_images.whole:
            return files
        tower = files.tower
        aliases = (*tower.aliases, ("", "model."), ("model.", ""))
        fit = AdapterFit(self._of_images, self._model, [*tower.encoder.weights, *tower.projector.weights], aliases)
        return _AdaptedTowerFiles(tower, files.checkpoint, files.is_gguf, fit)

    def _share_frozen_copy(self, *names: str) -> None:
        """PEFT saves the matrix under an adapted embedding or head, and loads it into the one parameter of both."""
        for name, other in (names, names[::-1]):
            if ".base_layer." in (tensor := self._fit.replaced.get(name, "")):
                self._fit.replaced.setdefault(other, tensor)

    def _may_keep(self, weight: Weight, form: StoredAs) -> bool:
        """A changed matrix no longer has the file's blocks."""
        return form.type in FLOAT_TYPES or not self._fit.changes(weight)


@dataclass(frozen=True)
class _AdaptedTowerFiles(TowerFiles):
    fit: AdapterFit

    def open_tensors(self) -> TensorStore:
        return self.fit.open(super().open_tensors(), {})


def _part(adapter: Adapter, *, is_of_images: bool) -> Adapter:
    """Its tensors for the tower, or for the text model. Outrider runs no model of sound."""

    def belongs(name: str) -> bool:
        return not _OF_SOUND.search(name) and bool(_OF_IMAGES.search(name)) == is_of_images

    updates = tuple(update for update in adapter.updates if belongs(f"{update.module}."))
    return replace(adapter, updates=updates, whole={name: own for name, own in adapter.whole.items() if belongs(name)})


def _untied(circuit: Circuit, head: Weight) -> Circuit:
    """The circuit with an LM head of its own."""
    values: dict[Value, Value] = {}
    for value in circuit.logits.values:
        op = replace(value.op, weight=head) if isinstance(value.op, ops.Linear) else value.op
        values[value] = Value(op, tuple(values[operand] for operand in value.inputs), value.width)
    stored = {
        **circuit.stored,
        **({head: circuit.stored[circuit.lm_head]} if circuit.lm_head in circuit.stored else {}),
    }
    long_context = circuit.long_context and _untied(circuit.long_context, head)
    return replace(circuit, logits=Graph(tuple(values.values())), stored=stored, long_context=long_context)
