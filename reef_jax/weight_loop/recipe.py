"""What the training loop asks of a recipe. Most need only `gather`."""

import abc
from typing import Any, NamedTuple

from reef_jax.core.endpoint import Json
from reef_jax.core.records import Metrics, Sample
from reef_jax.model.decoder import Weights
from reef_jax.store.metrics import Board
from reef_jax.weight_loop.rollouts import Group


class Gathered(NamedTuple):
    samples: list[Sample]
    groups: list[Group]  # All that were sampled, trained on or not.
    cursor: int  # Prompts dealt since the run began.
    metrics: Metrics


class Memory(NamedTuple):
    """A recipe's own part of a checkpoint."""

    notes: Json
    arrays: Any = None


class Recipe:
    def prepare(self, board: Board) -> None:
        """Work that comes before the first step. It is called again after every restart."""

    @abc.abstractmethod
    def gather(self, weights: Weights, cursor: int) -> Gathered:
        """Samples with advantages. If it raises a RunError, its memory must be as it was."""

    def note_updates(self, count: int) -> None:
        """So many were applied to the weights since `gather`."""

    def remember(self) -> Memory:
        return Memory({})

    def recall(self, memory: Memory) -> None:
        """Takes up what `remember` gave before a restart."""

    def companions(self) -> dict[str, Weights]:
        """Other models that it trains. Releases store them, and the audit lists them apart."""
        return {}

    def summary(self) -> Json:
        return {}

    def settle(self) -> None:
        """Waits for the rollouts that it has left running."""

    def close(self) -> None:
        """Drops them instead."""
