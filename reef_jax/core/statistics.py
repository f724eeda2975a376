"""95% intervals and pass@k for scores in [0, 1], one score per task."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

Z_95 = 1.959964
BOOTSTRAP_DRAWS = 4000


def wilson_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Wilson's interval for the mean. It errs on the wide side for scores other than 0 and 1."""
    count, mean = len(scores), float(np.mean(scores))
    pull = Z_95**2 / count
    centre = (mean + pull / 2) / (1 + pull)
    half_width = Z_95 * math.sqrt((mean * (1 - mean) + pull / 4) / count) / (1 + pull)
    return max(0.0, centre - half_width), min(1.0, centre + half_width)


def paired_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """A percentile bootstrap, over tasks, of the mean of `after - before`."""
    gains = np.subtract(after, before, dtype=np.float64)
    random = np.random.default_rng(0)
    means = [random.choice(gains, len(gains)).mean() for _ in range(BOOTSTRAP_DRAWS)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def student_interval(gains: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The mean, give or take t(0.975, n - 1) standard errors."""
    count, mean = len(gains), float(np.mean(gains))
    if count < 2:
        return -math.inf, math.inf
    half_width = float(stdtrit(count - 1, 0.975) * np.std(gains, ddof=1)) / math.sqrt(count)
    return mean - half_width, mean + half_width


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of a task's samples include a pass (arXiv:2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
