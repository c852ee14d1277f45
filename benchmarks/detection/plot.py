"""Loops caught against false alarms, with the peers as points."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.detection.figures import Figures


def draw(levels: dict[str, Figures], peers: dict[str, Figures], path: Path) -> None:
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    for points, style, colour, label in (
        (levels, "o-", "tab:blue", "antiloop, cross-validated"),
        (peers, "s", "dimgray", "peers"),
    ):
        places = {name: (100 * point.false_alarms, 100 * point.caught) for name, point in points.items()}
        axes.plot(*zip(*places.values(), strict=True), style, color=colour, label=label)
        for name, place in places.items():
            offset = (-4, -13) if name == "antidoom" else (0, 7)
            axes.annotate(name, place, offset, textcoords="offset points", ha="center", color=colour, fontsize=9)
    axes.set_xscale("symlog", linthresh=1)
    ticks = [0, 0.25, 0.5, 1, 2, 5, 10]
    axes.set_xticks(ticks, [f"{tick:g}%" for tick in ticks])
    axes.set(xlim=(-0.1, 13), ylim=(0, 100), xlabel="Healthy repetitive outputs cut", ylabel="Loops caught (%)")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=110)
