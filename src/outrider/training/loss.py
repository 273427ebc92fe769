"""Distils the target's distribution into the head, at several depths of a draft."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider.backends.torch.functions import soft_cap
from outrider.training.batches import Rows
from outrider.training.head import Head

_DRAFTS_KEPT = (0.25, 0.0625)  # the shares that go on to depths 2 and 3
_DEEPER_WEIGHT = 0.7
_COLUMNS = 2048
_STATE_WEIGHT = 3.0
_ROWS_AT_ONCE = 128  # so that their logits stay in the cache


class _LmHead(NamedTuple):
    """The LM head, for the tokens that a batch compares."""

    rows: Tensor
    cap: float | None

    def logits(self, hidden: Tensor) -> Tensor:
        return soft_cap(hidden.to(self.rows.dtype) @ self.rows.T, self.cap)


class Distillation:
    """The loss: a KL divergence, plus the squared error of the head's hidden state, which the next depth reads.

    Each batch compares the two distributions over a few thousand tokens: its own, and others drawn by their counts.
    Both are normalised over those, so the best head is the same as over all tokens.
    """

    def __init__(self, head: Head, counts: Tensor, hidden: Tensor, generator: torch.Generator) -> None:
        """`counts` is by place, and `hidden` is a sample of the target's states."""
        self._head, self._generator = head, generator
        self._shares = counts.float() + 0.5
        variances = hidden.var(0, correction=0)
        self._state_weights = _STATE_WEIGHT / len(variances) / (variances + variances.mean() / 16 + 1e-12)

    def backward(self, rows: Rows) -> float:
        """Adds the batch's gradients to the head's tensors. Returns the divergence at depth 1."""
        chains = self._head.chains(rows)
        columns = self._draw_columns(chains.places)
        lm_head = _LmHead(self._head.tables.lm_head[columns].to(self._head.dtype), self._head.tables.logit_cap)
        next_columns = torch.searchsorted(columns, chains.places.roll(-1)).clamp(max=len(columns) - 1)
        teacher = torch.cat([lm_head.logits(part).softmax(1) for part in rows.after.split(_ROWS_AT_ONCE)])
        outputs, gradients = [], []
        survival = torch.ones_like(rows.positions, dtype=torch.float32)
        for share in (*_DRAFTS_KEPT, None):
            output, at = chains.run(), chains.rows
            gradient, chances = _match(output.detach(), lm_head, teacher, at, next_columns[at])
            gradient += 2 * self._state_weights * (output.detach() - rows.after[at])
            outputs.append(output)
            gradients.append(
                gradient * (chains.has_rows_ahead(0) * _DEEPER_WEIGHT**chains.depth / len(teacher))[:, None]
            )
            if share:  # the drafts that are likeliest to be right so far: the engine verifies no others
                survival = survival * chances * chains.has_rows_ahead(1)
                kept = survival.topk(int(share * len(teacher))).indices.sort().values
                survival = survival[kept]
                chains.go_on(kept)
        torch.autograd.backward(outputs, gradients)
        sample = slice(None, None, max(1, len(teacher) // _ROWS_AT_ONCE))
        return _divergence(outputs[0].detach()[sample], rows.after[sample], lm_head)

    def _draw_columns(self, own: Tensor) -> Tensor:
        race = self._shares / torch.empty_like(self._shares).exponential_(generator=self._generator)
        race[own.cpu()] = torch.inf
        return race.topk(min(_COLUMNS, len(race))).indices.sort().values.to(own.device)


def _match(output: Tensor, lm_head: _LmHead, teacher: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The divergence's gradient, worked out by hand to keep no logits, and the head's chance of each row's column."""
    gradients, chances = [], []
    for part, own_rows, own_columns in zip(*(x.split(_ROWS_AT_ONCE) for x in (output, rows, columns)), strict=True):
        logits = lm_head.logits(part)
        student = logits.softmax(1)
        chances.append(student.gather(1, own_columns[:, None])[:, 0])
        errors = student.sub_(teacher[own_rows])
        if lm_head.cap:
            errors *= 1 - (logits / lm_head.cap).square()
        gradients.append(errors @ lm_head.rows)
    return torch.cat(gradients).float(), torch.cat(chances).float()


def _divergence(output: Tensor, wanted: Tensor, lm_head: _LmHead) -> float:
    student, teacher = (lm_head.logits(x).float().log_softmax(1) for x in (output, wanted))
    return float((teacher.exp() * (teacher - student)).sum(1).mean())
