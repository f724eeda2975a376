"""GRPO with a step scorer, whose accuracy is measured before the policy trains on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reef_jax.core.endpoint import Json
from reef_jax.core.statistics import wilson_interval
from reef_jax.model.decoder import Weights
from reef_jax.store.files import read_json, write_json
from reef_jax.store.metrics import Board
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.labelled_steps import Labelled
from reef_jax.weight_loop.grpo import Grpo
from reef_jax.weight_loop.process.reward_model import RewardModel
from reef_jax.weight_loop.process.steps import Solution, StepScorer


def step_accuracy(scorer: StepScorer, labelled: Sequence[Labelled]) -> Json:
    """A step with no score, or with 0, counts as missed."""
    found = scorer([Solution(each.task, each.steps) for each in labelled])
    scores = np.array([score or 0.0 for own in found for score in own])
    labels = np.array([label for each in labelled for label in each.labels])
    hits = np.where(labels, scores > 0, scores < 0)
    return {
        "steps": len(hits),
        "accuracy": float(hits.mean()),
        "accuracy_interval": list(wilson_interval(hits.tolist())),
        "majority": float(max(labels.mean(), 1 - labels.mean())),
        "no_verdict": float(np.mean(scores == 0)),
    }


@dataclass(frozen=True, kw_only=True)
class ProcessRewards(Grpo):
    run: RunDirectory
    training: Sequence[Labelled]
    held_out: Sequence[Labelled]

    def prepare(self, board: Board) -> None:
        assert self.process
        if isinstance(scorer := self.process.scorer, RewardModel):
            scorer.train(self.training, self.run.checkpoints / "_prm", board)
        if self.held_out and not self.run.step_scorer_file.exists():
            write_json(self.run.step_scorer_file, step_accuracy(scorer, self.held_out))

    def companions(self) -> dict[str, Weights]:
        scorer = self.process and self.process.scorer
        return {"prm": scorer.params} if isinstance(scorer, RewardModel) else {}

    def summary(self) -> Json:
        return {"step_scorer": read_json(self.run.step_scorer_file)} if self.held_out else {}
