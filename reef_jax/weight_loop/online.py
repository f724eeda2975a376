"""Learns weights from served chats: link turns, judge them, and update on each full batch."""

import contextlib
import logging
import threading
from dataclasses import dataclass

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


@dataclass
class OnlineLoop:
    config: ConfigDict
    scenarios: Scenarios
    records: Records
    faults: Faults
    triage: Triage
    trainer: Trainer
    committer: Committer
    learns_from = "inference"
    _updating: str | None = None

    def close(self) -> None:
        with contextlib.suppress(Exception), self.faults.watching("Saving the optimiser"):
            self.trainer.states.save_all()

    def describe(self, scenario: str, counts: dict[str, int]) -> Json:
        size = self.config.online.batch_size
        is_ready = counts.get(Fate.QUEUED, 0) >= size
        is_busy = is_ready or Fate.NEW in counts or Fate.AWAITING_JUDGE in counts
        is_idle = not is_busy and self._updating != scenario
        return {"batch_size": size, "batch_ready": is_ready, "idle": is_idle}

    def advance(self, scenario: Scenario, stop: threading.Event) -> bool:
        """An update is short, so it finishes even if the server is closing."""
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
