"""What `outrider bench` measures. A new row is a function that makes one run, and an entry in `ROWS`."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from uuid import uuid4

from outrider.cli.bench_costs import Step, decode_steps, prefill_steps
from outrider.results import Result, Stats
from outrider.runner import Capacity
from outrider.sampling import SamplingParams
from outrider.service import GenerationRequest, Service
from outrider.text import Conversation

_PLAIN: Mapping[str, Any] = {"prefix_cache": False, "speculate": "off"}
_QUESTION_TOKENS = 400
_EDIT = """Rename the function to `parse_settings` and print the whole function again.

```python
def read(lines):
    settings = {}
    for number, line in enumerate(lines, 1):
        line = line.split("#")[0].strip()
        if not line:
            continue
        if "=" not in line:
            raise ValueError(f"line {number} has no equals sign")
        key, value = line.split("=", 1)
        settings[key.strip().lower()] = value.strip()
    return settings
```"""


@dataclass(frozen=True)
class Run:
    """One timed run of a row."""

    num_tokens: int
    seconds: float
    kernel_seconds: Mapping[str, float] | None  # by kind of kernel, within `seconds`; None if that is not known
    stats: Sequence[Stats] = ()  # of a row about speculation
    steps: Sequence[Step] = ()  # that `kernel_seconds` covers


@dataclass(frozen=True, kw_only=True)
class Row:
    """One kind of work to measure."""

    name: str
    work: str
    run: Callable[[Service], Run]
    context_tokens: int
    num_seqs: int = 1
    is_default: bool = True
    # Engine options that replace the user's. Rows that follow each other with equal options share a loaded model.
    options: Mapping[str, Any] = field(default_factory=lambda: _PLAIN)

    def skip_reason(self, capacity: Capacity) -> str | None:
        if capacity.max_context < self.context_tokens:
            return f"needs a context of {self.context_tokens:,} tokens, not {capacity.max_context:,}"
        if capacity.max_seqs < self.num_seqs:
            return f"needs --max-seqs {self.num_seqs}, not {capacity.max_seqs}"
        return None


def _generate(service: Service, *, prompt_tokens: int, max_tokens: int, num_seqs: int = 1) -> tuple[Run, list[Result]]:
    """A run on random prompts. It counts the output tokens, over the whole time that a caller waits."""
    rng = random.Random(0)
    prompts = [rng.choices(range(service.prompts.vocab_size), k=prompt_tokens) for _ in range(num_seqs)]
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=0)
    generations = service.prepare(GenerationRequest(prompts, params))
    service.engine.take_kernel_seconds()
    began = time.perf_counter()
    service.start(generations)
    results = [generation.result() for generation in generations]
    seconds = time.perf_counter() - began
    num_tokens = sum(len(result.token_ids) for result in results)
    return Run(num_tokens, seconds, service.engine.take_kernel_seconds() or None), results


def _prefill(service: Service) -> Run:
    run, [result] = _generate(service, prompt_tokens=512, max_tokens=1)
    steps = prefill_steps(512, service.plan.capacity.prefill_chunk)
    return replace(run, num_tokens=result.stats.prompt_tokens, steps=steps)


def _decode(service: Service) -> Run:
    # After a prompt of one token, every step is a decode step.
    return replace(_generate(service, prompt_tokens=1, max_tokens=64)[0], steps=decode_steps(0, 64))


def _long_decode(service: Service) -> Run:
    # The warm-up leaves the prompt in the prefix cache, all but its last token, so every later step is a decode step.
    run, [result] = _generate(service, prompt_tokens=4096 + 1, max_tokens=32)
    if result.stats.cached_tokens == 4096:
        return replace(run, steps=decode_steps(4096, 32))
    return Run(run.num_tokens - 1, result.stats.decode_seconds, None)  # the first token came from a prefill


def _batch(service: Service) -> Run:
    return replace(_generate(service, prompt_tokens=1, max_tokens=32, num_seqs=8)[0], steps=decode_steps(0, 32, 8))


def _answer(service: Service, question: str) -> Run:
    """Greedy decoding of real text, on which drafts are worth what they are in use."""
    prompts = service.prompts
    if prompts.template:
        prompt = prompts.build(Conversation([{"role": "user", "content": question}]))
    else:
        prompt = prompts.build(question if prompts.tokenizer else [c % prompts.vocab_size for c in question.encode()])
    salt = uuid4().hex if "memory" in service.plan.drafter_names else None  # or it would recall the last run's answer
    params = SamplingParams(max_tokens=1 + 96, temperature=0, ignore_eos=True, cache_salt=salt)
    result = service.submit(GenerationRequest([prompt.token_ids[-_QUESTION_TOKENS:]], params))[0].result()
    return Run(len(result.token_ids) - 1, result.stats.decode_seconds, None, [result.stats])


def _edit_row(name: str, work: str, options: Mapping[str, Any]) -> Row:
    run = partial(_answer, question=_EDIT)
    return Row(name=name, work=work, run=run, context_tokens=_QUESTION_TOKENS + 97, options=options)


ROWS = (
    Row(name="prefill", work="512 tokens", run=_prefill, context_tokens=513),
    Row(name="decode", work="64 tokens", run=_decode, context_tokens=65),
    Row(
        name="long-decode",
        work="32 tokens after 4,096",
        run=_long_decode,
        context_tokens=4129,
        is_default=False,
        options={"speculate": "off"},
    ),
    Row(name="batch", work="8 x 32 tokens", run=_batch, context_tokens=33, num_seqs=8),
    _edit_row("plain", "96 tokens of an edit", _PLAIN),
    _edit_row("speculation", "the same, with drafts", {"prefix_cache": False}),
)
