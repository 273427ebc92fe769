"""Times a drafting engine against a plain one. A machine's speed drifts within seconds, so their turns are short."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outrider import LLM, Result, SamplingParams
from outrider.service import GenerationRequest

TURN_SECONDS = 0.1
_REST_SECONDS = 0.003  # in which the other engine's threads stop spinning


class Lap(NamedTuple):
    """What one batch of requests took, after its first tokens."""

    num_tokens: int
    num_steps: int  # of the drafting engine, once for each sequence in them
    plain_seconds: float
    drafted_seconds: float


def figures(laps: Sequence[Lap]) -> dict[str, float]:
    num_tokens, num_steps, plain_seconds, drafted_seconds = map(sum, zip(*laps, strict=True))
    return {
        "tokens a step": num_tokens / num_steps,
        "speed over plain decoding": plain_seconds / drafted_seconds,
    }


class Entrant:
    """A batch of requests on an engine that this thread steps. Its own thread must never have been given a job."""

    def __init__(self, llm: LLM, prompts: Sequence[list[int]], params: Sequence[SamplingParams]) -> None:
        service, caller = llm._service, object()
        self._engine, self.seconds = service.engine, 0.0
        requests = (GenerationRequest([prompt], each) for prompt, each in zip(prompts, params, strict=True))
        self._generations = [generation for request in requests for generation in service.prepare(request)]
        for generation in self._generations:
            self._engine.add(generation.engine_request(), caller)
        while not self.num_tokens and self.is_running:
            self._engine.step()

    @property
    def num_tokens(self) -> int:
        return sum(generation.num_tokens for generation in self._generations)

    @property
    def num_steps(self) -> int:
        """After the first token. A step ends with a token that was not drafted, or with a reply's last."""
        return sum(not drafted for each in self._generations for drafted in [*each._drafted[:-1], False][1:])

    @property
    def is_running(self) -> bool:
        return not self._engine.is_idle

    def take_turn(self) -> None:
        time.sleep(_REST_SECONDS)
        began = now = time.perf_counter()
        while self.is_running and now - began < TURN_SECONDS:
            self._engine.step()
            now = time.perf_counter()
        self.seconds += now - began

    def finish(self) -> list[Result]:
        while self.is_running:
            self._engine.step()
        return [generation.result() for generation in self._generations]


@dataclass(frozen=True)
class Race:
    """Two engines of one model."""

    plain: LLM
    drafted: LLM

    def run(self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]) -> tuple[list[Result], Lap]:
        """The next turn goes to the engine that is behind, so both write each passage at about the same time."""
        plain, drafted = entrants = [Entrant(llm, prompts, params) for llm in (self.plain, self.drafted)]
        while running := [entrant for entrant in entrants if entrant.is_running]:
            min(running, key=lambda entrant: entrant.num_tokens).take_turn()
        results = drafted.finish()
        if [each.token_ids for each in plain.finish()] != [each.token_ids for each in results]:
            raise SystemExit("Speculation changed a token.")
        num_tokens = sum(len(result.token_ids) - 1 for result in results)
        return results, Lap(num_tokens, drafted.num_steps, plain.seconds, drafted.seconds)
