"""The graphs that drafting with a head needs, derived from a circuit's own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce

import numpy as np
from numpy.typing import NDArray

from outrider.circuit import DRAFT, LOGITS, Circuit, CircuitBuilder, DraftScores, Graph, Role, ops
from outrider.circuit.weights import as_ranges
from outrider.runner import RunnerPlan

DRAFT_KV = "draft_kv"  # the head, as far as storing K and V
DRAFT_LOGITS = "draft_logits"  # a head's scores, where they are not the target's logits
HEAD_ROWS = "head_rows"  # tokens -> their rows of the LM head
HEAD_ROWS_AT_ONCE = 32


def head_graphs(circuit: Circuit, vocab: int, draft_rows: int, catch_up_rows: int) -> dict[str, tuple[Graph, int]]:
    assert circuit.draft
    [stored] = [value for value in circuit.draft.values if isinstance(value.op, ops.StoreKv | ops.StoreLatent)]
    graphs = {
        DRAFT: (circuit.draft, draft_rows),
        DRAFT_KV: (Graph.leading_to(stored, circuit.draft.values), catch_up_rows),
    }
    return graphs | scoring_graphs(circuit, vocab, draft_rows)


def scoring_graphs(circuit: Circuit, vocab: int, rows: int) -> dict[str, tuple[Graph, int]]:
    """Those that score `vocab` tokens from a head's output, beyond the target's own."""
    scores = circuit.draft_scoring
    if vocab >= scores.lm_head.num_rows:
        return {DRAFT_LOGITS: (_whole(scores), rows)} if circuit.draft_scores else {}
    trimmed, table = _trim(scores, circuit.draft_vocabulary, vocab)
    return {DRAFT_LOGITS: (trimmed, rows), HEAD_ROWS: (table, HEAD_ROWS_AT_ONCE)}


def logits_graph(target: RunnerPlan) -> str:
    """The name of the graph that scores a draft."""
    return DRAFT_LOGITS if DRAFT_LOGITS in target.layout.workload.graphs else LOGITS


def num_scored(target: RunnerPlan) -> int:
    graph, _ = target.layout.workload.graphs[logits_graph(target)]
    return next(iter(graph.weights)).num_rows


def scored_tokens(ranking: Sequence[int], count: int) -> NDArray[np.int32]:
    """The ids that every draft scores, in ascending order: the first of the ranking, then the lowest of the others."""
    ranked = np.array(ranking[:count], np.int32)
    others = np.setdiff1d(np.arange(count, dtype=np.int32), ranked)[: count - len(ranked)]
    return np.sort(np.concatenate([ranked, others]))


@lru_cache(maxsize=2)
def _trim(scores: DraftScores, ranking: tuple[int, ...], vocab: int) -> tuple[Graph, Graph]:
    """The scores of the scored tokens, and any rows of the LM head. Equal graphs let a backend reuse its lowering."""
    c, rows = CircuitBuilder(), as_ranges(scored_tokens(ranking, vocab).tolist())
    lm_head = replace(scores.lm_head, rows=rows, role=Role.DRAFT_VOCABULARY, alternatives=())
    correction = scores.correction and replace(
        scores.correction,
        rows=rows,
        alternatives=tuple(replace(form, rows=rows) for form in scores.correction.alternatives),
    )
    tables = list(map(c.embed, scores.weights))
    return _whole(replace(scores, lm_head=lm_head, correction=correction)), c.graph(reduce(c.concat, tables))


@lru_cache(maxsize=2)
def _whole(scores: DraftScores) -> Graph:
    c = CircuitBuilder()
    x = c.hidden(scores.width)
    hidden, *rest = c.split(x, *(weight.in_features for weight in scores.weights)) if scores.correction else [x]
    logits = c.scale(c.project(hidden, scores.lm_head), scores.gain)
    logits = c.soft_cap(logits, scores.cap) if scores.cap else logits
    if not scores.correction:
        return c.graph(logits)
    return c.graph((c.concat if scores.shortlist else c.add)(logits, c.project(rest[0], scores.correction)))
