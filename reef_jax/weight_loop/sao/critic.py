"""SAO's baseline: fit the critic to a batch, then read each token's advantage from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import optax
from ml_collections import ConfigDict

from reef_jax.core.records import Metrics, Sample
from reef_jax.learning.advantages import gae, length_lambda
from reef_jax.learning.learner import TrainState
from reef_jax.learning.scalar_model import ScalarLearner
from reef_jax.model.decoder import Policy, Weights
from reef_jax.model.runtime import Issue


class Trajectory(NamedTuple):
    pieces: Sequence[Sample]
    reward: float


@dataclass(frozen=True)
class Critic:
    settings: ConfigDict
    learner: ScalarLearner

    def __call__(
        self, state: TrainState, batch: Sequence[Trajectory]
    ) -> tuple[TrainState, list[Sample], Metrics]:
        gamma, batch = self.settings.gamma, [each for each in batch if each.pieces]
        if not batch:
            return state, [], {}
        # With lambda 1 the values cancel, which leaves the discounted reward.
        returns = [
            gae(np.zeros(len(m := _mask(t))), m, t.reward, gamma=gamma, lam=1) for t in batch
        ]
        fitted, reports = _spread(batch, returns), []
        for _ in range(self.settings.critic_updates):
            state, report = self.learner.update(state, fitted)
            reports.append(report)
        values = self._values(state, batch)
        advantages = [
            gae(v, _mask(t), t.reward, gamma=gamma, lam=length_lambda(len(v), self.settings.alpha))
            for t, v in zip(batch, values, strict=True)
        ]
        targets = np.concatenate(returns)[np.concatenate(list(map(_mask, batch)))]
        # From the first update's forward pass, when the batch is still new to the critic.
        before = {name: total / len(targets) for name, total in reports[0].items()}
        missed = before["squared_errors"] - before["errors"] ** 2
        metrics = {
            "critic/loss": reports[0]["loss"],
            "critic/explained_variance": float(1 - missed / targets.var())
            if np.ptp(targets)
            else 0.0,
            "critic/value": before["values"],
        }
        # A critic that has diverged is caught by the policy's guard against non-finite gradients.
        return (
            state,
            _spread(batch, advantages),
            {k: v for k, v in metrics.items() if np.isfinite(v)},
        )

    def _values(self, state: TrainState, batch: Sequence[Trajectory]) -> list[np.ndarray]:
        found = iter(self.learner.predict(state.params, _spread(batch)))
        return [np.concatenate([next(found) for _ in each.pieces]) for each in batch]


def make_critic(config: ConfigDict, policy: Policy, base: Weights, issue: Issue) -> Critic:
    rate = config.sao.critic_learning_rate
    return Critic(config.sao, ScalarLearner(config, policy, base, optax.squared_error, rate, issue))


def _mask(trajectory: Trajectory) -> np.ndarray:
    return np.concatenate([piece.mask for piece in trajectory.pieces]).astype(bool)


def _spread(batch: Sequence[Trajectory], per_token: Sequence[np.ndarray] = ()) -> list[Sample]:
    """Every piece, with its share of its trajectory's numbers as `advantage`."""
    samples = []
    for number, trajectory in enumerate(batch):
        start = 0
        for piece in trajectory.pieces:
            end = start + len(piece.token_ids)
            share = per_token[number][start:end].tolist() if per_token else 0.0
            samples.append(replace(piece, group=number, advantage=share))
            start = end
    return samples


def lag_metrics(lags: Sequence[int], most: int) -> Metrics:
    histogram = {f"staleness/lag_{lag}": float(lags.count(lag)) for lag in range(min(most, 16) + 1)}
    return histogram | {"staleness/max": max(lags), "staleness/mean": float(np.mean(lags))}
