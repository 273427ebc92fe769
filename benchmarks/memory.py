"""Measures `auto`, with its memory drafter, against plain decoding, in turns. Run it on an otherwise idle machine.

The first run answers the questions of prompts/talk.txt, and keeps what the memory learnt. Each measurement starts
from a copy of that, or from nothing, so no question that is measured has been seen before.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path

from benchmarks import pairs
from benchmarks.speculation import OPTIONS, read_requests
from benchmarks.work_dir import WorkDir
from outrider import LLM, Result, SamplingParams

TALK_TOKENS = 20_000
DRAFTING = OPTIONS | {"draft_memory": "128MiB"}  # its default, but with no prefix cache to write files meanwhile
SYSTEM = "You are a coding agent in /home/ana/shop. Today is {date}. Answer with code or commands, and little else."
TURNS = (
    "Write a Python function `load_{things}` that reads {things}.csv and returns its rows as a list of dicts.",
    "The run failed after {seconds} s with FileNotFoundError: '{things}.csv'. Return an empty list in that case.",
    "Write a pytest test for the function.",
    "1 passed in {seconds} s. Give the git commands that commit this on a new branch and push it.",
)
SESSION = {"date": "3 March", "things": "orders", "seconds": 0.41}
RERUN = SESSION | {"date": "5 March", "seconds": 0.38}


class Race:
    """A plain engine and a drafting one, which take turns at the same requests."""

    def __init__(self, plain: LLM, drafted: LLM) -> None:
        self.plain, self.drafted = plain, drafted
        self._seconds = {plain: 0.0, drafted: 0.0}
        self._tokens = self._accepted = self._turns = 0

    @property
    def figures(self) -> tuple[float, float]:
        """Tokens for each step of a sequence, and the speed over plain decoding."""
        return self._tokens / (self._tokens - self._accepted), self._seconds[self.plain] / self._seconds[self.drafted]

    def run(self, ask: Callable[[LLM], list[Result]]) -> list[Result]:
        self._turns += 1
        results = {llm: ask(llm) for llm in (self.plain, self.drafted)[:: 1 if self._turns % 2 else -1]}
        if [each.token_ids for each in results[self.plain]] != [each.token_ids for each in results[self.drafted]]:
            raise SystemExit("Speculation changed a token.")
        for llm, batch in results.items():
            self._seconds[llm] += max(result.stats.decode_seconds for result in batch)
        self._tokens += sum(len(result.token_ids) - 1 for result in results[self.drafted])
        self._accepted += sum(result.stats.accepted_tokens for result in results[self.drafted])
        return results[self.drafted]


def learnt_folder(work_dir: WorkDir, model: str) -> Path:
    """A cache folder whose memory has seen the other chats."""
    folder = work_dir.folder / f"{model}-draft-memory"
    if not any(folder.glob("memory-*/*")):
        questions, num_tokens = (Path(__file__).parent / "prompts/talk.txt").read_text().splitlines(), 0
        with LLM(work_dir.checkpoint(model), **DRAFTING, cache_dir=folder) as llm:
            while questions and num_tokens < TALK_TOKENS:
                messages = [{"role": "user", "content": questions.pop(0)}]
                params = SamplingParams(temperature=0, max_tokens=min(160, TALK_TOKENS - num_tokens))
                num_tokens += len(llm.chat(messages, params).token_ids)
    return folder


@contextmanager
def racing(model: Path, learnt: Path | None) -> Iterator[Race]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(learnt, Path(scratch) / "cache") if learnt else None
        options = DRAFTING | {"prefix_cache": not learnt}
        with LLM(model, **options, speculate="off") as plain, LLM(model, **options, cache_dir=folder) as drafted:
            for llm in (plain, drafted):
                llm.generate([1000], SamplingParams(max_tokens=8, cache_salt="warm-up"))
            yield Race(plain, drafted)


def chat(race: Race, num_seqs: int = 1, temperature: float = 0, num_questions: int | None = None) -> None:
    prompts, params = read_requests(race.plain, "chat")
    params = [replace(each, temperature=temperature, seed=seed) for seed, each in enumerate(params)]
    for first in range(0, num_questions or len(prompts), num_seqs):
        part = slice(first, first + num_seqs)
        race.run(methodcaller("generate", prompts[part], params[part]))


def agent(race: Race, second: Mapping[str, object]) -> None:
    """The drafting engine runs the first session alone. The second is timed."""
    params = SamplingParams(temperature=0, max_tokens=128)
    for session in (SESSION, second):
        messages = [{"role": "system", "content": SYSTEM.format(**session)}]
        for turn in TURNS:
            messages.append({"role": "user", "content": turn.format(**session)})
            ask = partial(lambda messages, llm: [llm.chat(messages, params)], messages)
            [result] = ask(race.drafted) if session is SESSION else race.run(ask)
            messages.append({"role": "assistant", "content": result.text})


# By name: the model, whether its memory has seen the other chats, and the work.
WORKS: dict[str, tuple[str, bool, Callable[[Race], None]]] = {
    "chat": ("s360", True, chat),
    "sampled": ("s360", True, partial(chat, temperature=0.7, num_questions=8)),
    "chat-8": ("s360", True, partial(chat, num_seqs=8)),
    "cold": ("s360", False, partial(chat, num_questions=4)),
    "cold-8": ("s360", False, partial(chat, num_seqs=8)),
    "agent": ("s360", False, partial(agent, second=RERUN)),
    "agent-renamed": ("s360", False, partial(agent, second=RERUN | {"things": "invoices"})),
    "experts": ("moe", False, partial(chat, temperature=0.7, num_questions=4)),
}


def main() -> None:
    work_dir, works, repeats = pairs.start("memory", __doc__, list(WORKS))
    for name in works:
        model, has_learnt, work = WORKS[name]
        figures = []
        for _ in range(repeats):
            with racing(work_dir.checkpoint(model), learnt_folder(work_dir, model) if has_learnt else None) as race:
                work(race)
                figures.append(race.figures)
        pairs.report(f"{name}: tokens a step", [tokens for tokens, _ in figures])
        pairs.report(f"{name}: speed over plain decoding", [speed for _, speed in figures])


if __name__ == "__main__":
    main()
