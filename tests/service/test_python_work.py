"""Python work that a request must not cause. It is counted, not timed."""

import random
import sys
import tracemalloc

import numpy as np
import pytest

from outrider import SamplingParams
from outrider.text import chat
from tests.support import TINY
from tests.support.chats import chat_prompt, user
from tests.support.stepping import add, open_service, prepare


def work_of_a_step(engine):
    """The lines that it ran, and the most bytes that it held, which shows a copy made in one line."""
    num_lines = 0

    def count(*_):
        nonlocal num_lines
        num_lines += 1
        return count

    tracer = sys.gettrace()
    tracemalloc.start()
    sys.settrace(count)
    try:
        engine.step()
        return num_lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(tracer)
        tracemalloc.stop()


@pytest.mark.parametrize(
    "options", [{"speculate": "ngram"}, {"speculate": "mtp", "draft_vocab": 512}, {"draft_model": TINY}], ids=str
)
def test_a_decode_step_does_no_more_in_a_long_context(options):
    params = SamplingParams(max_tokens=80, ignore_eos=True, temperature=0, repetition_penalty=1.1, stop=["e~"])
    medians = []
    with open_service(TINY, **options, draft_tokens=1, max_seqs=1) as service:
        for length in (100, 3000):
            generation = add(service, random.Random(length).choices(range(2000), k=length), params, streams=True)
            while not generation.take():
                service.engine.step()
            medians.append(np.median([work_of_a_step(service.engine) for _ in range(15)], axis=0))
            generation.cancel()
    (short_lines, short_bytes), (long_lines, long_bytes) = medians
    assert long_lines < short_lines + 1000  # a loop over the tokens would add 2,900
    assert long_bytes < short_bytes + 8000  # and a copy of them 23,000


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_boundaries_are_sought_only_for_the_cache_and_once(monkeypatch, prefix_cache):
    calls, find = [], chat.find_boundaries
    monkeypatch.setattr(chat, "find_boundaries", lambda *args: calls.append(args) or find(*args))
    with open_service(TINY, prefix_cache=prefix_cache) as service:
        prompt = chat_prompt(service.prompts, [user("Hi")])
        assert not calls
        requests = [prepare(service, prompt, SamplingParams()).engine_request() for _ in range(2)]
    assert (len(calls), bool(requests[1].boundaries)) == (prefix_cache, prefix_cache)
