"""A drafter that is published apart from its model: an MTP file, one of the DFlash family, or Gemma 4's assistant."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise

from outrider.backends.sources import find_source
from outrider.checkpoints import Checkpoint, TensorStore
from outrider.checkpoints.checkpoint import OnDownload
from outrider.checkpoints.drafters import DrafterName
from outrider.checkpoints.safetensors_store import SafetensorsStore
from outrider.circuit import Circuit
from outrider.errors import CheckpointError
from outrider.loading.stored import with_head_types
from outrider.models.drafters import attach_drafter, open_drafter
from outrider.models.layers.mtp import HEAD

_PREFIX = f"{HEAD.path}."
_ALIASES = ((_PREFIX, ""), (_PREFIX, "model."))
# Copies of the target's tensors, what only training reads, and shortcuts that the engine has its own of.
_UNUSED = ("embed_tokens.", "lm_head.", "verifier_", "t2d", "d2t", "confidence_head.", "masked_embedding.")


@dataclass(frozen=True)
class PublishedDrafter:
    """Opened, but not loaded."""

    name: DrafterName
    checkpoint: Checkpoint

    @classmethod
    def open(cls, name: DrafterName) -> "PublishedDrafter":
        return cls(name, open_drafter(name))

    def attach(self, target: Checkpoint, circuit: Circuit) -> Circuit:
        """The target's circuit with this head, if it fits."""
        return with_head_types(attach_drafter(self.checkpoint, target, circuit), self.checkpoint)

    def open_tensors(self, circuit: Circuit, on_download: OnDownload | None) -> tuple[TensorStore, Circuit]:
        """Downloads and checks the tensors, which may complete the `circuit`. The caller closes the store."""
        with ExitStack() as on_error:
            store = on_error.enter_context(self.checkpoint.open_tensors(_ALIASES, on_download))
            used = {find_source(store, weight).name.removeprefix(_PREFIX) for weight in circuit.draft_weights}
            if isinstance(store, SafetensorsStore):
                self._refuse_unused(store, used)
            if circuit.draft_scoring.lm_head.num_rows < circuit.vocab_size:
                circuit = replace(circuit, draft_vocabulary=self._own_tokens(store, circuit))
            on_error.pop_all()
        return store, circuit

    def _refuse_unused(self, store: TensorStore, used: set[str]) -> None:
        for name in sorted(store.names):
            bare = name.removeprefix("model.")
            if not {name, bare} & used and not bare.startswith(_UNUSED):
                raise CheckpointError(
                    f"{self.checkpoint.name} has the tensor {name!r}, which belongs to a feature that Outrider does "
                    "not implement for this drafter."
                )

    def _own_tokens(self, store: TensorStore, circuit: Circuit) -> tuple[int, ...]:
        """The token of each row of its LM head. Safetensors hold how far each lies beyond its row's number."""
        if isinstance(store, SafetensorsStore):
            offsets = store.read_integers(f"{_PREFIX}d2t", circuit.draft_scoring.lm_head.num_rows)
            ids = tuple(row + offset for row, offset in enumerate(offsets))
        else:
            ids = tuple(self.checkpoint.config.get("draft_token_ids", ()))  # which the mapping has read from its d2t
        if not all(low < high for low, high in pairwise((-1, *ids, circuit.vocab_size))):
            raise CheckpointError(f"In {self.checkpoint.name}, d2t does not list the model's tokens in rising order.")
        return ids
