"""Measures a trained head on chat prompts that it never saw, at 8 bits. Run it on an otherwise idle machine."""

import argparse
from pathlib import Path

from benchmarks.speculation import OPTIONS, read_requests, speed_up
from outrider import LLM, OutriderError
from outrider.training.acceptance import DEPTH, Acceptance


def report_acceptance(model: Path, head: Path, depth: int) -> None:
    """Every guess is verified, however unsure, so the figures are repeatable."""
    with LLM(model, **OPTIONS, speculate="mtp", draft_head=head, draft_tokens=depth) as llm:
        shares = Acceptance.of_results(llm.generate(*read_requests(llm, "chat"))).shares
    print(f"Drafts of {depth}, acceptance by depth: {', '.join(f'{share:.1%}' for share in shares)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.head", description=__doc__)
    parser.add_argument("model", help="a folder, a GGUF file or a Hub id")
    parser.add_argument("head", type=Path, help="from outrider train-head")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=5, metavar="N", help="timed runs")
    arguments = parser.parse_args()
    try:
        for depth in (1, DEPTH):
            report_acceptance(arguments.model, arguments.head, depth)
        speed_up(
            arguments.model, arguments.model, "chat", 1, arguments.repeats, speculate="mtp", draft_head=arguments.head
        )
    except OutriderError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
