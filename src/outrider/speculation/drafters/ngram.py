"""Drafts by copying what followed an earlier occurrence of the sequence's last tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from outrider.host import reserve
from outrider.runner import Capacity, RunnerPlan
from outrider.speculation.drafter import Drafter, DrafterSpec, Parts, Setup
from outrider.speculation.proposer import Context, Draft
from outrider.state.plan import PlanItem

_SIZES = (1, 2, 4, 8)
_MULTIPLIER, _MODULUS = 1_000_003, 2**31 - 1
_LONGEST_CHECK = 32
_MOST_BUCKETS = 1 << 17
# An edit replaces a few tokens, and the copy then goes on close to where it broke off.
_LEAST_COPY, _LONGEST_EDIT = 6, 12


class NgramIndex:
    """Follows one growing list of tokens, at a constant cost for each."""

    def __init__(self, tokens: Sequence[int], table: memoryview) -> None:
        self.source = 0  # the position of the token that is expected next, or 0
        self.strength = 0  # about how many tokens before it match
        self._tokens = tokens
        self._table = table  # zeroed; by an n-gram's hash, where it last ended. A hit is checked against the tokens.
        self._end = 0
        self._broke_at, self._broke_from = -_LONGEST_EDIT, 0

    def extend(self, end: int) -> None:
        if end - self._end > 2 * _LONGEST_CHECK:  # a prompt: only its last tokens decide what is followed
            self._file(end - _LONGEST_CHECK)
        for position in range(self._end, end):
            self._follow(position)
            self._look_up(position + 1)
        self._end = max(self._end, end)

    def _file(self, end: int) -> None:
        """Does to the table, at once, what `_look_up` would."""
        first = max(self._end - _SIZES[-1], 0)
        tokens, table = np.array(self._tokens[first:end], np.int64), np.frombuffer(self._table, np.int32)
        hashes = np.zeros_like(tokens)
        for size in range(1, _SIZES[-1] + 1):
            hashes = (hashes[size > 1 :] * _MULTIPLIER + tokens[: len(tokens) - size + 1] + 1) % _MODULUS
            if size in _SIZES:
                np.maximum.at(table, hashes % len(table), np.arange(first + size, end + 1, dtype=np.int32))
        self._end, self.source, self.strength = end, 0, 0

    def _follow(self, position: int) -> None:
        tokens = self._tokens
        if self.source and tokens[self.source] == tokens[position]:
            self.source, self.strength = self.source + 1, self.strength + 1
            return
        if self.strength >= _LEAST_COPY:
            self._broke_at, self._broke_from = position, self.source
        self.source = self.strength = 0
        if position - self._broke_at < _LONGEST_EDIT:
            for candidate in range(self._broke_from, min(self._broke_from + _LONGEST_EDIT, position)):
                if tokens[candidate] == tokens[position]:
                    self.source, self.strength = candidate + 1, 2 + self._match(candidate + 1, position + 1)
                    return

    def _look_up(self, end: int) -> None:
        code = 0
        for size in range(1, min(_SIZES[-1], end) + 1):
            code = (code * _MULTIPLIER + self._tokens[end - size] + 1) % _MODULUS
            if size in _SIZES:
                bucket = code % len(self._table)
                earlier, self._table[bucket] = self._table[bucket], end
                is_worth_checking = self.strength < _SIZES[-1] and earlier < end
                if is_worth_checking and (length := self._match(earlier, end)) > self.strength:
                    self.source, self.strength = earlier, length

    def _match(self, earlier: int, end: int) -> int:
        length = 0
        while (
            length < min(earlier, _LONGEST_CHECK)
            and self._tokens[earlier - length - 1] == self._tokens[end - length - 1]
        ):
            length += 1
        return length


@dataclass(frozen=True)
class NgramSpec(DrafterSpec):
    """Chosen by `auto` for every model, as it needs no weights."""

    mode = "ngram"
    label = "ngram"

    @classmethod
    def choose(cls, setup: Setup) -> Self | None:
        return cls() if setup.speculate in ("auto", cls.mode) else None

    def plan(self, target: RunnerPlan) -> list[PlanItem]:
        buckets = _num_buckets(target.capacity)
        return [PlanItem("ngram", 4 * buckets * target.capacity.max_seqs, f"{buckets:,} buckets per slot")]

    def build(self, parts: Parts) -> Drafter:
        return NgramDrafter(parts.target.plan.capacity)


class NgramDrafter(Drafter):
    """Keeps an `NgramIndex` for each slot, and copies from where it points."""

    is_lookup = True
    needs_outcomes = False
    reads_hidden = False

    def __init__(self, capacity: Capacity) -> None:
        tables = reserve(4 * _num_buckets(capacity) * capacity.max_seqs)
        self._tables = tables.view(np.int32).reshape(capacity.max_seqs, -1)

    def new_state(self, context: Context) -> NgramIndex:
        table = self._tables[context._handle.slot]
        table.fill(0)
        return NgramIndex(context.tokens, table.data)

    def propose(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            tokens, index = draft.context.tokens, draft.context.state
            index.extend(len(tokens))
            while index.source and draft.wants_more:
                # A copy that reaches the end goes on into its own guesses.
                source, strength = index.source + len(draft.tokens), index.strength + len(draft.tokens)
                token = tokens[source] if source < len(tokens) else draft.tokens[source - len(tokens)]
                draft._add(token, strength / (strength + 3))


def _num_buckets(capacity: Capacity) -> int:
    return min(4 * len(_SIZES) * capacity.max_context, _MOST_BUCKETS)
