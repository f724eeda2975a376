"""An upper bound for Erdős's minimum overlap constant, from a step function."""

import numpy as np

SHAPE = (None,)
MINIMISE = True
MOST_STEPS = 20_000
STATEMENT = """Find a step function h on [0, 2], with values in [0, 1] and integral 1, for which \
the largest value over all shifts k of the integral of h(x) * (1 - h(x + k)) is as small as \
possible. The integral runs over those x for which both x and x + k lie in [0, 2]. Write a Python \
function `solve()` that returns the heights of any number of equal steps. Their mean must be 0.5."""
SEED = """def solve():
    return [0.5] * 32
"""
SUMMARY = "The constant function one half."


def verify(heights: np.ndarray) -> float:
    if len(heights) > MOST_STEPS:
        raise ValueError(f"There are more than {MOST_STEPS} steps.")
    if heights.min() < 0 or heights.max() > 1:
        raise ValueError("A height is outside [0, 1].")
    if abs(heights.mean() - 0.5) > 1e-9:
        raise ValueError("The heights' mean is not 0.5.")
    # Between whole steps the overlap is linear in the shift, so its largest value is at one.
    return float(np.correlate(heights, 1 - heights, "full").max() * 2 / len(heights))
