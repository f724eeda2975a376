"""Each scenario's parameters and optimiser, kept in step with its head.

Parameters always come from a release. A checkpoint adds only the optimiser's moments, which stay
in use while every later release is an update of the one before; after any other, they start anew.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from reef_jax.checkpoints.training import Checkpoints
from reef_jax.core.errors import RunError
from reef_jax.core.releases import Release
from reef_jax.learning.learner import TrainState
from reef_jax.model.decoder import Weights
from reef_jax.store.releases import folder_name
from reef_jax.store.scenarios import Scenario

logger = logging.getLogger(__name__)


class TrainStates:
    def __init__(
        self,
        checkpoint: ConfigDict,
        folder: Path,
        init: Callable[[Weights], TrainState],
        load_params: Callable[[Release], Weights],
    ) -> None:
        self._settings, self._folder = checkpoint, folder
        self._init, self._load_params = init, load_params
        self._held: dict[str, tuple[Release, TrainState]] = {}

    def take(self, scenario: Scenario, head: Release) -> TrainState:
        """The step donates the moments, so the state is gone until one is put back."""
        release, state = self._held.pop(scenario.name, (None, None))
        if state is not None and release == head:
            return state
        return self._with_saved_moments(scenario, self._init(self._load_params(head)))

    def put(self, release: Release, state: TrainState) -> None:
        self._held[release.scenario] = release, state
        if self._settings.every and release.step % self._settings.every == 0:
            self._save(release, state)

    def save_all(self) -> None:
        for release, state in self._held.values():
            self._save(release, state)

    def _checkpoints(self, scenario: str) -> contextlib.closing[Checkpoints]:
        folder = self._folder / folder_name(scenario)
        return contextlib.closing(Checkpoints(folder, keep=self._settings.keep))

    def _save(self, release: Release, state: TrainState) -> None:
        with self._checkpoints(release.scenario) as saves:
            if saves.latest_step() != release.step:
                saves.save(release.step, state.optimizer, {"release": release.id})

    def _with_saved_moments(self, scenario: Scenario, fresh: TrainState) -> TrainState:
        lineage = itertools.takewhile(
            lambda release: release.operation == "training",
            (release for release in scenario.history.newest_first() if not release.pending),
        )
        steps = {release.step for release in lineage}
        if not steps or not (self._folder / folder_name(scenario.name)).exists():
            return fresh
        try:
            with self._checkpoints(scenario.name) as saves:
                if (step := saves.latest_step()) is not None and step in steps:
                    return fresh._replace(optimizer=saves.restore(step, fresh.optimizer)[0])
        except RunError as error:
            logger.warning("Going on with a fresh optimiser. %s", error)
        return fresh
