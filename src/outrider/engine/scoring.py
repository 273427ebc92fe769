"""The logprobs of a prompt's own tokens, and what lets the choices of a question share those of its context."""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain

from outrider.backends import Logprobs

_ENTRY_BYTES = 200  # what Python takes for a remembered token, beyond its numbers
_BYTES_PER_CACHED_TOKEN, _MOST_BYTES = 512, 32 << 20
# A prompt does not say where its choice begins, so a hybrid keeps its state at these distances from the end.
_GUESSED_TOKENS = (256, 64, 16, 4)
_CLOSE_TOKENS = 2  # so few rows cost less than a snapshot


class PromptScores:
    """One prompt's logprobs, as far as they are known. Entry i comes from row i, and is for token i + 1."""

    def __init__(self, keys: Sequence[int], top: int, salt: str) -> None:
        """`keys` are the tokens as the prefix cache knows them. Each entry lists the `top` likeliest tokens."""
        self.entries: list[Logprobs] = []
        self.top, self._keys, self._salt = top, keys, salt
        self.num_remembered = 0

    @property
    def num_missing(self) -> int:
        return len(self._keys) - 1 - len(self.entries)

    @cached_property
    def digests(self) -> list[bytes]:
        """For each entry, a hash of all that decides it."""
        digest, digests = hashlib.blake2b(ascii((self._salt, self.top)).encode(), digest_size=16), []
        for key in self._keys:
            digest.update(b"%d," % key)
            digests.append(digest.digest())
        return digests[1:]


class ScoreCache:
    """The logprobs of recent prompts. A scored prompt skips only the rows whose logprobs are here.

    It grows with the prefix cache, and the least recently used entries leave first.
    """

    def __init__(self, cached_tokens: int) -> None:
        self.budget_bytes, self.used_bytes = min(cached_tokens * _BYTES_PER_CACHED_TOKEN, _MOST_BYTES), 0
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()

    def recall(self, scores: PromptScores) -> None:
        """Adds the next of a prompt's entries, for as long as they are here."""
        while scores.num_missing and (packed := self._entries.get(digest := scores.digests[len(scores.entries)])):
            self._entries.move_to_end(digest)
            chosen, *top = struct.unpack(_layout((len(packed) - 8) // 12), packed)
            scores.entries.append(Logprobs(chosen, list(zip(top[::2], top[1::2], strict=True))))
            scores.num_remembered = len(scores.entries)

    def remember(self, scores: PromptScores) -> None:
        for index in range(scores.num_remembered, len(scores.entries)):
            (chosen, top), digest = scores.entries[index], scores.digests[index]
            if digest not in self._entries:
                self._entries[digest] = struct.pack(_layout(len(top)), chosen, *chain.from_iterable(top))
                self.used_bytes += _ENTRY_BYTES + len(self._entries[digest])
            while self.used_bytes > self.budget_bytes:
                self.used_bytes -= _ENTRY_BYTES + len(self._entries.popitem(last=False)[1])
        scores.num_remembered = len(scores.entries)


def choose_scoring_positions(
    scores: PromptScores, resumed_at: int, boundaries: Iterable[int], followers: Sequence[int]
) -> list[int]:
    """Where a scored prompt's state is to be kept. `followers` are where the prompts that wait for it will resume."""
    positions, known = [resumed_at, *boundaries, *followers], len(scores.entries)
    guesses = (known + scores.num_missing + 1 - distance for distance in _GUESSED_TOKENS)
    for place in (known, *(guess for guess in guesses if guess > max([known, *followers]))):
        if not any(0 <= place - position <= _CLOSE_TOKENS for position in positions):
            positions.append(place)
    return positions[1:]


def _layout(num_top: int) -> str:
    return "<d" + "id" * num_top
