"""Teachers' log-probs to advantages, for one reply, on the host (OpenClaw-RL, arXiv:2603.10165)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reef_jax.core.endpoint import Scores


class Selection(NamedTuple):
    teachers: np.ndarray  # [positions]: the one that was followed.
    advantages: np.ndarray  # [positions, k], for the policy's likeliest tokens.


def select_topk(
    policy: Scores,
    teachers: Sequence[Scores],
    *,
    diff_clip: float,
    selection: str,
    subset: str,
) -> Selection:
    """a = softmax(l) · clip(l_teacher - l), from the teacher whose top K is most like the policy's.

    Each teacher's `at_ids` are its log-probs at `policy.top_ids`.
    """
    positions = np.arange(len(policy.top_ids))
    shared = np.stack(
        [(policy.top_ids[:, :, None] == t.top_ids[:, None, :]).any(axis=-1) for t in teachers]
    )
    overlap = shared.sum(axis=-1)
    chosen = {
        "sequence_optimal": np.full_like(positions, overlap.sum(axis=1).argmax()),
        "token_optimal": overlap.argmax(axis=0),
        "shortest": np.zeros_like(positions),
    }[selection]
    support = shared[chosen, positions] if subset == "overlap" else True
    mass = np.exp(policy.top_logp.astype(np.float64)) * support
    total = mass.sum(axis=-1, keepdims=True)
    gap = np.stack([teacher.at_ids for teacher in teachers])[chosen, positions] - policy.top_logp
    return Selection(chosen, mass / np.where(total > 0, total, 1) * gap.clip(-diff_clip, diff_clip))


def token_advantages(
    advantage: ArrayLike, teacher_logp: np.ndarray, old_logp: np.ndarray, *, teacher_weight: float
) -> np.ndarray:
    """The earlier form, which teaches through the sampled token alone."""
    return np.add(advantage, teacher_weight * (teacher_logp - old_logp))
