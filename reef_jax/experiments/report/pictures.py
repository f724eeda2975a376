"""The pictures of a report, as PNG. Names come from users, so none is read as mathematics."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reef_jax.experiments.report.runs import Point, Run
from reef_jax.experiments.report.tables import grouped

STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
ARM_COLOURS = {"frozen": "0.45", "harness": "#0072b2", "weights": "#d55e00", "both": "#009e73"}


@matplotlib.rc_context(STYLE)
def main_picture(runs: Sequence[Run]) -> bytes | None:
    """Score against budget: a line for each config, and a faint one for each of its seeds."""
    if not any(run.held_out or run.training for run in runs):
        return None
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    end = max(point.rollouts for run in runs for point in (*run.held_out, *run.training))
    has_other = any(run.other_sides for run in runs)
    for number, (name, own) in enumerate(grouped(runs).items()):
        colour = ARM_COLOURS.get(name, f"C{number}")
        verdicts = ", ".join(dict.fromkeys(r.audit.verdict if r.audit else "unknown" for r in own))
        left.plot([], color=colour, label=f" {name} (moved: {verdicts})")
        _draw(left, [run.held_out for run in own], colour, end)
        _draw(right, [run.other_family if has_other else run.training for run in own], colour, end)
    left.set(title="Held-out accuracy", ylim=(0, 1.02))
    if has_other:
        right.set(title="Accuracy on another family of tasks", ylim=(0, 1.02))
    else:
        right.set(title="Score of each training batch")
    left.legend(frameon=False, loc="lower right")
    for panel in (left, right):
        panel.set_xlabel("Rollouts")
        panel.grid(alpha=0.25)
    return _png(figure)


@matplotlib.rc_context(STYLE)
def layer_map(run: Run) -> bytes | None:
    """None if no parameter moved. A module that did not is left blank."""
    changes = run.change_by_layer()
    if not any(changes.values()):
        return None
    modules = list(dict.fromkeys(module for module, _ in changes))
    layers = sorted({layer for _, layer in changes})
    cells = np.array(
        [[changes.get((module, layer), 0.0) for layer in layers] for module in modules]
    )
    figure = Figure(figsize=(10, 1 + 0.24 * len(modules)), layout="constrained")
    panel = figure.subplots()
    image = panel.imshow(np.ma.masked_equal(cells, 0), aspect="auto", cmap="viridis", vmin=0)
    every = -(-len(layers) // 32)
    names = [str(layer) if layer >= 0 else "none" for layer in layers]
    panel.set_xticks(range(0, len(layers), every), names[::every], fontsize=8)
    panel.set_yticks(range(len(modules)), modules)
    panel.set_xlabel("Layer")
    figure.colorbar(image, label="Norm of the change", pad=0.01)
    return _png(figure)


def _draw(panel: Axes, seeds: Sequence[Sequence[Point]], colour: str, end: float) -> None:
    curves = [np.array(points) for points in seeds if points]
    for curve in curves:
        panel.plot(*curve.T, ".-", color=colour, alpha=0.3, lw=1)
    if len(set(map(len, curves))) == 1:
        rollouts, scores = np.mean(curves, axis=0).T
        panel.plot(rollouts, scores, "o-", color=colour, lw=2.2, markersize=4)
        if not rollouts.any():
            panel.hlines(scores[0], 0, end, color=colour, linestyle="--")


def _png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
