"""The learner's thread under `serve`: link turns, judge them, and update on each full batch.

Its queue is the record store, so it holds nothing that a crash could lose.
"""

import contextlib
import logging
import threading
import time
from dataclasses import dataclass, field

from ml_collections import ConfigDict

from reef_jax.core.endpoint import Json
from reef_jax.core.fates import Fate
from reef_jax.core.faults import Faults
from reef_jax.core.releases import Release
from reef_jax.store.records import Record, Records
from reef_jax.store.scenarios import Scenario, Scenarios
from reef_jax.weight_loop.openclaw.triage import Triage
from reef_jax.weight_loop.updates import Committer, Trainer

logger = logging.getLogger(__name__)

IDLE_SECONDS = 1.0
LONGEST_PAUSE = 30.0


@dataclass
class OnlineLoop:
    config: ConfigDict
    scenarios: Scenarios
    records: Records
    faults: Faults
    triage: Triage
    trainer: Trainer
    committer: Committer
    last_drain_at: float | None = None
    _updating: str | None = None
    _wake: threading.Event = field(default_factory=threading.Event)
    _stop: threading.Event = field(default_factory=threading.Event)

    def start(self) -> None:
        self._thread = threading.Thread(target=self._work, name="learner", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Lets a running update finish."""
        self._stop.set()
        self._wake.set()
        self._thread.join()
        with contextlib.suppress(Exception), self.faults.watching("Saving the optimiser"):
            self.trainer.states.save_all()

    def notify(self) -> None:
        self._wake.set()

    def describe(self, scenario: str, counts: dict[str, int]) -> Json:
        size = self.config.online.batch_size
        is_ready = counts.get(Fate.QUEUED, 0) >= size
        is_busy = is_ready or Fate.NEW in counts or Fate.AWAITING_JUDGE in counts
        is_idle = not is_busy and self._updating != scenario
        return {"batch_size": size, "batch_ready": is_ready, "idle": is_idle}

    def _work(self) -> None:
        pause = IDLE_SECONDS
        while not self._stop.is_set():
            self._wake.clear()
            outcomes = [self._try(scenario) for scenario in self.scenarios.all()]
            if None in outcomes:  # Such as a full disk: the turns keep their place, and wait.
                self._stop.wait(0 if any(outcomes) else pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            elif not any(outcomes):
                self.last_drain_at, pause = time.time(), IDLE_SECONDS
                self._wake.wait(IDLE_SECONDS)

    def _try(self, scenario: Scenario) -> bool | None:
        """Whether there was work, or None if it failed."""
        with contextlib.suppress(Exception), self.faults.watching(f"Learning in {scenario.name!r}"):
            return not self._stop.is_set() and self._advance(scenario)
        return None

    def _advance(self, scenario: Scenario) -> bool:
        self.committer.catch_up()
        self.triage.link(scenario.name)
        head = scenario.head.release
        batch = self._fresh(head, Fate.QUEUED)
        if len(batch) == self.config.online.batch_size:
            self._updating = scenario.name
            try:
                self._update(scenario, head, batch)
            finally:
                self._updating = None
            return True
        if turns := self._fresh(head, Fate.AWAITING_JUDGE):
            self.triage.judge(scenario.name, turns)
        return bool(turns)

    def _fresh(self, head: Release, fate: Fate) -> list[Record]:
        """Up to a batch of turns. Stale ones on the way are dropped, one by one."""
        online = self.config.online
        while True:
            turns = self.records.with_fate(head.scenario, fate, limit=online.batch_size)
            stale = [
                turn.id for turn in turns if head.version - turn.version > online.max_staleness
            ]
            if not stale:
                return turns
            self.records.advance(head.scenario, dict.fromkeys(stale, (Fate.STALE, {})))

    def _update(self, scenario: Scenario, head: Release, batch: list[Record]) -> None:
        try:
            with self.faults.watching(f"The last update of {scenario.name!r}"):
                candidate = self.trainer(scenario, head, batch)
        except OSError:
            raise
        except Exception as error:  # The same batch would fail in the same way for ever.
            failure = Fate.UPDATE_FAILED, {"error": str(error)[:500]}
            self.records.advance(scenario.name, {turn.id: failure for turn in batch})
            return
        if release := self.committer.commit(scenario, candidate):
            logger.info(
                "%r: release %s from %d turns with mean reward %+.2f%s.",
                scenario.name,
                release.id,
                len(batch),
                candidate.metrics["reward/mean"],
                ", held back by the gate" if release.pending else "",
            )
            if self.config.release.keep:
                self.scenarios.remove_old_tensors(self.config.release.keep)
            if not release.pending:
                with contextlib.suppress(Exception), self.faults.watching("Saving the optimiser"):
                    self.trainer.states.put(release, candidate.state)
