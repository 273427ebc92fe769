"""The rows that go through a peer's `llama-server`."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache, partial

from benchmarks.engines import Run, Timer
from benchmarks.engines.agent import agent_timer
from benchmarks.engines.output import Completion, parse_completion
from benchmarks.errors import BenchmarkError
from benchmarks.servers import Server, serve
from benchmarks.works import Agent, Edits, Steps

# Only the checkpoint that a hybrid resumes from, a token before the prompt's end, and no copies of whole slots.
_IK_REUSE = ["--ctx-checkpoints", 2, "--ctx-checkpoints-interval", 0, "--ctx-checkpoints-tolerance", 1, "-cram", 0]

_IK_SPECULATION = (
    "ngram-simple:n_max=16,ngram_size_n=3,ngram_size_m=16",
    "ngram-simple:n_max=32,ngram_size_n=4,ngram_size_m=32",
    "ngram-mod:n_max=16,ngram_size_n=4",
    "suffix:n_max=16,suffix_min_match_len=2",
)
_SPECULATION = (
    "ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 16",
    "ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 32",
    "ngram-mod --spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 16",
)


def kept_timer(command: list[object], is_ik: bool, stack: ExitStack) -> Timer:
    """Its server starts with the first run, and keeps the last prompt."""
    server = cache(lambda: stack.enter_context(serve([*command, *_IK_REUSE * is_ik])))
    agent = cache(lambda: agent_timer(server()))
    return lambda work: agent()(work) if isinstance(work, Agent) else _time_decode(server(), work)


def edit_timers(
    commands: Mapping[str, list[object]], requests: list[tuple[list[int], int]], is_ik: bool
) -> dict[str, Timer]:
    """Every drafter with flash attention, and the two likeliest winners also without."""
    drafters = _IK_SPECULATION if is_ik else _SPECULATION
    settings = [(drafter, "fa on") for drafter in drafters] + [(drafter, "fa off") for drafter in drafters[:2]]
    return {
        f"{drafter}, {flash}": partial(_time_edits, [*commands[flash], "--spec-type", *drafter.split()], requests)
        for drafter, flash in settings
    }


def _time_decode(server: Server, work: Steps) -> Run:
    [prompt] = work.prompts()
    completion = _complete(server, prompt, max_tokens=work.decode_steps + 1, ignore_eos=True)
    if completion.decoded != work.decode_steps:
        raise BenchmarkError(f"llama-server did other work than {work}: {completion}.")
    return Run(work.decode_steps, completion.decode_seconds)


def _time_edits(command: list[object], requests: list[tuple[list[int], int]], work: Edits) -> Run:
    """In a new server, as some drafters would remember the last run's answers."""
    with serve([*command, "-cram", 0]) as server:
        completions = [_complete(server, prompt, max_tokens=most) for prompt, most in requests]
    tokens = sum(completion.decoded for completion in completions)
    counts = {
        "generated": tokens + len(completions),
        "drafted": sum(completion.drafted for completion in completions),
        "accepted": sum(completion.accepted for completion in completions),
    }
    return Run(tokens, sum(completion.decode_seconds for completion in completions), counts)


def _complete(server: Server, prompt: list[int], *, max_tokens: int, ignore_eos: bool = False) -> Completion:
    body = {"model": "any", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": ignore_eos}
    return parse_completion(server.ask("/v1/completions", body), len(prompt))
