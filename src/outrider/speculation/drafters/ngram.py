"""Drafts by copying what followed an earlier occurrence of the sequence's last tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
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
# Most often it replaces one, such as a number, which may come again soon. These strengths are for such guesses.
_AFTER_SWAP, _SWAPPED_AGAIN, _SWAP_REACH = 2, 3, 16


class NgramIndex:
    """Follows one growing list of tokens, at a constant cost for each."""

    def __init__(self, tokens: Sequence[int], table: memoryview) -> None:
        self.source = 0  # the position of the token that is expected next, or 0
        self.strength = 0  # about how many tokens before it match
        self._tokens = tokens
        self._table = table  # zeroed; by an n-gram's hash, where it last ended. A hit is checked against the tokens.
        self._end = 0
        self._broke_at, self._broke_from = -_LONGEST_EDIT, 0
        self._swap = -1, -1  # where the copy last broke: the source's token, and the one that came
        self._is_past_swap = False  # `source` takes the last token for a replacement, which nothing has confirmed

    def extend(self, end: int) -> None:
        if end - self._end > 2 * _LONGEST_CHECK:  # a prompt: only its last tokens decide what is followed
            self._file(end - _LONGEST_CHECK)
        for position in range(self._end, end):
            self._follow(position)
            self._look_up(position + 1)
        self._end = max(self._end, end)

    def guesses(self) -> Iterator[tuple[int, int]]:
        """The tokens that are expected next, without end, each with its strength. There must be a `source`."""
        tokens, copied, strength = self._tokens, list[int](), self.strength
        for source in count(self.source):
            # A copy that reaches the end goes on into its own guesses.
            token = tokens[source] if source < len(tokens) else copied[source - len(tokens)]
            is_swapped = token == self._swap[0] and 0 < source - self._broke_from < _SWAP_REACH
            copied.append(self._swap[1] if is_swapped else token)
            yield copied[-1], min(strength, _SWAPPED_AGAIN) if is_swapped else strength
            strength = max(strength + 1, _LEAST_COPY * self._is_past_swap)

    def _file(self, end: int) -> None:
        """Does to the table, at once, what `_look_up` would."""
        first = max(self._end - _SIZES[-1], 0)
        tokens, table = np.array(self._tokens[first:end], np.int64), np.frombuffer(self._table, np.int32)
        hashes = np.zeros_like(tokens)
        for size in range(1, _SIZES[-1] + 1):
            hashes = (hashes[size > 1 :] * _MULTIPLIER + tokens[: len(tokens) - size + 1] + 1) % _MODULUS
            if size in _SIZES:
                np.maximum.at(table, hashes % len(table), np.arange(first + size, end + 1, dtype=np.int32))
        self._end, self.source, self.strength, self._is_past_swap = end, 0, 0, False

    def _follow(self, position: int) -> None:
        tokens, source, was_past_swap, self._is_past_swap = self._tokens, self.source, self._is_past_swap, False
        if source and (tokens[source] == tokens[position] or (tokens[source], tokens[position]) == self._swap):
            self.source, self.strength = source + 1, max(self.strength + 1, _LEAST_COPY * was_past_swap)
            return
        if has_broken := self.strength >= _LEAST_COPY:
            self._broke_at, self._broke_from, self._swap = position, source, (tokens[source], tokens[position])
        self.source = self.strength = 0
        if position - self._broke_at < _LONGEST_EDIT:
            for candidate in range(self._broke_from, min(self._broke_from + _LONGEST_EDIT, position)):
                if tokens[candidate] == tokens[position]:
                    self.source, self.strength = candidate + 1, 2 + self._match(candidate + 1, position + 1)
                    return
        if has_broken:
            self.source, self.strength, self._is_past_swap = source + 1, _AFTER_SWAP, True

    def _look_up(self, end: int) -> None:
        code, table, checked = 0, self._table, 0
        for size, token in enumerate(self._tokens[max(end - _SIZES[-1], 0) : end][::-1], 1):
            code = (code * _MULTIPLIER + token + 1) % _MODULUS
            if size in _SIZES:
                bucket = code % len(table)
                earlier, table[bucket] = table[bucket], end
                is_worth_checking = 0 < earlier < end and earlier != checked and self.strength < _SIZES[-1]
                checked = earlier
                if is_worth_checking and (length := self._match(earlier, end)) > self.strength:
                    self.source, self.strength, self._is_past_swap = earlier, length, False

    def _match(self, earlier: int, end: int) -> int:
        tokens, length, most = self._tokens, 0, min(earlier, _LONGEST_CHECK)
        while length < most and tokens[earlier - length - 1] == tokens[end - length - 1]:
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
            index: NgramIndex = draft.context.state
            index.extend(len(draft.context.tokens))
            for token, strength in index.guesses() if index.source else ():
                draft._add(token, strength / (strength + 3))
                if not draft.wants_more:
                    break


def _num_buckets(capacity: Capacity) -> int:
    return min(4 * len(_SIZES) * capacity.max_context, _MOST_BUCKETS)
