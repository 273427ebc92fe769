"""Measures speculation against plain decoding, in turns, at 8 bits unless a row says q4. Run it on an idle machine."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import pairs
from outrider import LLM, SamplingParams
from outrider.speculation import Draft, Proposer
from outrider.text import Conversation

OPTIONS = {"weights": "q8", "prefix_cache": False, "max_context": 1024, "progress": False}
PROMPT, NUM_STEPS, MOST_ROWS = list(range(1000, 1008)), 16, 8
WORKS = {"edit": ("edit", 1), "chat": ("chat", 1), "chat-8": ("chat", 8)}


class Insider(Proposer):
    """Always right, which is the dearest case: every row is sampled, and replayed into the recurrent state."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.depth = tokens, 0

    def propose(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            for token in self.tokens[len(draft.context.tokens) :][: self.depth]:
                draft.add(token)


def greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def verify_costs(model: Path, weights: str, repeats: int) -> None:
    options = OPTIONS | {"weights": weights}
    with LLM(model, **options, speculate="off") as plain:
        insider = Insider(PROMPT + plain.generate(PROMPT, greedy(1 + NUM_STEPS * MOST_ROWS))[0].token_ids)
        with LLM(model, **options, speculate=insider, draft_tokens=MOST_ROWS - 1) as llm:
            for rows in (2, 4, MOST_ROWS):
                insider.depth = rows - 1
                costs = [_seconds(llm, NUM_STEPS * rows) / _seconds(plain, NUM_STEPS) for _ in range(1 + repeats)]
                pairs.report(f"hybrid, {weights}: a verify of {rows} rows, in plain steps", costs[1:])


def draft_cost(model: Path, repeats: int) -> None:
    with (
        LLM(model, **OPTIONS, speculate="off") as plain,
        LLM(model, **OPTIONS, speculate="mtp", draft_tokens=3, draft_vocab=32768) as llm,
    ):
        guesses = _time_guesses(llm)
        costs = []
        for _ in range(1 + repeats):
            guesses.clear()
            _seconds(llm, NUM_STEPS)
            seconds, count = map(sum, zip(*guesses, strict=True))
            costs.append(seconds / count / (_seconds(plain, NUM_STEPS) / NUM_STEPS))
        pairs.report("hybrid: an MTP draft over 32,768 rows, in plain steps", costs[1:], 3)


def speed_up(name: str, model: Path, prompts: str, num_seqs: int, repeats: int, **drafting: Any) -> None:
    """The engines take turns at each batch of requests, as a machine's speed drifts within seconds."""
    with LLM(model, **OPTIONS, speculate="off") as plain, LLM(model, **OPTIONS, **drafting) as drafted:
        batch, params = read_requests(plain, prompts)
        ratios = []
        for turn in range(1 + repeats):
            seconds = {plain: 0.0, drafted: 0.0}
            for first in range(0, len(batch) if turn else 1, num_seqs):
                part, outputs = slice(first, first + num_seqs), []
                for llm in (plain, drafted) if (turn + first // num_seqs) % 2 else (drafted, plain):
                    results = llm.generate(batch[part], params[part])
                    seconds[llm] += max(result.stats.decode_seconds for result in results)
                    outputs.append([result.token_ids for result in results])
                if outputs[0] != outputs[1]:
                    raise SystemExit("Speculation changed a token.")
            ratios.append(seconds[plain] / seconds[drafted])
    pairs.report(f"{name}, {prompts}, {num_seqs} at once: `{drafting['speculate']}` over plain decoding", ratios[1:])


def read_requests(llm: LLM, name: str) -> tuple[list[list[int]], list[SamplingParams]]:
    requests = [json.loads(line) for line in (Path(__file__).parent / f"prompts/{name}.jsonl").read_text().splitlines()]
    prompts = [llm._service.prompts.build(Conversation(request.pop("messages"))).token_ids for request in requests]
    return prompts, [SamplingParams(**request) for request in requests]


def _seconds(llm: LLM, num_tokens: int) -> float:
    return llm.generate(PROMPT, greedy(1 + num_tokens))[0].stats.decode_seconds


def _time_guesses(llm: LLM) -> list[tuple[float, int]]:
    """A list that gets the seconds and the guesses of each call of the engine's drafter, its catching up included."""
    [drafter], calls = llm._service.engine.speculator.drafters, []
    propose = drafter.propose

    def timed(drafts: Sequence[Draft]) -> None:
        began = time.perf_counter()
        propose(drafts)
        calls.append((time.perf_counter() - began, sum(len(draft.tokens) for draft in drafts)))

    drafter.propose = timed
    return calls


def main() -> None:
    work_dir, works, repeats = pairs.start("speculation", __doc__, ["steps", *WORKS], "q8, or the row's")
    for work in works:
        if work == "steps":
            for weights in ("q8", "q4"):
                verify_costs(work_dir.checkpoint("hybrid"), weights, repeats)
            draft_cost(work_dir.checkpoint("hybrid"), repeats)
        else:
            speed_up("SmolLM2-360M", work_dir.checkpoint("s360"), *WORKS[work], repeats, speculate="auto")


if __name__ == "__main__":
    main()
