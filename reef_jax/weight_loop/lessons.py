"""What a recipe gives the online loop: how records become ready, and a ready batch samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from reef_jax.core.endpoint import Scorer
from reef_jax.core.records import Metrics, Sample
from reef_jax.learning.learner import TrainState
from reef_jax.store.records import Record


@dataclass(frozen=True)
class Lesson:
    samples: list[Sample]  # Empty while only a companion learns.
    metrics: Metrics
    companions: Mapping[str, TrainState] = field(default_factory=dict)
    also_read: Sequence[str] = ()  # Receipts, besides the batch's.


class OnlineTeacher(Protocol):
    learns_from: str  # The kind of record that its batches hold: inference or report.
    batch_size: int
    max_staleness: int

    def link(self, scenario: str) -> None:
        """Moves new records on, as far as they go without a judge."""

    def judge(self, scenario: str, turns: Sequence[Record]) -> None: ...

    def written(
        self,
        batch: Sequence[Record],
        step: int,
        policy: Scorer,
        companions: Mapping[str, TrainState],
    ) -> Lesson: ...
