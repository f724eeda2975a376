"""OpenClaw-RL (arXiv:2603.10165): a turn is judged by what followed it, and teaches its hints."""

from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from reef_jax.core.endpoint import Scorer
from reef_jax.learning.learner import TrainState
from reef_jax.store.records import Record
from reef_jax.weight_loop.lessons import Lesson
from reef_jax.weight_loop.openclaw.teaching import Teaching
from reef_jax.weight_loop.openclaw.triage import Triage


class OpenClaw:
    learns_from = "inference"

    def __init__(self, online: ConfigDict, triage: Triage, teaching: Teaching) -> None:
        self.batch_size, self.max_staleness = online.batch_size, online.max_staleness
        self._triage, self._teaching = triage, teaching

    def link(self, scenario: str) -> None:
        self._triage.link(scenario)

    def judge(self, scenario: str, turns: Sequence[Record]) -> None:
        self._triage.judge(scenario, turns)

    def written(
        self,
        batch: Sequence[Record],
        step: int,
        policy: Scorer,
        companions: Mapping[str, TrainState],
    ) -> Lesson:
        return Lesson(*self._teaching.samples(batch, policy))
