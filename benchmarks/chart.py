"""A bar chart of speed-ups, as SVG."""

from collections.abc import Mapping
from pathlib import Path


def draw(speed_ups: Mapping[str, Mapping[str, float]], title: str, path: Path) -> None:
    """`speed_ups` has each runtime's speed over onnxruntime, on each workload that it ran."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ortcore", "font.size": 9})
    names = list(next(iter(speed_ups.values())))
    figure = Figure((7, 1 + 0.34 * len(names)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(speed_ups)
    for index, (runtime, ratios) in enumerate(speed_ups.items()):
        places = [names.index(name) - 0.4 + (index + 0.5) * height for name in ratios]
        colour = "#b4b9c2" if index else "#2563eb"
        bars = axes.barh(places, list(ratios.values()), height, label=runtime, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=1, label="onnxruntime")
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel="Speed over onnxruntime", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
