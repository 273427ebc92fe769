"""Draws our ratio to the fastest peer, on every row."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.errors import BenchmarkError
from benchmarks.results import Row

_MODEL_NAMES = {"s360": "SmolLM2-360M", "s135": "SmolLM2-135M"}
_WORK_NAMES = {
    "long": "decode after 4,096",
    "batch": "batch of 8",
    "busy": "decode, one core busy",
    "edit": "copy-and-edit",
    "agent": "agent session",
}
_BARS = {8: (-0.2, "#1f5fa8"), 4: (0.2, "#f0a03c")}  # by bits: the offset within a row, and the colour


def draw(panels: Mapping[str, Sequence[Row]], file: Path) -> None:
    """`panels` has each kernel set's rows, by its title."""
    rated = [row for rows in panels.values() for row in rows if row.ratio]
    if not rated:
        raise BenchmarkError("There is nothing to draw, as no row has a peer.")
    lines = list(dict.fromkeys((row.model, row.work) for row in rated))
    models = list(dict.fromkeys(model for model, _ in lines))
    places = {line: index + 0.6 * models.index(line[0]) for index, line in enumerate(lines)}
    figure = Figure(figsize=(2.6 + 3.7 * len(panels), 1.4 + 0.42 * len(lines)), layout="constrained")
    [all_axes] = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)
    legend = {}
    for axes, (title, rows) in zip(all_axes, panels.items(), strict=True):
        for row in (row for row in rows if row.ratio):
            offset, colour = _BARS[row.bits]
            bar = axes.barh(places[row.model, row.work] + offset, row.ratio, height=0.38, color=colour)
            axes.bar_label(bar, fmt="%.2f", padding=3, fontsize="small", bbox={"color": "white", "pad": 0})
            legend[f"{row.bits} bits"] = bar
        legend["the fastest peer"] = axes.axvline(1, color="black", linewidth=1, linestyle="--")
        axes.set(title=title, xlabel="times as fast as the fastest peer", xlim=(0, 1.14 * max(r.ratio for r in rated)))
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(left=False)
    labels = [f"{_MODEL_NAMES.get(model, model)}: {_WORK_NAMES.get(work, work)}" for model, work in lines]
    all_axes[0].set_yticks(list(places.values()), labels)
    all_axes[0].set_ylim(max(places.values()) + 0.6, -0.6)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(file, dpi=90)
