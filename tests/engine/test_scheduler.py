"""The scheduler alone, with a stand-in for the step."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from outrider.engine.scheduler import Scheduler
from outrider.engine.sequence import Sequence
from outrider.runner import Capacity

BLOCK, CONTEXT = 4, 40


def new_scheduler(max_seqs=4, prefill_chunk=8, kv_blocks=100, max_draft_tokens=0):
    return Scheduler(Capacity(CONTEXT, max_seqs, prefill_chunk, kv_blocks, max_draft_tokens), BLOCK)


def add(scheduler, prompt_tokens, new_tokens=5, caller=None):
    listener, params = SimpleNamespace(cancelled=False), SimpleNamespace(prompt_logprobs=None)
    request = SimpleNamespace(prompt=[0] * prompt_tokens, params=params, listener=listener, images=None)
    max_length = min(prompt_tokens + new_tokens, CONTEXT)
    sequence = Sequence(request, None, [0] * prompt_tokens, max_length, caller=caller or object())
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    batch = scheduler.schedule()
    for sequence, num_tokens in batch:
        sequence.num_fed += num_tokens
        assert len(sequence.blocks) * BLOCK >= sequence.num_fed
        if not sequence.num_unfed:
            sequence.tokens.append(0)
        if len(sequence.tokens) == sequence.max_length:
            scheduler.remove(sequence)
    return batch


def test_a_long_prompt_runs_in_chunks_beside_those_that_decode():
    scheduler = new_scheduler()
    short = add(scheduler, 2)
    step(scheduler)
    long = add(scheduler, 20)
    assert [step(scheduler) for _ in range(3)] == [[(short, 1), (long, size)] for size in (4, 4, 4)]


def test_a_short_prompt_runs_in_the_next_step_and_the_long_one_then_has_full_steps_again():
    scheduler = new_scheduler(prefill_chunk=8)
    long = add(scheduler, 39)
    assert step(scheduler) == [(long, 8)]
    short = add(scheduler, 3, new_tokens=2)
    assert [step(scheduler) for _ in range(3)] == [[(long, 1), (short, 3)], [(long, 4), (short, 1)], [(long, 8)]]


def test_short_prompts_without_end_do_not_starve_a_long_one():
    scheduler = new_scheduler(prefill_chunk=8)
    long = add(scheduler, 39)
    for _ in range(39):
        step(scheduler)
        add(scheduler, 8, new_tokens=1)
    assert len(long.tokens) > 39


def test_a_request_of_many_prompts_lets_another_pass():
    scheduler = new_scheduler(prefill_chunk=8, max_seqs=8)
    for _ in range(7):
        add(scheduler, 4, caller="batch")
    step(scheduler)
    late = add(scheduler, 4)
    assert (late, 4) in step(scheduler)


@given(
    prompts=st.lists(st.integers(2, CONTEXT - 6), min_size=1, max_size=8),
    max_seqs=st.integers(1, 8),
    prefill_chunk=st.integers(1, 20),
)
def test_a_batch_has_full_steps_in_order(prompts, max_seqs, prefill_chunk):
    scheduler = new_scheduler(max_seqs, prefill_chunk)
    for size in prompts:
        add(scheduler, size, caller="batch")
    while scheduler.running or scheduler.waiting:
        unfed = {sequence: sequence.num_unfed for sequence in [*scheduler.running, *scheduler.waiting][:max_seqs]}
        sizes, left = dict(step(scheduler)), prefill_chunk
        for sequence, count in unfed.items():
            assert sizes.get(sequence, 0) == (min(count, left) if count > 1 else 1)
            left -= min(count, left) * (count > 1)


def test_the_youngest_is_preempted_and_keeps_its_place_in_the_queue():
    scheduler = new_scheduler(kv_blocks=10, prefill_chunk=40)
    old, young, last = add(scheduler, 20), add(scheduler, 20), add(scheduler, 1)
    step(scheduler)
    assert step(scheduler) == [(old, 1)]
    assert list(scheduler.waiting) == [young, last]
    assert (young.preemptions, young.num_fed, young.blocks) == (1, 0, [])


def test_drafts_take_only_free_blocks_and_give_them_back():
    scheduler = new_scheduler(kv_blocks=10, prefill_chunk=40, max_draft_tokens=16)
    first, second = add(scheduler, 14, 26), add(scheduler, 14, 26)
    step(scheduler)
    assert [scheduler.make_room_for_drafts(sequence) for sequence in (first, second)] == [9, 1]
    scheduler.drop_spare_blocks(first)
    assert scheduler.blocks.num_free == 2


@given(
    shapes=st.lists(st.tuples(st.integers(1, CONTEXT - 1), st.integers(1, CONTEXT), st.none() | st.integers(0, 30))),
    max_seqs=st.integers(1, 5),
    prefill_chunk=st.integers(1, 20),
    kv_blocks=st.integers(CONTEXT // BLOCK, 20),
    steps_apart=st.integers(0, 2),
)
def test_every_request_ends_and_nothing_is_shared_or_lost(shapes, max_seqs, prefill_chunk, kv_blocks, steps_apart):
    scheduler = new_scheduler(max_seqs, prefill_chunk, kv_blocks)
    sequences = []
    for prompt, new, cancel_at in shapes:
        sequences.append((add(scheduler, prompt, new), cancel_at))
        for _ in range(steps_apart):
            step(scheduler)
    for index in range(2 * CONTEXT * len(shapes) + 1):
        for sequence, cancel_at in sequences:
            sequence.request.listener.cancelled |= cancel_at == index
        batch = step(scheduler)
        assert sum(size for _, size in batch if size > 1) <= prefill_chunk
        blocks = [block for sequence in scheduler.running for block in sequence.blocks]
        assert len(set(blocks)) == len(blocks) == kv_blocks - scheduler.blocks.num_free
        assert len({sequence.slot for sequence in scheduler.running}) == max_seqs - scheduler.slots.num_free
        if not scheduler.running and not scheduler.waiting:
            break
    assert all(s.is_cancelled or len(s.tokens) == s.max_length for s, _ in sequences)
    assert scheduler.blocks.num_free == kv_blocks
