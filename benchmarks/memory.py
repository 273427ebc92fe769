"""Measures `auto`, with its memory drafter, against plain decoding, in turns. Run it on an otherwise idle machine.

The first run answers the questions of prompts/talk.txt, and keeps what the memory learnt. Each measurement starts
from a copy of that, or from nothing, so no question that is measured has been seen before.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import pairs
from benchmarks.race import Entrant, Lap, Race, figures
from benchmarks.speculation import OPTIONS
from benchmarks.work_dir import WorkDir
from outrider import LLM, Result, SamplingParams
from outrider.runner import ModelState
from outrider.text import Conversation

PROMPTS = Path(__file__).parent / "prompts"
TALK_TOKENS, TALK_SEQS, LONGEST_TALK, LONGEST_REPLY = 20_000, 48, 160, 128
DRAFTING = OPTIONS | {"draft_memory": "128MiB"}  # its default, but with no prefix cache to write files meanwhile
LEAST_REPEATED = 0.8  # of the tokens of a reply that counts as a repeat with small changes

Figures = dict[str, float]


def talk(llm: LLM, num_tokens: int) -> None:
    """Has it write exactly this many tokens, in batches."""
    questions = (PROMPTS / "talk.txt").read_text().splitlines()
    while num_tokens:
        count = min(TALK_SEQS, -(-num_tokens // LONGEST_TALK), len(questions))
        if not count:
            raise SystemExit(f"The answers to prompts/talk.txt are {num_tokens} tokens too short.")
        params = SamplingParams(temperature=0, max_tokens=min(LONGEST_TALK, num_tokens // count))
        results = llm.chat_batch([[{"role": "user", "content": question}] for question in questions[:count]], params)
        questions, num_tokens = questions[count:], num_tokens - sum(len(result.token_ids) for result in results)


def learnt_folder(work_dir: WorkDir, model: str, num_tokens: int = TALK_TOKENS) -> Path:
    """A cache folder whose memory has seen the other chats. Other kernels would not read it, so they get their own."""
    checkpoint = work_dir.checkpoint(model)
    with LLM(checkpoint, **DRAFTING) as llm:
        fingerprint = ModelState(llm._service.engine.runner).fingerprint
    folder = work_dir.folder / f"{model}-draft-memory-{fingerprint.hex()}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=work_dir.folder) as scratch:  # so that a run that is cut leaves nothing
            with LLM(checkpoint, **DRAFTING, max_seqs=TALK_SEQS, cache_dir=Path(scratch) / "cache") as llm:
                talk(llm, num_tokens)
            (Path(scratch) / "cache").rename(folder)
    return folder


@contextmanager
def racing(model: Path, learnt: Path | None, drafting: Mapping[str, Any] = DRAFTING) -> Iterator[Race]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(learnt, Path(scratch) / "cache") if learnt else None
        cache = {"prefix_cache": not learnt}
        with (
            LLM(model, **(DRAFTING | cache), speculate="off") as plain,
            LLM(model, **{**drafting, **cache}, cache_dir=folder) as drafted,
        ):
            for llm in (plain, drafted):
                Entrant(llm, [[1000]], [SamplingParams(max_tokens=8, cache_salt="warm-up")]).finish()
            yield Race(plain, drafted)


def chat(race: Race, num_seqs: int = 1, temperature: float = 0, num_questions: int | None = None) -> Figures:
    questions, laps = (PROMPTS / "questions.txt").read_text().splitlines()[:num_questions], []
    prompts = [_prompt(race, [{"role": "user", "content": question}]) for question in questions]
    params = [SamplingParams(temperature=temperature, seed=n, max_tokens=LONGEST_REPLY) for n in range(len(prompts))]
    for first in range(0, len(prompts), num_seqs):
        laps.append(race.run(prompts[first : first + num_seqs], params[first : first + num_seqs])[1])
    return figures(laps)


def agent(race: Race, group: str) -> Figures:
    """The drafting engine runs each session alone, and then both run it again with its changes, which is timed.

    The model may answer a small change in other words. So this also counts the tokens that a diff finds in the first
    run's reply, and gives the figures of the replies that mostly repeat.
    """
    laps, repeats, num_tokens, num_repeated = list[Lap](), list[Lap](), 0, 0
    for session in json.loads((PROMPTS / "sessions.json").read_text())[group]:
        earlier, _ = _converse(race, session["turns"], session["first"], is_timed=False)
        later, own_laps = _converse(race, session["turns"], session["first"] | session["changes"], is_timed=True)
        for before, after, lap in zip(earlier, later, own_laps, strict=True):
            diff = SequenceMatcher(None, before.token_ids, after.token_ids, autojunk=False)
            count = sum(block.size for block in diff.get_matching_blocks())
            num_tokens, num_repeated = num_tokens + len(after.token_ids), num_repeated + count
            laps.append(lap)
            repeats += [lap] * (count >= LEAST_REPEATED * len(after.token_ids))
    of_repeats = {f"{what}, in replies that repeat": x for what, x in figures(repeats).items()} if repeats else {}
    return figures(laps) | {"share of the tokens that repeat": num_repeated / num_tokens} | of_repeats


def _converse(race: Race, turns: list[str], words: dict[str, str], *, is_timed: bool) -> tuple[list[Result], list[Lap]]:
    """The first of the turns is the system prompt."""
    system, *asks = (turn.format(**words) for turn in turns)
    messages, results, laps = [{"role": "system", "content": system}], list[Result](), []
    for ask in asks:
        messages.append({"role": "user", "content": ask})
        request = [_prompt(race, messages)], [SamplingParams(temperature=0, max_tokens=LONGEST_REPLY)]
        if is_timed:
            [result], lap = race.run(*request)
            laps.append(lap)
        else:
            [result] = Entrant(race.drafted, *request).finish()
        results.append(result)
        messages.append({"role": "assistant", "content": result.text})
    return results, laps


def _prompt(race: Race, messages: list[dict[str, str]]) -> list[int]:
    return race.plain._service.prompts.build(Conversation(messages)).token_ids


# By name: the model, whether its memory has seen the other chats, and the work.
WORKS: dict[str, tuple[str, bool, Callable[[Race], Figures]]] = {
    "chat": ("s360", True, chat),
    "sampled": ("s360", True, partial(chat, temperature=0.7, num_questions=8)),
    "chat-8": ("s360", True, partial(chat, num_seqs=8)),
    "cold": ("s360", False, partial(chat, num_questions=4)),
    "cold-8": ("s360", False, partial(chat, num_seqs=8)),
    "agents": ("s360", False, partial(agent, group="routine")),
    "agent": ("s360", False, partial(agent, group="coding")),
    "agent-renamed": ("s360", False, partial(agent, group="renamed")),
    "experts": ("moe", False, partial(chat, temperature=0.7, num_questions=4)),
}


def main() -> None:
    work_dir, works, repeats = pairs.start("memory", __doc__, list(WORKS))
    for name in works:
        model, has_learnt, work = WORKS[name]
        learnt, runs = learnt_folder(work_dir, model) if has_learnt else None, []
        for _ in range(repeats):
            with racing(work_dir.checkpoint(model), learnt) as race:
                runs.append(work(race))
        for what in runs[0]:
            pairs.report(f"{name}: {what}", [run[what] for run in runs])


if __name__ == "__main__":
    main()
