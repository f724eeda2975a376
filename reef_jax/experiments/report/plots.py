"""The report's pictures. Each config has a line, and each of its seeds a faint one.

A held-out score also has a band: its 95% interval over the tasks and the seeds.
"""

import io
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from reef_jax.experiments.report.runs import Point, Run, grouped, sets_of
from reef_jax.experiments.report.tables import POLICY_CURVES
from reef_jax.judging.intervals import seeds_margin

STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
ARM_COLOURS = {
    "frozen": "0.45",
    "prompt": "#cc79a7",
    "harness": "#0072b2",
    "weights": "#d55e00",
    "both": "#009e73",
}
OF_A_SOURCE = re.compile(r"source/(.+)/reward")  # Of a mixture.
WIDTH = 10  # In inches, as are heights.
MOST_MARKED = 30  # A curve with more points is drawn without a mark on each.


class Panel(NamedTuple):
    """One plot of a picture."""

    title: str
    curves: Mapping[str, Sequence[Sequence[Point]]]  # Each seed's, by group.
    is_from_zero: bool = False

    @property
    def points(self) -> list[Point]:
        return [point for seeds in self.curves.values() for curve in seeds for point in curve]


def main_picture(runs: Sequence[Run]) -> bytes | None:
    """Plots the score on each held-out set, and that of each training batch."""
    groups = grouped(runs)
    sets = sets_of(runs)
    panels = []
    for label, own in sets.items():
        measure = "accuracy" if all(each.is_accuracy for each in own) else "mean reward"
        name = f"\n{_shortened(label)}" if len(sets) > 1 else ""
        curves = {
            group: [each.curve for each in sets_of(members).get(label, [])]
            for group, members in groups.items()
        }
        panels.append(Panel(f"Held-out {measure}{name}", curves, is_from_zero=True))
    training = {name: [run.training for run in own] for name, own in groups.items()}
    panels.append(Panel("Score of each training batch", training))
    for key in dict.fromkeys(name for run in runs for name in run.curves):
        if source := OF_A_SOURCE.fullmatch(key):
            panels.append(Panel(f"Training reward\n{_shortened(source[1])}", _metric(groups, key)))
    return _picture(runs, panels, height=3.4)


def policy_picture(runs: Sequence[Run]) -> bytes | None:
    """Plots entropy, KL and length, and the loss of the runs that train on no reward."""
    groups = grouped(runs)
    panels = [Panel(title, _metric(groups, key)) for key, title in POLICY_CURVES.items()]
    losses = {
        name: [run.curves.get("loss", []) for run in own if not run.training]
        for name, own in groups.items()
    }
    return _picture(runs, [*panels, Panel("Training loss", losses)], height=2.8)


def _metric(groups: Mapping[str, Sequence[Run]], key: str) -> dict[str, list[list[Point]]]:
    return {name: [run.curves.get(key, []) for run in own] for name, own in groups.items()}


@matplotlib.rc_context(STYLE)
def _picture(runs: Sequence[Run], panels: Sequence[Panel], height: float) -> bytes | None:
    panels = [panel for panel in panels if panel.points]
    if not panels:
        return None
    groups = grouped(runs)
    colours = {name: f"C{number}" for number, name in enumerate(groups)}
    if set(groups) <= set(ARM_COLOURS):
        colours = ARM_COLOURS
    labels = {name: _label(name, own) for name, own in groups.items()}
    in_a_row = max(1, min(len(labels), 130 // (10 + max(map(len, labels.values())))))
    columns = 2 if len(panels) in (1, 2, 4) else 3
    rows = math.ceil(len(panels) / columns)
    size = (WIDTH, rows * height + 0.25 * math.ceil(len(labels) / in_a_row))
    figure = Figure(figsize=size, layout="constrained")
    points = [point for panel in panels for point in panel.points]
    # Supervised training draws no rollouts, so beside such a run all are plotted by step.
    draws_none = any(run.curves and not run.curves["step"][-1].rollouts for run in runs)
    axis = "step" if draws_none and all(p.step is not None for p in points) else "rollouts"
    end = max(getattr(point, axis) for point in points)
    first = None
    for number, panel in enumerate(panels, start=1):
        plot = figure.add_subplot(rows, min(columns, len(panels)), number, sharex=first)
        first = first or plot
        for name, seeds in panel.curves.items():
            _plot_seeds(plot, [curve for curve in seeds if curve], axis, colours[name], end)
        if panel.is_from_zero:
            plot.set_ylim(_from_zero(panel))
        plot.set_title(panel.title, fontsize=11)
        plot.set_xlabel(axis.capitalize())
        plot.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        plot.grid(alpha=0.25)
    lines = [Line2D([], [], color=colours[name], lw=2.2) for name in labels]
    figure.legend(lines, labels.values(), loc="outside lower center", ncols=in_a_row, frameon=False)
    return _png(figure)


def _label(name: str, runs: Sequence[Run]) -> str:
    verdicts = dict.fromkeys(run.audit.verdict if run.audit else "unknown" for run in runs)
    # Matplotlib leaves out a label that begins with an underscore.
    return f" {_shortened(name, 90)} (moved: {', '.join(verdicts)})"


def _shortened(text: str, most: int = 40) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def _plot_seeds(
    plot: Axes, seeds: Sequence[Sequence[Point]], axis: str, colour: str, end: float
) -> None:
    def draw(points: Sequence[Point], **style: Any) -> None:
        places = [getattr(point, axis) for point in points]
        marker = "o" if len(points) <= MOST_MARKED else ""
        plot.plot(places, [point.score for point in points], marker=marker, color=colour, **style)

    mean = mean_curve(seeds)
    if len(mean) > 1 and not any(getattr(point, axis) for point in mean):  # An arm with no turns.
        plot.hlines(mean[-1].score, 0, end, color=colour, linestyle="--")
        return
    for curve in seeds:
        draw(curve, alpha=0.3, lw=1, markersize=3)
    draw(mean, lw=2, markersize=4)
    if banded := [(getattr(point, axis), *point.band) for point in mean if point.band]:
        plot.fill_between(*zip(*banded, strict=True), color=colour, alpha=0.1, lw=0)


def mean_curve(seeds: Sequence[Sequence[Point]]) -> list[Point]:
    """The seeds' mean at each step that all of them have. A step with no update has no entropy."""
    by_step = defaultdict(list)
    for curve in seeds:
        for number, point in enumerate(curve):
            by_step[number if point.step is None else point.step].append(point)
    return [_mean_point(own) for own in by_step.values() if len(own) == len(seeds)]


def _mean_point(seeds: Sequence[Point]) -> Point:
    """The mean of one point for each seed. Its band adds their variance to that of the tasks."""
    scores = [point.score for point in seeds]
    mean = Point(fmean(point.rollouts for point in seeds), fmean(scores), seeds[0].step)
    bands = [point.band for point in seeds if point.band]
    if len(bands) < len(seeds):
        return mean
    low, high = np.mean(bands, axis=0)
    margin = seeds_margin(scores)
    below = math.hypot(mean.score - low, margin)
    above = math.hypot(high - mean.score, margin)
    return mean._replace(band=(mean.score - below, mean.score + above))


def _from_zero(panel: Panel) -> tuple[float, float]:
    """Returns y limits from 0, so that a small gain looks small. The top follows the scores."""
    scores = [point.score for point in panel.points if not math.isnan(point.score)]
    low = min(scores, default=0.0)
    high = max(scores, default=0.0)
    top = 1.05 * high if high > 1 else np.clip(1.15 * high + 0.05, 0.1, 1.02)
    return min(0.0, 1.05 * low), float(top)


@matplotlib.rc_context(STYLE)
def layer_map(run: Run) -> bytes | None:
    """Plots how far each module moved, by layer. Returns None if no parameter did."""
    changes = run.change_by_layer()
    if not any(changes.values()):
        return None
    modules = list(dict.fromkeys(module for module, _ in changes))
    layers = sorted({layer for _, layer in changes})
    cells = np.array(
        [[changes.get((module, layer), 0.0) for layer in layers] for module in modules]
    )
    figure = Figure(figsize=(WIDTH, 1 + 0.24 * len(modules)), layout="constrained")
    panel = figure.subplots()
    image = panel.imshow(np.ma.masked_equal(cells, 0), aspect="auto", cmap="viridis", vmin=0)
    every = math.ceil(len(layers) / 32)
    names = [str(layer) if layer >= 0 else "none" for layer in layers]
    panel.set_xticks(range(0, len(layers), every), names[::every], fontsize=8)
    panel.set_yticks(range(len(modules)), modules)
    panel.set_xlabel("Layer")
    figure.colorbar(image, label="Norm of the change", pad=0.01)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
