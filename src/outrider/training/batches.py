"""Rows of the corpus as tensors. Row p of a text has its token p, and the hidden states at p - 1 and p."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.prefixes import common_length
from outrider.training.corpus import Corpus, Text

_WHOLE_SHARE = 0.25  # the other texts go without the opening that all have, which is soon learnt


@dataclass(frozen=True)
class Rows:
    """Runs of rows from several texts, end to end."""

    lengths: list[int]  # of the runs
    tokens: Tensor
    tokens_before: Tensor
    positions: Tensor
    before: Tensor  # what the head reads
    after: Tensor  # what it stands in for

    @classmethod
    def read(cls, corpus: Corpus, runs: Sequence[tuple[Text, range]], device: torch.device) -> "Rows":
        hidden = [torch.from_numpy(corpus.hidden(text, range(run.start - 1, run.stop))) for text, run in runs]
        tokens = [torch.from_numpy(text.tokens[run.start - 1 : run.stop]) for text, run in runs]
        return cls(
            lengths=[len(run) for _, run in runs],
            tokens=torch.cat([own[1:] for own in tokens]).to(device).long(),
            tokens_before=torch.cat([own[:-1] for own in tokens]).to(device).long(),
            positions=torch.cat([torch.arange(run.start, run.stop) for _, run in runs]).to(device),
            before=torch.cat([states[:-1] for states in hidden]).to(device).float(),
            after=torch.cat([states[1:] for states in hidden]).to(device).float(),
        )


def shuffled_batches(corpus: Corpus, num_rows: int, rng: random.Random, device: torch.device) -> Iterator[Rows]:
    """Batches without end. All are of one size, as torch compiles a kernel for each new shape."""
    runs: list[tuple[Text, range]] = []
    room, shared = num_rows, _shared_tokens(corpus.training)
    while True:
        for text in rng.sample(corpus.training, len(corpus.training)):
            run = range(1 if rng.random() < _WHOLE_SHARE else shared, len(text.tokens))
            if len(run) > num_rows:
                run = run[rng.randrange(len(run) - room + 1) :]
            runs.append((text, run[:room]))
            room -= len(run[:room])
            if not room:
                yield Rows.read(corpus, runs, device)
                runs, room = [], num_rows


def _shared_tokens(texts: Sequence[Text]) -> int:
    """The length of the opening that all prompts share. It is at least 1, as position 0 has no row."""
    prompts = [text.tokens[: text.prompt_tokens].tolist() for text in texts]
    return max(1, common_length(min(prompts), max(prompts)))
