"""A model that has been opened, but not loaded."""

import os
from functools import cached_property
from pathlib import Path

from outrider.checkpoints import Checkpoint, TensorStore
from outrider.checkpoints.checkpoint import OnDownload
from outrider.checkpoints.lora.adapter import Adapter
from outrider.loading.adapted import AdaptedModel
from outrider.loading.stored import with_confirmed_types, with_stored_types
from outrider.models import build_circuit, open_checkpoint
from outrider.models.towers import TowerFiles, find_tower
from outrider.text import ImageSyntax, PromptBuilder, Tokenizer
from outrider.text.template_file import read_template


class ModelFiles:
    """What a model's small files say of it. They are read once, however often it is then planned or loaded."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Checkpoint,
        chat_template: str | os.PathLike[str] | None = None,
        revision: str | None = None,
    ) -> None:
        self.template_source = None if chat_template is None else read_template(chat_template)
        self.checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model, revision)
        self.name = self.checkpoint.name
        self.circuit = with_stored_types(build_circuit(self.checkpoint), self.checkpoint)
        self._base = self.circuit
        self._lora: str | os.PathLike[str] | None = None
        self._adapted: AdaptedModel | None = None
        self._draft_models: dict[str, ModelFiles] = {}
        self._towers: dict[str | os.PathLike[str] | None, TowerFiles] = {}
        self._images: ImageSyntax | str | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self.checkpoint) if self.checkpoint.has_tokenizer else None

    @cached_property
    def prompts(self) -> PromptBuilder:
        return PromptBuilder(
            self.checkpoint, self.tokenizer, self.circuit.vocab_size, self.template_source, self._images
        )

    def use_adapter(self, lora: str | os.PathLike[str] | None) -> None:
        """Makes the circuit and the tensors those for a value of that option. It downloads an adapter."""
        if lora != self._lora:
            self._adapted = None if lora is None else AdaptedModel(Adapter.open(lora), self.checkpoint, self._base)
            self._lora, self.circuit = lora, self._adapted.circuit if self._adapted else self._base

    def find_tower(self, vision: str | os.PathLike[str] | None) -> TowerFiles:
        """The tower for a value of that option. Raises CheckpointError if there is none."""
        if vision not in self._towers:
            file = None if vision in (None, "on") else Path(os.path.expanduser(vision or ""))  # noqa: PTH111
            self._towers[vision] = find_tower(self.checkpoint, self.circuit.width, file, may_download=vision == "on")
        return self._adapted.adapt_tower(self._towers[vision]) if self._adapted else self._towers[vision]

    def use_images(self, images: ImageSyntax | str) -> None:
        """Tells `prompts` how a plan has the model see images, or why it sees none. That reads no tokenizer."""
        self._images = images
        if "prompts" in vars(self):
            self.prompts.images = images

    @property
    def sampling_notice(self) -> str | None:
        """What to tell whoever leaves the sampling to a file that has no defaults."""
        if not self.checkpoint.has_lost_sampling:
            return None
        advice = self.checkpoint.text_defaults.sampling_advice or "Its model card may advise other values."
        return f"{self.name} has no sampling defaults, so Outrider's apply: temperature 0.7 and no filter. {advice}"

    def open_tensors(self, on_download: OnDownload | None) -> TensorStore:
        """Downloads the weights, whose headers may correct `circuit.stored`. The caller closes the store."""
        store = self.checkpoint.open_tensors(self.circuit.aliases, on_download)
        store = self._adapted.merge(store) if self._adapted else store
        self.circuit = with_confirmed_types(self.circuit, self.checkpoint, store)
        return store

    def draft_model(self, model: str | os.PathLike[str]) -> "ModelFiles":
        """The files of a model that drafts for this one."""
        name = os.fspath(model)
        if name not in self._draft_models:
            self._draft_models[name] = ModelFiles(model)
        return self._draft_models[name]
