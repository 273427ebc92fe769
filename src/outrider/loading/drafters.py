"""Who drafts, as the options and the checkpoints decide."""

from dataclasses import dataclass

from outrider.checkpoints import Checkpoint, TensorStore
from outrider.circuit import Circuit
from outrider.errors import CheckpointError, OptionError
from outrider.models.layers.mtp import head_weights
from outrider.options import EngineOptions
from outrider.speculation import Proposer
from outrider.text import Tokenizer

_DRAFT_VOCAB = 32768


@dataclass(frozen=True)
class Drafters:
    ngram: bool = False
    head_vocab: int | None = None  # the rows that the MTP head scores, if it runs
    model: Circuit | None = None
    custom: Proposer | None = None

    @property
    def names(self) -> list[str]:
        used = {"ngram": self.ngram, "mtp": self.head_vocab, "draft model": self.model, "own proposer": self.custom}
        return [name for name, drafter in used.items() if drafter not in (None, False)]


def choose_drafters(name: str, circuit: Circuit, draft_model: Circuit | None, options: EngineOptions) -> Drafters:
    """With `auto`, a draft model that was given takes the head's place."""
    mode = options.speculate
    if mode == "mtp" and not (circuit.draft or options.draft_head):
        raise OptionError(f"speculate is mtp, but {name} has no MTP head. Give it a draft_head, or use auto.")
    if mode == "off" or options.draft_depth == 0:
        return Drafters()
    uses_head = mode == "mtp" or (mode == "auto" and circuit.draft and not draft_model)
    if options.draft_vocab and not uses_head:
        reason = "another drafter was chosen" if circuit.draft else f"{name} has none"
        raise OptionError(f"draft_vocab is a setting of the MTP head, but {reason}.")
    if isinstance(mode, Proposer):
        return Drafters(custom=mode)
    wanted_vocab = options.draft_vocab or len(circuit.draft_vocabulary) or _DRAFT_VOCAB
    head_vocab = min(wanted_vocab, circuit.vocab_size) if uses_head else None
    return Drafters(ngram=mode in ("auto", "ngram"), head_vocab=head_vocab, model=draft_model)


def has_head_tensors(circuit: Circuit, store: TensorStore) -> bool:
    """A fine-tune often drops the head's tensors, and keeps the config that promises them."""
    return any(weight.name in store for weight in head_weights(circuit))


def check_vocabulary(draft: Checkpoint, draft_rows: int, tokenizer: Tokenizer | None, target_rows: int) -> None:
    """Embeddings may be padded differently, as long as the tokenizers agree."""
    if tokenizer and draft.has_tokenizer:
        ours, theirs = tokenizer.vocabulary(), Tokenizer.load(draft).vocabulary()
        if ours == theirs:
            return
        num_unlike = len(ours.items() - theirs.items())
        difference = f"it has {len(theirs):,} tokens, and {num_unlike:,} of the target's {len(ours):,} differ in it"
    elif draft_rows == target_rows:
        return
    else:
        difference = f"it has {draft_rows:,} tokens, and the target {target_rows:,}"
    raise CheckpointError(f"The draft model {draft.name} has another vocabulary than the target: {difference}.")
