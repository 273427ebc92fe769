"""Replays traces through the prefix cache's own index, and prints token hit rates. It runs no model.

A trace's working set is the smallest budget at which plain LRU comes within 0.1 points of an unlimited cache. Its
footprint is what an unlimited cache holds at the end, most of which is never used again.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path

from benchmarks.traces import TRACES, Turn
from outrider.backends import BLOCK_TOKENS
from outrider.cache import CacheIndex
from outrider.cache.admission import LONGEST_GAP_TOKENS, NEAR_TOKENS, choose_snapshot_positions
from outrider.cache.eviction import Costs
from outrider.options import EngineOptions
from outrider.state.allocator import Allocator

# Qwen3.5-0.8B's shape, with f16 KV and f32 recurrent state.
BLOCK_BYTES = 393_216
COSTS = Costs(snapshot_blocks=52, doubling_tokens=20_000)
UNLIMITED = 1 << 30
SHARES = (0.1, 0.25, 0.5)


def replay(turns: Sequence[Turn], budget_blocks: int, alpha: float, *, every_block: bool = False) -> tuple[float, int]:
    """The percentage of prompt tokens that were hits, and the blocks in use at the end."""
    allocator = Allocator(2 * UNLIMITED)
    index = CacheIndex(allocator, BLOCK_TOKENS, budget_blocks, COSTS, alpha)
    num_hits = 0
    for turn in turns:
        hit = index.find("", turn.prompt, len(turn.prompt) - 1)
        num_hits += hit.length
        if hit.node:
            index.use(hit.node)
        tokens = turn.prompt + turn.output[:-1]
        if every_block:
            ends = list(range(hit.length + BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS))
            # To save time: under LRU, the last of those that fit push all earlier ones out.
            ends = [end for end in ends if end // BLOCK_TOKENS + COSTS.snapshot_blocks <= budget_blocks]
            ends = ends[-(budget_blocks // COSTS.snapshot_blocks + 1) :]
        else:
            ends = choose_snapshot_positions(len(turn.prompt), hit.length, turn.boundaries, [hit.num_shared])
            last = ends[-1] if ends else hit.length
            ends += [*range(last, len(tokens), LONGEST_GAP_TOKENS), len(tokens)][1:] * (
                len(tokens) - last >= NEAR_TOKENS
            )
        blocks = [allocator.take() for _ in range(0, len(tokens), BLOCK_TOKENS)]
        for end in ends:
            index.add("", tokens, end, blocks)
        allocator.release(blocks)
    return 100 * num_hits / sum(len(turn.prompt) for turn in turns), index.used_blocks


def sizes(turns: Sequence[Turn]) -> tuple[float, int, int]:
    """The unlimited hit rate, then the working set and the footprint, in blocks."""
    best, footprint = replay(turns, UNLIMITED, 0)
    low, high = 1, footprint
    while high > 1.02 * low:
        middle = round((low * high) ** 0.5 + 0.5)
        low, high = (low, middle) if replay(turns, middle, 0)[0] >= best - 0.1 and middle < high else (middle, high)
    return best, high, footprint


def compare(turns: Sequence[Turn], budget_blocks: int, alpha: float) -> dict[str, float]:
    return {
        "Outrider": replay(turns, budget_blocks, alpha)[0],
        "plain LRU": replay(turns, budget_blocks, 0)[0],
        "every block": replay(turns, budget_blocks, 0, every_block=True)[0],
    }


def plot(curves: dict[str, dict[float, dict[str, float]]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 2.9), layout="constrained")
    for axes, (name, points) in zip(figure.subplots(1, len(curves), sharey=True), curves.items(), strict=True):
        for policy, style in zip(next(iter(points.values())), ("o-", "s--", "^:"), strict=True):
            axes.plot(
                [100 * s for s in points], [rates[policy] for rates in points.values()], style, label=policy, ms=4
            )
        axes.set(title=name, xlabel="budget, % of working set", xticks=[10, 25, 50, 75, 100], ylim=(0, 100))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("token hit rate, %")
    figure.axes[3].legend(loc="upper left", fontsize="small")
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--alpha", type=float, default=EngineOptions().cache_alpha, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the traces (default: %(default)s)")
    parser.add_argument("--of-footprint", action="store_true", help="take budgets as shares of the footprint")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the curves; needs matplotlib")
    arguments = parser.parse_args()
    print("Token hit rate in percent: Outrider / plain LRU / a snapshot on every block.\n")
    whole = "footprint" if arguments.of_footprint else "working set"
    print(f"| trace | {whole} | {' | '.join(f'{s:.0%}' for s in SHARES)} | unlimited |\n{'|---' * 6}|")
    curves = {}
    for name, make in TRACES.items():
        turns = make(random.Random(arguments.seed))
        best, working_set, footprint = sizes(turns)
        size = footprint if arguments.of_footprint else working_set
        shares = (*SHARES, 0.75, 1) if arguments.plot else SHARES
        curves[name] = {share: compare(turns, round(share * size), arguments.alpha) for share in shares}
        cells = [" / ".join(f"{rate:.1f}" for rate in curves[name][share].values()) for share in SHARES]
        print(f"| {name} | {size * BLOCK_BYTES / 2**30:.1f} GiB | {' | '.join(cells)} | {best:.1f} |", flush=True)
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
