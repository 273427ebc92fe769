"""An agent's session, against any server of OpenAI's completions."""

import time
from itertools import count
from typing import Any

from benchmarks.engines import Run, Timer
from benchmarks.errors import BenchmarkError
from benchmarks.servers import Server
from benchmarks.works import Agent

NEAR_TOKENS = 16  # an engine may resume this far short of a prompt's end
# Random weights would write stray bytes, and ik_llama.cpp refuses to send an answer that is not UTF-8.
_ONE_WORD = {"1000": 100}


def agent_timer(server: Server) -> Timer:
    sessions = count()

    def timer(work: Agent) -> Run:
        prompts = work.prompts(next(sessions))
        fields = {"model": "any", "max_tokens": work.answer_tokens, "temperature": 0, "ignore_eos": True}
        fields["logit_bias"] = _ONE_WORD
        began = time.perf_counter()
        replies = [server.ask("/v1/completions", fields | {"prompt": prompt}) for prompt in prompts]
        seconds = time.perf_counter() - began
        counts = check_session(work, replies)
        return Run(counts["generated"], seconds, counts)

    return timer


def check_session(work: Agent, replies: list[Any]) -> dict[str, int]:
    """The tokens computed and generated. Refuses a session that skipped work, or that missed its cache."""
    counts, known = {"prefilled": 0, "generated": 0}, 0
    for turn, reply in enumerate(replies, 1):
        try:
            usage = reply["usage"]
            found = usage["prompt_tokens"], usage["completion_tokens"]
            cached = usage["prompt_tokens_details"]["cached_tokens"]
        except (LookupError, TypeError):
            raise BenchmarkError(f"The reply has no token counts: {str(reply)[:500]}") from None
        length = work.system_tokens + turn * work.added_tokens
        if found != (length, work.answer_tokens) or abs(cached - known) > NEAR_TOKENS:
            raise BenchmarkError(
                f"Turn {turn} should have {length} prompt tokens, about {known} of them cached, "
                f"and {work.answer_tokens} of output. The server reports {usage}."
            )
        counts["prefilled"] += length - cached
        counts["generated"] += work.answer_tokens
        known = length
    return counts
