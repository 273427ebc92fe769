"""The entry points that drafting with an MTP head needs, derived from a circuit's own."""

from dataclasses import replace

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
        lm_head = circuit.logits.output.op
        assert isinstance(lm_head, ops.Linear)
        c = CircuitBuilder()
        trimmed = replace(lm_head.weight, rows=(range(vocab),), role=Role.DRAFT_VOCABULARY)
        entries["draft_logits"] = c.entry(c.project(c.hidden(circuit.width), trimmed)), draft_rows
        entries["head_rows"] = c.entry(c.embed(lm_head.weight)), _HEAD_ROWS_AT_ONCE
    return entries
