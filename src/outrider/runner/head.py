"""The entry points that drafting with an MTP head needs, derived from a circuit's own."""

from dataclasses import replace
from functools import lru_cache

from outrider.circuit import Circuit, CircuitBuilder, Entry, Role, ops

_HEAD_ROWS_AT_ONCE = 32


def head_entries(circuit: Circuit, vocab: int, draft_rows: int, catch_up_rows: int) -> dict[str, tuple[Entry, int]]:
    assert circuit.draft
    [stored] = [value for value in circuit.draft.values if isinstance(value.op, ops.StoreKv)]
    entries = {
        "draft": (circuit.draft, draft_rows),
        "draft_kv": (Entry.leading_to(stored, circuit.draft.values), catch_up_rows),
    }
    if vocab < circuit.vocab_size:
        scores, rows = _trim(circuit.logits, vocab)
        entries |= {"draft_logits": (scores, draft_rows), "head_rows": (rows, _HEAD_ROWS_AT_ONCE)}
    return entries


@lru_cache(maxsize=2)
def _trim(logits: Entry, vocab: int) -> tuple[Entry, Entry]:
    """The scores of the lowest ids, and any rows of the LM head. Equal entries let a backend reuse its lowering."""
    lm_head = logits.output.op
    assert isinstance(lm_head, ops.Linear)
    c = CircuitBuilder()
    trimmed = replace(lm_head.weight, rows=(range(vocab),), role=Role.DRAFT_VOCABULARY)
    return c.entry(c.project(c.hidden(trimmed.depth), trimmed)), c.entry(c.embed(lm_head.weight))
