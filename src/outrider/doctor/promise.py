"""Asks for the same requests in the ways that may change only their speed."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from outrider.doctor.model_cases import OPTIONS, sampling_params
from outrider.doctor.random_checkpoint import write_random_model
from outrider.doctor.random_data import StableGenerator, token_ids
from outrider.llm import LLM
from outrider.results import Result
from outrider.speculation import Draft, Proposer

_NEW_TOKENS = 8


class Mismatch(Exception):
    """A check has failed. The message says what differed."""


class Fallible(Proposer):
    """Drafts the rest of one of some texts, but is wrong at every third position."""

    def __init__(self, texts: Sequence[list[int]]) -> None:
        self._texts = texts

    def propose(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            tokens = list(draft.context.tokens)
            text = next((text for text in self._texts if text[: len(tokens)] == tokens), [])
            for position in range(len(tokens), len(text)):
                draft.add(text[position] if position % 3 else abs(text[position] - 1))


class Trial:
    """One model and a few requests. Each way of asking must give what they get one by one, with nothing to help."""

    def __init__(self, folder: Path, family: str, length: int, options: Mapping[str, Any]) -> None:
        self._folder, self._family = folder, family
        self._options = {**OPTIONS, "max_context": length + _NEW_TOKENS, "speculate": "off", **options}
        self._prompts = [token_ids(count, f"prompt {count}") for count in (length, 9, 33)]

    def batch(self) -> None:
        self._compare(self._ask(at_once=True))

    def chunks(self) -> None:
        self._compare(self._ask(prefill_chunk=7))

    def threads(self) -> None:
        self._compare(self._ask(threads=3))

    def drafts(self) -> None:
        texts = [prompt + result.token_ids for prompt, result in zip(self._prompts, self._plain, strict=True)]
        stats = self._compare(self._ask(speculate=Fallible(texts), draft_tokens=3)).stats
        if not stats.drafted_tokens > stats.accepted_tokens > 0:
            raise Mismatch(f"{self._family} accepted {stats.accepted_tokens} of {stats.drafted_tokens} drafts")

    def cache(self) -> None:
        """The second start has only what the first left on disk."""
        options: dict[str, Any] = {"prefix_cache": True, "cache_dir": self._folder / "cache"}
        self._compare(self._ask(**options))
        if not self._compare(self._ask(**options)).stats.cached_tokens:
            raise Mismatch(f"{self._family} did not find its prompt in the cache")

    @cached_property
    def _model(self) -> Path:
        return write_random_model(self._folder / "model", self._family, StableGenerator())

    @cached_property
    def _plain(self) -> list[Result]:
        return self._ask()

    def _ask(self, *, at_once: bool = False, **changes: Any) -> list[Result]:
        params = sampling_params(_NEW_TOKENS)
        with LLM(self._model, **self._options | {"prefix_cache": False} | changes) as llm:
            if at_once:
                return llm.generate(self._prompts, params)
            return [llm.generate(prompt, own)[0] for prompt, own in zip(self._prompts, params, strict=True)]

    def _compare(self, results: Sequence[Result]) -> Result:
        """Returns the longest prompt's."""
        for field in ("token_ids", "logprobs", "top_logprobs"):
            if [getattr(result, field) for result in results] != [getattr(result, field) for result in self._plain]:
                raise Mismatch(f"{self._family} gave other {field}")
        return results[0]


WAYS: Sequence[Callable[[Trial], None]] = (Trial.batch, Trial.chunks, Trial.threads, Trial.drafts, Trial.cache)
