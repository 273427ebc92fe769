"""Depth and the choice of drafter, on a simulated machine with a clock of its own."""

import random
from itertools import islice

import numpy as np
import pytest
from safetensors.numpy import load_file

from outrider import load_circuit
from outrider.runner import Capacity
from outrider.speculation.drafter import Drafter
from outrider.speculation.drafters.ngram import NgramDrafter, NgramIndex
from outrider.speculation.experts import WeightsRead
from outrider.speculation.proposer import SequenceHandle
from outrider.speculation.speculator import AcceptedRows, Speculator
from tests.support.random_model import CONFIGS

VOCAB, LENGTH = 50_000, 1500


class Machine:
    """A plain step of one sequence takes a second, give or take a tenth."""

    def __init__(self, row_seconds, text=None, weights=None):
        self.now, self.row_seconds, self.random = 0.0, row_seconds, random.Random(0)
        self.text = text or self.random.choices(range(VOCAB), k=LENGTH + 20)
        self.weights = weights or WeightsRead()

    def seconds(self, num_rows):
        return self.weights.by(num_rows) / self.weights.by(1) + self.row_seconds * (num_rows - 1)

    def speed_up(self, proposers, num_seqs=1, length=LENGTH):
        speculator = Speculator(proposers, VOCAB, None, lambda: self.now, self.weights)
        outputs = [self.text[:1] for _ in range(num_seqs)]
        running = [speculator.start(tokens, SequenceHandle(slot, [], None)) for slot, tokens in enumerate(outputs)]
        while max(map(len, outputs)) < length:
            speculator.propose([(sequence, 16) for sequence in running])
            num_rows = sum(1 + len(sequence.drafts) for sequence in running)
            self.now += self.seconds(num_rows) * self.random.uniform(0.9, 1.1)
            fed = []
            for sequence, tokens in zip(running, outputs, strict=True):
                start = len(tokens) - 1
                for draft in [*sequence.drafts, None]:
                    tokens.append(self.text[len(tokens)])
                    if draft != tokens[-1]:
                        break
                fed.append(AcceptedRows(sequence, start, np.empty((len(tokens) - 1 - start, 0))))
            speculator.after_verify(fed)
        return sum(map(len, outputs)) / num_seqs * self.seconds(num_seqs) / self.now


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


class Block(Guesser):
    block_size = 8

    def propose(self, drafts):
        for draft in drafts:
            self.machine.now += self.seconds
            for position in range(len(draft.context.tokens), len(draft.context.tokens) + self.block_size):
                draft.add(self.machine.text[position] if self.machine.random.random() < self.chance(position) else 0)


@pytest.mark.parametrize(("chance", "seconds"), [(0.8, 0.9), (0.8, 0.2), (0.3, 0.9)])
def test_a_block_drafter_is_charged_by_the_pass(chance, seconds):
    best = max(sum(chance**i for i in range(depth + 1)) / (1 + seconds + 0.05 * depth) for depth in range(9))
    machine = Machine(0.05)
    assert machine.speed_up([Block(machine, lambda _: chance, seconds)]) > max(0.97, 0.88 * best)


class Lookup(Drafter):
    """Knows the text at some positions, and says so. Elsewhere it makes a poor guess."""

    is_lookup = continues_drafts = True

    def __init__(self, machine, knows):
        self.machine, self.knows = machine, knows

    def propose(self, drafts):
        for draft in drafts:
            while draft.wants_more:
                position = len(draft.context.tokens) + len(draft.tokens)
                is_right = bool(self.knows(position)) or self.machine.random.random() < 0.25
                draft.add(self.machine.text[position] * is_right, 0.95 if self.knows(position) else 0.25)


def test_a_lookup_goes_on_from_a_heads_guess():
    def speed_up(*, has_lookup, has_head):
        machine = Machine(0.05)
        head = Guesser(machine, lambda position: 0.3 if position % 4 else 0.95, 0.05)
        return machine.speed_up([Lookup(machine, lambda position: position % 4)] * has_lookup + [head] * has_head)

    machine, lookup = Machine(0), Lookup(None, None)
    lookup.propose = lambda drafts: [draft.add(9, 0.9) for draft in drafts if draft.tokens == [7]]
    head = Guesser(machine, None, 0)
    head.propose = lambda drafts: [draft.add(7, 0.9) for draft in drafts]
    speculator = Speculator([lookup, head], VOCAB, 4)
    sequence = speculator.start([1], SequenceHandle(0, [], None))
    speculator.propose([(sequence, 4)])
    assert sequence.drafts == [7, 9]
    alone = speed_up(has_lookup=True, has_head=False), speed_up(has_lookup=False, has_head=True)
    assert speed_up(has_lookup=True, has_head=True) > 0.97 * max(alone)


def test_the_chain_takes_the_likeliest_guess_at_each_place_and_each_drafter_hears_of_its_own():
    class Scripted(Drafter):
        is_lookup = True

        def __init__(self, *guesses):
            self.guesses = guesses

        def propose(self, drafts):
            for guess in self.guesses:
                drafts[0].add(*guess)

        def after_verify(self, outcomes):
            self.heard = outcomes[0].num_drafted, outcomes[0].num_accepted

    drafters = [Scripted((1, 0.9), (5, 0.3), (6, 0.99)), Scripted((1, 0.5), (2, 0.6), (3, 0.6)), Scripted((8, 0.8))]
    speculator, tokens = Speculator(drafters, VOCAB, 4), [0]
    sequence = speculator.start(tokens, SequenceHandle(0, [], None))
    speculator.propose([(sequence, 4)])
    assert sequence.drafts == [1, 2, 3]
    tokens += [1, 2, 4]
    speculator.after_verify([AcceptedRows(sequence, 0, np.empty((3, 0)))])
    assert [drafter.heard for drafter in drafters] == [(1, 1), (3, 2), (0, 0)]


@pytest.mark.parametrize("num_seqs", [1, 8])
@pytest.mark.parametrize("experts", [(), ((1 / 16, 40),)], ids=["dense", "experts"])
def test_a_short_answer_loses_no_time_to_guesses_that_are_not_worth_their_rows(experts, num_seqs):
    speed_ups = []
    for seed in range(10):
        machine = Machine(0.1 if experts else 0.4, weights=WeightsRead(1, experts))
        machine.random.seed(seed)
        speed_ups.append(machine.speed_up([Lookup(machine, lambda _: False)], num_seqs, 100) * 99 / 100)
    assert sum(speed_ups) / 10 > 0.97


def test_a_batch_that_verifies_nothing_seldom_asks_its_lookups_and_still_finds_a_long_copy():
    machine, asked = Machine(0.15), []
    lookup = Lookup(machine, lambda position: position > 200)
    lookup.propose = lambda drafts: (asked.append(len(drafts[0].context.tokens)), Lookup.propose(lookup, drafts))
    assert machine.speed_up([lookup], 8, 200) > 0.97
    assert len(asked) < 100
    machine.now = 0
    assert machine.speed_up([lookup], 8, 600) > 1.1


def test_the_weights_that_rows_read_are_counted_from_the_circuit(random_models):
    dense, sparse = (load_circuit(random_models[family]) for family in ("llama", "qwen3_moe"))
    assert WeightsRead.of(dense).by(1) == WeightsRead.of(dense).by(9)
    tensors, config = load_file(random_models["qwen3_moe"] / "model.safetensors"), CONFIGS["qwen3_moe"]
    in_experts = sum(tensor.size for name, tensor in tensors.items() if ".experts." in name)
    total, chosen, rng = config["num_experts"], config["num_experts_per_tok"], random.Random(0)
    read = WeightsRead.of(sparse)
    for rows in (1, 2, 5):
        used = [len({expert for _ in range(rows) for expert in rng.sample(range(total), chosen)}) for _ in range(999)]
        assert read.by(rows) - read.always == pytest.approx(in_experts * np.mean(used) / total, rel=0.02)


def expected_next(tokens):
    index = NgramIndex(tokens, np.zeros(4096, np.int32).data)
    index.extend(len(tokens))
    return tokens[index.source] if index.source else None


def test_the_ngram_follows_the_longest_match_and_picks_a_copy_up_after_an_edit():
    assert expected_next([1, 2, 3]) is None
    assert expected_next([1, 2, 3, 4, 50, 9, 4, 60, 1, 2, 3, 4]) == 50
    original = [*range(100, 110), 7, 8, *range(110, 120), 8, 55]
    assert expected_next([*original, *range(100, 110), 99, 8]) == 110


def test_the_ngram_guesses_past_a_replaced_token_and_replaces_it_again():
    def line(number):
        return [*range(100, 108), number, 110, 111, number, 112]

    tokens = line(1) + line(2)[:9]
    index = NgramIndex(tokens, np.zeros(4096, np.int32).data)
    index.extend(len(tokens))
    assert [token for token, _ in islice(index.guesses(), 6)] == [110, 111, 2, 112, 100, 101]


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
