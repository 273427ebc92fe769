"""What Python does in a decode step does not grow with the context."""

import sys
import tracemalloc
from statistics import median

import numpy as np
import pytest

from outrider import SamplingParams
from tests.support import TINY
from tests.support.stepping import add, open_service

SHORT, LONG, STEPS = 400, 4000, 15


def count_work(function):
    """The lines that it runs, and the most bytes that it holds, which shows a copy made within one line."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    outer = sys.gettrace()
    tracemalloc.start()
    sys.settrace(trace)
    try:
        function()
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(outer)
        tracemalloc.stop()


def usual_step(service, length):
    engine = service.engine
    prompt = np.random.default_rng(length).integers(203, size=length).tolist()
    # Every token is "e", so that the steps are alike, and each may begin the stop string.
    [token] = service.prompts.from_raw("e")
    params = SamplingParams(max_tokens=8 * STEPS, seed=0, logit_bias={token: 100}, repetition_penalty=1.1, stop=["e~"])
    add(service, prompt, params, streams=True)
    while not engine.scheduler.running or len(engine.scheduler.running[0].tokens) < length + 8:
        engine.step()
    lines, sizes = zip(*(count_work(engine.step) for _ in range(STEPS)), strict=True)
    while not engine.is_idle:
        engine.step()
    return median(lines), median(sizes)


@pytest.mark.parametrize(
    "options",
    [
        *({"speculate": mode} for mode in ("off", "ngram", "memory")),
        {"speculate": "mtp", "draft_vocab": 512},
        {"draft_model": TINY},
    ],
    ids=["off", "ngram", "memory", "mtp", "draft"],
)
def test_a_step_is_no_more_work_at_ten_times_the_context(options):
    with open_service(TINY, **options, draft_tokens=2, max_seqs=1) as service:
        (short_lines, short_bytes), (long_lines, long_bytes) = (usual_step(service, size) for size in (SHORT, LONG))
    # A visit to each added block, or a copy of their list, is more than this.
    added_blocks = (LONG - SHORT) // 32
    assert long_lines - short_lines < added_blocks
    assert long_bytes - short_bytes < 8 * added_blocks
