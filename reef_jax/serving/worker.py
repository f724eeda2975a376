"""The learner's thread under `serve`. Its queue is the record store, so a crash loses nothing."""

import contextlib
import threading
import time
from typing import Protocol

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import Faults
from reef_jax.store.scenarios import Scenario, Scenarios

IDLE_SECONDS = 1.0
LONGEST_PAUSE = 30.0


class OnlineRecipe(Protocol):
    learns_from: str  # The kind of record that it takes: inference or report.

    def advance(self, scenario: Scenario, stop: threading.Event) -> bool:
        """Does the next piece of work, if there is any, and says whether there was."""

    def describe(self, scenario: str, counts: dict[str, int]) -> Json:
        """Its part of a scenario's status, given the number of records with each status."""

    def close(self) -> None: ...


class Worker:
    def __init__(self, recipe: OnlineRecipe, scenarios: Scenarios, faults: Faults) -> None:
        self.recipe, self._scenarios, self._faults = recipe, scenarios, faults
        self.last_drain_at: float | None = None
        self._wake, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="learner", daemon=True)
        self._thread.start()

    def notify(self) -> None:
        """A record has been stored."""
        self._wake.set()

    def close(self) -> None:
        self._stop.set()
        self._wake.set()
        self._thread.join()
        self.recipe.close()

    def _work(self) -> None:
        pause = IDLE_SECONDS
        while not self._stop.is_set():
            self._wake.clear()
            outcomes = [self._try(scenario) for scenario in self._scenarios.all()]
            if None in outcomes:  # Such as a full disk: the records keep their place, and wait.
                self._stop.wait(0 if any(outcomes) else pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            elif not any(outcomes):
                self.last_drain_at, pause = time.time(), IDLE_SECONDS
                self._wake.wait(IDLE_SECONDS)

    def _try(self, scenario: Scenario) -> bool | None:
        """Whether there was work, or None if it failed."""
        with (
            contextlib.suppress(Exception),
            self._faults.watching(f"Learning in {scenario.name!r}"),
        ):
            return not self._stop.is_set() and self.recipe.advance(scenario, self._stop)
        return None
