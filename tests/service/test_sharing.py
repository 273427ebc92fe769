"""Requests that meet in one engine."""

from threading import Event

import pytest

from outrider import SamplingParams
from outrider.text.reply import ReplyReader
from tests.support import TINY
from tests.support.stepping import open_service, prepare


def test_a_short_prompt_passes_a_long_one_that_came_during_the_same_step(monkeypatch):
    params, ended = SamplingParams(max_tokens=1), []
    with open_service(TINY, max_context=256, prefill_chunk=16) as service:
        first, long, short = (prepare(service, [token] * size, params) for token, size in [(1, 2), (2, 200), (3, 4)])
        for generation in (long, short):
            generation.watch(lambda generation=generation: generation.has_ended and ended.append(generation))
        step, entered, released = service.engine.runner.step, Event(), Event()

        def held_step(batch):
            entered.set()
            released.wait()
            return step(batch)

        monkeypatch.setattr(service.engine.runner, "step", held_step)
        service.start([first])
        entered.wait()
        service.start([long])
        service.start([short])
        released.set()
        long.result()
        short.result()
    assert ended == [short, long]


def test_a_fault_in_reading_one_reply_fails_no_other(monkeypatch):
    push = ReplyReader.push
    monkeypatch.setattr(ReplyReader, "push", lambda reader, token: 1 / 0 if token == 77 else push(reader, token))
    with open_service(TINY, max_context=64) as service:
        doomed, other = (prepare(service, "def ", SamplingParams(max_tokens=9, logit_bias={n: 100})) for n in (77, 78))
        service.start([doomed, other])
        with pytest.raises(ZeroDivisionError):
            doomed.result()
        assert other.result().token_ids == [78] * 9
