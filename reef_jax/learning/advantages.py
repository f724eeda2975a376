"""Rewards to advantages, on the host in float64. A reward of None is unscored."""

from collections.abc import Sequence

import numpy as np

STD_EPSILON = 1e-6


def has_spread(rewards: Sequence[float | None]) -> bool:
    return len({reward for reward in rewards if reward is not None}) > 1


def group_advantages(rewards: Sequence[float | None], *, normalize_std: bool) -> np.ndarray:
    """(r - mean) / std in one group (GRPO), or r - mean (Dr. GRPO, arXiv:2503.20783).

    Unscored members get 0 and stay out of the statistics.
    """
    # Tested exactly: dividing by a tiny deviation would amplify the mean's rounding error.
    if not has_spread(rewards):
        return np.zeros(len(rewards))
    scored = np.array([reward for reward in rewards if reward is not None], np.float64)
    centred = np.array([0.0 if reward is None else reward - scored.mean() for reward in rewards])
    return centred / (scored.std(ddof=1) + STD_EPSILON) if normalize_std else centred


def overlong_penalty(length: int, *, max_len: int, buffer: int, factor: float) -> float:
    """Falls from 0 to -factor over the last `buffer` tokens (DAPO, arXiv:2503.14476)."""
    if buffer == 0:
        return 0.0
    return -factor * float(np.clip((length - (max_len - buffer)) / buffer, 0, 1))
