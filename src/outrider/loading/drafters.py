"""The files that drafters bring: a trained head, a published drafter, or a draft model."""

from dataclasses import dataclass, replace

from outrider.checkpoints import TensorStore
from outrider.checkpoints.drafters import DrafterName, is_published, resolve_drafter
from outrider.circuit import Circuit
from outrider.errors import CheckpointError
from outrider.loading.cache_setup import disk_space
from outrider.loading.model_files import ModelFiles
from outrider.loading.published_drafter import PublishedDrafter
from outrider.loading.trained_head import TrainedHead
from outrider.models.layers.mtp import head_weights
from outrider.options import EngineOptions
from outrider.speculation.drafter import DraftCheckpoint, DrafterSpec, Setup
from outrider.speculation.drafters import choose_drafters


@dataclass(frozen=True)
class DrafterFiles:
    """What the options name, opened but not loaded."""

    circuit: Circuit  # the target's, with any head of theirs attached
    head: TrainedHead | None
    model: ModelFiles | None
    published: PublishedDrafter | None = None

    @classmethod
    def open(cls, target: ModelFiles, options: EngineOptions) -> "DrafterFiles":
        circuit = target.circuit.for_context(options.max_context)
        if not options.draft_depth:
            return cls(circuit, None, None)
        if options.draft_head and is_published(options.draft_head):
            return cls(circuit, None, None).with_published(target, resolve_drafter(options.draft_head))
        head = TrainedHead.read(options.draft_head) if options.draft_head else None
        circuit = head.attach(target.name, circuit) if head else circuit
        return cls(circuit, head, target.draft_model(options.draft_model) if options.draft_model else None)

    def with_published(self, target: ModelFiles, name: DrafterName) -> "DrafterFiles":
        published = PublishedDrafter.open(name)
        circuit = published.attach(target.checkpoint, self.circuit)
        return replace(self, circuit=circuit, published=published)

    def without_head(self) -> "DrafterFiles":
        return replace(self, circuit=self.circuit.without_head())

    def choose(self, name: str, options: EngineOptions) -> tuple[DrafterSpec, ...]:
        files, context = self.model, options.max_context
        model = DraftCheckpoint(files.checkpoint, files.circuit.for_context(context)) if files else None
        has_own_file = bool(self.head or self.published)
        setup = Setup(name, self.circuit, options.speculate, options.draft_vocab, model, has_own_file)
        may_remember = options.prefix_cache and options.draft_tokens is None
        setup = replace(setup, draft_memory=options.draft_memory, may_remember=may_remember, disk=disk_space(options))
        if options.draft_depth:
            return choose_drafters(setup)
        if not options.draft_head:  # nothing drafts, but a drafter that the model lacks is still a mistake
            choose_drafters(replace(setup, draft_vocab=None))
        return ()


def has_head_tensors(circuit: Circuit, store: TensorStore) -> bool:
    """Whether the checkpoint really holds its MTP head.

    A fine-tune often drops the head's tensors, and keeps the config that promises them.
    """
    return any(weight.name in store for weight in head_weights(circuit))


def check_vocabulary(draft: ModelFiles, target: ModelFiles) -> None:
    """Refuses a draft model with other tokens. Embeddings may be padded differently, if the tokenizers agree."""
    draft_rows, target_rows = draft.circuit.vocab_size, target.circuit.vocab_size
    if target.tokenizer and draft.tokenizer:
        ours, theirs = target.tokenizer.vocabulary(), draft.tokenizer.vocabulary()
        if ours == theirs:
            return
        num_unlike = len(ours.items() - theirs.items())
        difference = f"it has {len(theirs):,} tokens, and {num_unlike:,} of the target's {len(ours):,} differ in it"
    elif draft_rows == target_rows:
        return
    else:
        difference = f"it has {draft_rows:,} tokens, and the target {target_rows:,}"
    raise CheckpointError(f"The draft model {draft.name} has another vocabulary than the target: {difference}.")
