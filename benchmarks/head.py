"""Measures a trained head on chat prompts that it never saw, at 8 bits. Run it on an otherwise idle machine."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks import pairs
from benchmarks.memory import DRAFTING, chat, racing
from benchmarks.race import figures
from benchmarks.speculation import OPTIONS, read_requests
from outrider import LLM, OutriderError
from outrider.training.acceptance import DEPTH, Acceptance

# `auto` starts each run with an empty memory.
DRAFTERS = {"auto": DRAFTING, "mtp": OPTIONS | {"speculate": "mtp"}}


def report_acceptance(model: Path, head: Path) -> None:
    """Every guess is verified, however unsure, so the figures are repeatable."""
    with LLM(model, **OPTIONS, speculate="mtp", draft_head=head, draft_tokens=DEPTH) as llm:
        shares = Acceptance.of_results(llm.generate(*read_requests(llm, "chat"))).shares
    print(f"Drafts of {DEPTH}, acceptance by depth: {', '.join(f'{share:.1%}' for share in shares)}")


def measure(model: Path, prompts: str, options: dict[str, Any]) -> dict[str, float]:
    with racing(model, None, options) as race:
        if prompts == "questions":
            return chat(race)
        requests = zip(*read_requests(race.plain, prompts), strict=True)
        return figures([race.run([prompt], [params])[1] for prompt, params in requests])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.head", description=__doc__)
    parser.add_argument("model", help="a folder, a GGUF file or a Hub id")
    parser.add_argument("head", type=Path, help="from outrider train-head")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N", help="timed runs")
    parser.add_argument("--prompts", nargs="+", choices=["chat", "questions"], default=["chat", "questions"])
    parser.add_argument("--speculate", nargs="+", choices=DRAFTERS, default=list(DRAFTERS))
    arguments = parser.parse_args()
    try:
        report_acceptance(arguments.model, arguments.head)
        for prompts in arguments.prompts:
            for mode in arguments.speculate:
                options = DRAFTERS[mode] | {"draft_head": arguments.head}
                runs = [measure(arguments.model, prompts, options) for _ in range(arguments.repeats)]
                for what in runs[0]:
                    pairs.report(f"{prompts}, `{mode}`: {what}", [run[what] for run in runs])
    except OutriderError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
