"""A prompt's boundaries cost renderings of the template, so they are found only when they are needed."""

import pytest

from outrider import SamplingParams
from outrider.text import chat
from tests.support import TINY
from tests.support.chats import chat_prompt, user
from tests.support.stepping import open_service, prepare


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_boundaries_are_sought_only_for_the_cache_and_once(monkeypatch, prefix_cache):
    calls, find = [], chat.find_boundaries
    monkeypatch.setattr(chat, "find_boundaries", lambda *args: calls.append(args) or find(*args))
    with open_service(TINY, prefix_cache=prefix_cache) as service:
        prompt = chat_prompt(service.prompts, [user("Hi")])
        assert not calls
        requests = [prepare(service, prompt, SamplingParams()).engine_request() for _ in range(2)]
    assert (len(calls), bool(requests[1].boundaries)) == (prefix_cache, prefix_cache)
