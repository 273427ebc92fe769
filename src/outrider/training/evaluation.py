"""How the engine would fare with a head on the held-out texts, which are greedy replies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outrider.training.batches import Rows
from outrider.training.corpus import Corpus, Text
from outrider.training.head import Head

_GROUP_ROWS = 2048
_ROWS_AT_ONCE = 256


@torch.no_grad()
def evaluate(head: Head, corpus: Corpus, vocabulary: Sequence[int], depth: int) -> list[list[int]]:
    """For each text, and each token of its reply: how many guesses would be accepted from a draft that starts there."""
    scored = head.tables.places[list(vocabulary)]
    texts = corpus.held_out
    count = max(1, _GROUP_ROWS // max(len(text.tokens) for text in texts))
    groups = (texts[first : first + count] for first in range(0, len(texts), count))
    return [runs for group in groups for runs in _evaluate_group(head, corpus, group, scored, depth)]


def _evaluate_group(head: Head, corpus: Corpus, texts: Sequence[Text], scored: Tensor, depth: int) -> list[list[int]]:
    rows = Rows.read(corpus, [(text, range(1, len(text.tokens))) for text in texts], scored.device)
    chains = head.chains(rows)
    prompt_tokens = torch.tensor([text.prompt_tokens for text in texts]).repeat_interleave(torch.tensor(rows.lengths))
    is_start = (rows.positions >= prompt_tokens.to(scored.device)) & chains.has_rows_ahead(1)
    choices = _Choices(head, rows, chains.places, scored)
    runs = torch.zeros_like(rows.tokens)
    while len(chains.starts) and chains.depth < depth:
        guesses = choices.best(chains.run(), chains.starts)
        is_right = (guesses == chains.places.roll(-1)[chains.rows]) & chains.has_rows_ahead(1) & is_start[chains.starts]
        chains.go_on(is_right.nonzero()[:, 0])
        runs[chains.starts] += 1
    return [
        own[mask].tolist() for own, mask in zip(runs.split(rows.lengths), is_start.split(rows.lengths), strict=True)
    ]


class _Choices:
    """The tokens that a draft may be: the trimmed vocabulary, and any that its text has had so far."""

    def __init__(self, head: Head, rows: Rows, places: Tensor, scored: Tensor) -> None:
        rare = places[~torch.isin(places, scored)].unique()
        self._places, self._num_scored = torch.cat([scored, rare]), len(scored)
        self._lm_head = head.tables.lm_head[self._places].to(head.dtype)
        self._is_seen = torch.cat([(own[:, None] == rare).cumsum(0) > 0 for own in places.split(rows.lengths)])

    def best(self, hidden: Tensor, starts: Tensor) -> Tensor:
        guesses = []
        for part, own in zip(hidden.split(_ROWS_AT_ONCE), starts.split(_ROWS_AT_ONCE), strict=True):
            logits = part.to(self._lm_head.dtype) @ self._lm_head.T
            logits[:, self._num_scored :].masked_fill_(~self._is_seen[own], -torch.inf)
            guesses.append(logits.argmax(1))
        return self._places[torch.cat(guesses)]
