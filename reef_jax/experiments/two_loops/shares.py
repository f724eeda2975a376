"""Splits a gain between the harness and the weights, from each harness's scores with each weights.

A loop's share is what its result gains alone, beside the other's starting point. The overlap is by
how much the two shares exceed the gain of both together. It is positive where the loops taught the
same thing, and negative where each needs the other.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from reef_jax.core.endpoint import Json
from reef_jax.judging.intervals import gain_interval

CROSSED_FILE = "crossed.json"
START = "frozen"
# The arm that made the harness, and the arm that made the weights.
PAIRINGS = {"in turns": ("both", "both"), "apart": ("harness", "weights")}

# Each task's score, by the harness's arm and then by the weights' arm. None is unscored.
Crossed = Mapping[str, Mapping[str, Sequence[float | None]]]
Contrast = tuple[np.ndarray, np.ndarray]  # A figure is the mean of the second minus the first.


def contrasts(crossed: Crossed) -> dict[str, dict[str, Contrast]]:
    """Returns, for each pairing that was scored, the tasks' scores behind each of its figures."""

    def scores(harness: str, weights: str) -> np.ndarray:
        return np.array(crossed[harness][weights], dtype=float)

    found = {}
    for name, (harness, weights) in PAIRINGS.items():
        if weights not in crossed.get(harness, {}):
            continue
        start = scores(START, START)
        harness_alone = scores(harness, START)
        weights_alone = scores(START, weights)
        together = scores(harness, weights)
        # A task counts in all four figures or in none, so that they add up.
        start[np.isnan(harness_alone + weights_alone + together)] = np.nan
        found[name] = {
            "together": (start, together),
            "harness": (start, harness_alone),
            "weights": (start, weights_alone),
            "overlap": (start + together, harness_alone + weights_alone),
        }
    return found


def shares(crossed: Crossed) -> Json:
    """Returns each pairing's figures with their intervals over tasks, for `summary.json`."""
    return {
        pairing: {name: _estimate(*contrast) for name, contrast in figures.items()}
        for pairing, figures in contrasts(crossed).items()
    }


def _estimate(before: np.ndarray, after: np.ndarray) -> Json:
    is_scored = ~np.isnan(before)
    if not is_scored.any():
        return {"gain": None, "gain_interval": None}
    before = before[is_scored]
    after = after[is_scored]
    interval = list(gain_interval(before, after))
    return {"gain": float(np.mean(after - before)), "gain_interval": interval}
