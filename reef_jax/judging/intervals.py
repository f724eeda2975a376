"""The 95% intervals: over tasks for a mean score or a paired gain, and over seeds and tasks.

That over tasks is Agresti and Coull's (1998), carried over to any bounded score: about two imagined
tasks are put at each end of the range, and the usual normal interval is taken of them all. So it
stays in the range, and has a width even when a few tasks all score the same.

SciPy has no such interval: `binomtest` takes only counts of right and wrong, and on equal scores
its t interval has no width and its bootstrap gives NaN.
"""

import math
from collections.abc import Sequence

import numpy as np

Z_95 = 1.959964
Scores = Sequence[float] | np.ndarray


def mean_interval(scores: Scores) -> tuple[float, float]:
    """The interval of the mean of one score for each task."""
    return _interval(scores, *_range_of(scores))


def gain_interval(before: Scores, after: Scores) -> tuple[float, float]:
    """The interval of the mean of `after - before`, which hold the same tasks."""
    low, high = _range_of([*before, *after])
    return _interval(np.subtract(after, before), low - high, high - low)


def crossed_interval(
    before: np.ndarray, after: np.ndarray, *, are_paired: bool
) -> tuple[float, float]:
    """The interval of the mean of `after - before`, over new seeds as well as new tasks.

    Each has a row for each of two or more seeds, and a column for each task. `are_paired` says
    that their rows are of the same seeds.

    With a random effect for the seed and for the task, the mean's variance has two parts that are
    estimated independently: that of the seeds' means on these tasks, and that of drawing other
    tasks. Each is multiplied by the square of its own quantile, Student's for the few seeds, as in
    Banerjee's interval for unequal variances. Pooled degrees of freedom, or a bootstrap, would
    cover too seldom with two or three seeds. The result always holds `gain_interval`'s.
    """
    low, high = _range_of([*before.flat, *after.flat])
    by_task = after.mean(axis=0) - before.mean(axis=0)
    over_tasks = _interval(by_task, low - high, high - low)
    of_seeds = 0.0
    counted_twice = 0.0
    for scores in [after - before] if are_paired else [before, after]:
        seeds, tasks = scores.shape
        means = scores.mean(axis=1)
        of_seeds += seeds_margin(means) ** 2
        # The noise of one seed on one task is in the seeds' means, and in the tasks' too.
        residuals = scores - means[:, None] - scores.mean(axis=0) + scores.mean()
        noise = np.square(residuals).sum() / ((seeds - 1) * max(1, tasks - 1))
        counted_twice += Z_95**2 * noise / (seeds * tasks)

    mean = float(by_task.mean())

    def widened(distance: float) -> float:
        return max(distance, math.sqrt(of_seeds + max(0.0, distance**2 - counted_twice)))

    return (
        max(low - high, mean - widened(mean - over_tasks[0])),
        min(high - low, mean + widened(over_tasks[1] - mean)),
    )


def seeds_margin(means: Scores) -> float:
    """Half the width of Student's interval of the mean of these seeds. One seed gives 0."""
    from scipy.special import stdtrit

    if len(means) < 2:
        return 0.0
    return float(stdtrit(len(means) - 1, 0.975) * np.std(means, ddof=1) / math.sqrt(len(means)))


def _range_of(scores: Scores) -> tuple[float, float]:
    """The range that scores are taken to have: 0 to 1, widened to hold those that were seen."""
    return min(0.0, float(np.min(scores))), max(1.0, float(np.max(scores)))


def _interval(scores: Scores, low: float, high: float) -> tuple[float, float]:
    values = np.array([*scores, low, high], dtype=np.float64)
    weights = np.ones_like(values)
    weights[-2:] = Z_95**2 / 2
    centre = float(np.average(values, weights=weights))
    variance = np.average((values - centre) ** 2, weights=weights)
    half_width = Z_95 * math.sqrt(variance / weights.sum())
    return max(low, centre - half_width), min(high, centre + half_width)
