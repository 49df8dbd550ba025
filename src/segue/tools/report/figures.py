"""The plots, as SVG from matplotlib."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from segue._utils.extras import require
from segue.tools.report.history import Curve, History

_POINTS = 300
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A name with dollar signs is still a name.
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Plot:
    """Once the block has drawn on `axes`, `svg` is the markup."""

    svg = ""

    @contextmanager
    def drawing(self, title: str, size: tuple[float, float] = (4.6, 2.9)) -> Iterator[Any]:

        with require("matplotlib").rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            figure, text = require("matplotlib.figure").Figure(size, layout="constrained"), io.StringIO()
            axes = figure.subplots()
            axes.set_title(_short(title, 60), loc="left", fontweight="bold")
            yield axes
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        self.svg = text.getvalue()[text.getvalue().index("<svg") :]


def colour(index: int) -> str:
    return require("matplotlib.colors").to_hex(
        require("matplotlib").colormaps["tab20"](2 * index % 20 + index // 10 % 2)
    )


def curves(title: str, lines: list[tuple[Curve, int]], marked: History | None, labels: list[str] | None = None) -> str:
    """Each curve comes with its colour's number. `marked` is the run whose stages and restarts are drawn."""
    with (plot := Plot()).drawing(title) as axes:
        drawn = [_draw(axes, *curve, colour(number)) for curve, number in lines]
        values = np.concatenate([curve[1] for curve, _ in lines])
        if "loss" in title and values.min() > 0 and values.max() > 30 * values.min():
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        for name, step in marked.starts.items() if marked and len(marked.starts) > 1 else ():
            axes.axvline(step, color="grey", linewidth=0.8)
            axes.text(step, 0.98, f" {name}", transform=axes.get_xaxis_transform(), va="top", color="grey")
        for step in marked.restarts if marked else ():
            axes.axvline(step, color="firebrick", linewidth=0.8, linestyle=":")
        if labels and len(labels) <= 12:
            axes.legend(drawn, [_short(label, 24) for label in labels], fontsize=7, ncols=1 + len(labels) // 7)
        axes.set_xlabel("step")
        axes.locator_params("x", integer=True, nbins=6)
        axes.grid(alpha=0.25)
    return plot.svg


def _draw(axes: Any, steps: np.ndarray, values: np.ndarray, shade: str) -> Any:
    """A long curve becomes the means of equal stretches, within a band that keeps its spikes."""
    if len(steps) > _POINTS:
        edges = np.linspace(0, len(steps), _POINTS, endpoint=False).astype(int)
        counts = np.diff(edges, append=len(steps))
        low, high = np.minimum.reduceat(values, edges), np.maximum.reduceat(values, edges)
        steps, values = (np.add.reduceat(each, edges) / counts for each in (steps, values))
        axes.fill_between(steps, low, high, color=shade, alpha=0.2, linewidth=0)
    return axes.plot(steps, values, color=shade, linewidth=1.3, marker="o" if len(steps) < 30 else "", markersize=3)[0]


def matrix(title: str, counts: list[list[float]], classes: list[str] | None) -> str:
    """Coloured by each row's shares."""
    table = np.array(counts, dtype=float)
    with (plot := Plot()).drawing(title, (4.6, 4.2)) as axes:
        shares = table / np.maximum(table.sum(1, keepdims=True), 1e-12)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        if max(table.shape) <= 25 and classes and table.shape == (len(classes), len(classes)):
            names = [_short(name, 16) for name in classes]
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
            axes.set_yticks(range(len(names)), names)
        for (row, column), count in np.ndenumerate(table) if max(table.shape) <= 12 else ():
            ink = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, f"{count:.6g}" if count else "", ha="center", va="center", color=ink, fontsize=7)
        axes.set(xlabel="predicted", ylabel="true")
    return plot.svg


def bars(title: str, values: dict[str, float], unit: str) -> str:
    with (plot := Plot()).drawing(title) as axes:
        axes.bar_label(axes.barh(range(len(values)), list(values.values()), color=colour(0)), fmt="{:,.2f}", padding=3)
        axes.set_yticks(range(len(values)), [_short(name, 24) for name in values])
        axes.invert_yaxis()
        axes.set_xlabel(unit)
    return plot.svg


def _short(text: str, most: int) -> str:
    text = "".join(each if each.isprintable() else " " for each in text)
    return text if len(text) <= most else f"{text[: most - 1]}…"
