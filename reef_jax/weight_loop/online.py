"""Learns weights from served chats: link turns, judge them, and update on each full batch."""

import contextlib
import logging
import threading
from dataclasses import dataclass

from ml_collections import ConfigDict

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import Faults
from reef_jax.core.releases import Release
from reef_jax.store.records import Record, Records, Status
from reef_jax.store.scenarios import Scenario, Scenarios
from reef_jax.weight_loop.profiling import traced_on_demand
from reef_jax.weight_loop.updates import Committer, Trainer

logger = logging.getLogger(__name__)


@dataclass
class OnlineLoop:
    config: ConfigDict
    scenarios: Scenarios
    records: Records
    faults: Faults
    trainer: Trainer
    committer: Committer
    _updating: str | None = None

    def __post_init__(self) -> None:
        self.teacher = self.trainer.teacher
        self.learns_from = self.teacher.learns_from

    def close(self) -> None:
        with contextlib.suppress(Exception), self.faults.watching("Saving the optimiser"):
            self.trainer.save_all()

    def describe(self, scenario: str, counts: dict[str, int]) -> Json:
        size = self.teacher.batch_size
        is_ready = counts.get(Status.QUEUED, 0) >= size
        is_busy = (
            is_ready
            or self._has_reports(scenario, counts)
            or Status.NEW in counts
            or Status.AWAITING_JUDGE in counts
        )
        is_idle = not is_busy and self._updating != scenario
        return {"batch_size": size, "batch_ready": is_ready, "idle": is_idle}

    def _has_reports(self, scenario: str, counts: dict[str, int]) -> bool:
        waiting = counts.get(Status.REPORTED, 0) * (self.learns_from == "report")
        return bool(waiting) and waiting > self.records.waiting_reports(scenario)

    def advance(self, scenario: Scenario, stop: threading.Event) -> bool:
        """An update is short, so it finishes even if the server is closing."""
        self.committer.catch_up()
        self.teacher.link(scenario.name)
        head = scenario.head.release
        batch = self._fresh(head, Status.QUEUED)
        if len(batch) == self.teacher.batch_size:
            self._updating = scenario.name
            try:
                self._update(scenario, head, batch)
            finally:
                self._updating = None
            return True
        if turns := self._fresh(head, Status.AWAITING_JUDGE):
            self.teacher.judge(scenario.name, turns)
        return bool(turns)

    def _fresh(self, head: Release, status: Status) -> list[Record]:
        """Up to a batch of turns. Stale ones on the way are dropped, one by one."""
        size, most = self.teacher.batch_size, self.teacher.max_staleness
        while True:
            turns = self.records.with_status(head.scenario, status, limit=size)
            stale = [turn.id for turn in turns if head.version - turn.oldest_version > most]
            foreign = [turn.id for turn in turns if turn.kind != self.learns_from]
            if not stale and not foreign:  # The recipe may have changed since they were stored.
                return turns
            statuses = dict.fromkeys(stale, Status.STALE) | dict.fromkeys(foreign, Status.RECORDED)
            self.records.advance(
                head.scenario, {turn: (status, {}) for turn, status in statuses.items()}
            )

    def _update(self, scenario: Scenario, head: Release, batch: list[Record]) -> None:
        try:
            with (
                self.faults.watching(f"The last update of {scenario.name!r}"),
                traced_on_demand(self.scenarios.run),
            ):
                candidate = self.trainer(scenario, head, batch)
        except OSError:
            raise
        except Exception as error:  # The same batch would fail in the same way for ever.
            failure = Status.UPDATE_FAILED, {"error": str(error)[:500]}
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
                    self.trainer.keep(release, candidate)
