"""Depth and the choice of drafter, on a simulated machine with a clock of its own."""

import random

import numpy as np
import pytest

from outrider.runner import Capacity
from outrider.speculation.drafter import Drafter
from outrider.speculation.drafters.ngram import NgramDrafter, NgramIndex
from outrider.speculation.proposer import SequenceHandle
from outrider.speculation.speculator import AcceptedRows, Speculator

VOCAB, LENGTH = 50_000, 1500


class Machine:
    """A plain step of one sequence takes a second, give or take a tenth."""

    def __init__(self, row_seconds, text=None):
        self.now, self.row_seconds, self.random = 0.0, row_seconds, random.Random(0)
        self.text = text or self.random.choices(range(VOCAB), k=LENGTH + 20)

    def speed_up(self, proposers, num_seqs=1):
        speculator = Speculator(proposers, VOCAB, None, lambda: self.now)
        outputs = [self.text[:1] for _ in range(num_seqs)]
        running = [speculator.start(tokens, SequenceHandle(slot, [], None)) for slot, tokens in enumerate(outputs)]
        while max(map(len, outputs)) < LENGTH:
            speculator.propose([(sequence, 16) for sequence in running])
            num_rows = sum(1 + len(sequence.drafts) for sequence in running)
            self.now += (1 + self.row_seconds * (num_rows - 1)) * self.random.uniform(0.9, 1.1)
            fed = []
            for sequence, tokens in zip(running, outputs, strict=True):
                start = len(tokens) - 1
                for draft in [*sequence.drafts, None]:
                    tokens.append(self.text[len(tokens)])
                    if draft != tokens[-1]:
                        break
                fed.append(AcceptedRows(sequence, start, np.empty((len(tokens) - 1 - start, 0))))
            speculator.after_verify(fed)
        return sum(map(len, outputs)) / num_seqs * (1 + self.row_seconds * (num_seqs - 1)) / self.now


class Guesser(Drafter):
    def __init__(self, machine, chance, seconds):
        self.machine, self.chance, self.seconds, self.num_guesses = machine, chance, seconds, 0

    def propose(self, drafts):
        machine = self.machine
        for draft in drafts:
            while draft.wants_more:
                position = len(draft.context.tokens) + len(draft.tokens)
                draft.add(machine.text[position] if machine.random.random() < self.chance(position) else 0)
                machine.now += self.seconds
                self.num_guesses += 1


@pytest.mark.parametrize("num_seqs", [1, 8])
@pytest.mark.parametrize("row_seconds", [0.02, 0.15, 0.8])
@pytest.mark.parametrize("guess_seconds", [0.01, 0.1, 0.6])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.9])
def test_the_depth_is_nearly_the_best_fixed_one_and_never_loses_time(chance, guess_seconds, row_seconds, num_seqs):
    plain = 1 + row_seconds * (num_seqs - 1)
    best = max(
        sum(chance**i for i in range(depth + 1)) * plain / (plain + depth * num_seqs * (row_seconds + guess_seconds))
        for depth in range(17)
    )
    machine = Machine(row_seconds)
    assert machine.speed_up([Guesser(machine, lambda _: chance, guess_seconds)], num_seqs) > max(0.97, 0.88 * best)


def test_a_drafter_that_rested_comes_back_when_it_is_good_again():
    machine = Machine(0.1)
    assert machine.speed_up([Guesser(machine, lambda position: 0.95 * (position > 300), 0.1)]) > 1.5


def test_a_long_copy_is_left_to_the_ngram_and_the_rest_to_the_head():
    fresh = Machine(0).text
    guesses = []
    for text in (fresh, fresh[:100] * 16):
        machine = Machine(0.05, text)
        head = Guesser(machine, lambda _: 0.6, 0.08)
        speed_up = machine.speed_up([NgramDrafter(Capacity(LENGTH, 1, 1, 1, 16)), head])
        assert speed_up > (1.4 if text is fresh else 4)
        guesses.append(head.num_guesses)
    assert guesses[1] < guesses[0] / 8


def expected_next(tokens):
    index = NgramIndex(tokens, np.zeros(4096, np.int32).data)
    index.extend(len(tokens))
    return tokens[index.source] if index.source else None


def test_the_ngram_follows_the_longest_match_and_picks_a_copy_up_after_an_edit():
    assert expected_next([1, 2, 3]) is None
    assert expected_next([1, 2, 3, 4, 50, 9, 4, 60, 1, 2, 3, 4]) == 50
    original = [*range(100, 110), 7, 8, *range(110, 120), 8, 55]
    assert expected_next([*original, *range(100, 110), 99, 8]) == 110


def test_the_ngrams_work_per_token_does_not_grow_with_the_context():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    def reads_per_token(length):
        tokens = Counted(random.Random(0).choices(range(3), k=length))
        NgramIndex(tokens, np.zeros(1 << 17, np.int32).data).extend(length)
        return tokens.reads / length

    assert reads_per_token(20_000) < 1.5 * reads_per_token(2_000)
