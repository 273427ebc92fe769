"""Turns a guess with a `Shortlist` into a plain one among its few tokens."""

import numpy as np

from outrider.backends import Buffer, Floats, Guess, Memory


@np.errstate(all="ignore")  # scores that are not finite give no guess
def apply_shortlist(guess: Guess, logits: Floats, hidden: Buffer, memory: Memory) -> tuple[Floats, Guess]:
    """The corrected scores of the best tokens, and the guess among those."""
    assert guess.shortlist
    assert guess.ids is not None
    ids, (size, width) = guess.ids, guess.shortlist
    scores, corrections = logits.reshape(2, -1)[:, : len(ids)]
    if extra := guess.extra:
        rows, x = (memory.read(extra.rows).astype(np.uint32) << 16).view(np.float32), memory.read(hidden)
        # Not by matmul, whose threads would compete with the backend's.
        own = extra.gain * np.einsum("tc,c->t", rows[:, :width], x[:width])
        scores = np.concatenate([scores, extra.cap * np.tanh(own / extra.cap) if extra.cap else own])
        corrections = np.concatenate([corrections, np.einsum("tc,c->t", rows[:, width:], x[width:])])
        ids = np.concatenate([ids, extra.ids])
    best = np.argpartition(-scores, min(size, len(ids)) - 1)[:size]
    best = best[np.argsort(ids[best])]
    return (scores[best] + corrections[best]).astype(np.float32), Guess(guess.sampler, guess.earlier, ids[best])
