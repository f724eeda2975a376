"""A search under `serve`: reports and requests start its steps, and clients pull its releases."""

import dataclasses
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from ml_collections import ConfigDict

from reef_jax.agent.harness import read_harness
from reef_jax.core.endpoint import ChatReply, ChatRequest, Delta, Endpoint, Json
from reef_jax.core.releases import DEFAULT_SCENARIO
from reef_jax.harness_loop.reports import Batch, as_trace, next_batch
from reef_jax.harness_loop.search import Parts, Search
from reef_jax.store.metrics import MetricsLog, read_metrics
from reef_jax.store.records import Records, Status
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.scenarios import Head, Scenario, Scenarios

logger = logging.getLogger(__name__)


class _StoppingError(Exception):
    """A step can take an hour, so a server that is closing gives it up. Its reports stay queued."""


@dataclass(frozen=True)
class _Interruptible:
    endpoint: Endpoint
    stop: threading.Event

    def submit(
        self, request: ChatRequest, on_delta: Callable[[Delta], None] | None = None
    ) -> Future[ChatReply]:
        if self.stop.is_set():
            raise _StoppingError
        return self.endpoint.submit(request, on_delta)

    def count_tokens(self, request: ChatRequest) -> int:
        return self.endpoint.count_tokens(request)


@dataclass
class ServedSearch:
    config: ConfigDict
    parts_for: Callable[[Endpoint], Parts]
    run: RunDirectory
    scenarios: Scenarios
    records: Records
    url: Endpoint | None  # Unlike the one that clients get, it tries again. None for a local model.
    learns_from = "report"
    _searches: dict[str, Search] = field(default_factory=dict)  # Those that have caught up.
    _settled: dict[str, dict[str, int]] = field(default_factory=dict)
    _log: MetricsLog | None = None

    def describe(self, scenario: str, counts: dict[str, int]) -> Json:
        search = self._searches.get(scenario)
        is_idle = Status.REPORTED not in counts or self._settled.get(scenario) == counts
        return {
            "batch_size": self.config.search.batch_size,
            "batch_ready": not is_idle,
            "idle": is_idle and search is not None,
            "steps": search and search.journal.last["step"],
            "stopped_by": search and search.limit_reached(),
        }

    def close(self) -> None:
        """Each step is already on disk."""

    def advance(self, scenario: Scenario, stop: threading.Event) -> bool:
        name, size = scenario.name, self.config.search.batch_size
        if name not in self._searches:
            self._finish(scenario, Search(self.config, self.run, scenario.history))
        search, counts = self._searches[name], self.records.counts(name)
        if self._settled.get(name) == counts:
            return False
        batch = next_batch(self.records, name, size)
        if search.limit_reached() or not (batch.request or len(batch.graded) == size):
            self._settled[name] = counts
            return False
        try:
            self._take_step(scenario, search, batch, stop)
        except _StoppingError:
            return False
        return True

    def _take_step(
        self, scenario: Scenario, search: Search, batch: Batch, stop: threading.Event
    ) -> None:
        parts = self.parts_for(_Interruptible(self.url or scenario.head.endpoint, stop))
        skills = read_harness(search.tree(scenario.history.newest())).skills
        record = search.attempt(
            dataclasses.replace(parts, proposer=_Interruptible(parts.proposer, stop)),
            batch.request.content["request"] if batch.request else "",
            [as_trace(report, chats, skills) for report, chats in batch.graded],
        )
        # They quote people's chats, which must be gone once their records are deleted.
        record |= {"replies": [], "proposer_log": [], "request": "", "receipts": batch.ids}
        with self.scenarios.lock:
            now = (self.records.find(each.id, scenario.name) for each in batch.read)
            if record["base"] != scenario.history.newest().id or not all(
                r and r.content for r in now
            ):
                return  # A rollback or a deletion came first.
            del self._searches[scenario.name]
            search.journal.append(record)
        self._finish(scenario, search)
        logger.info("%r, step %d: %s", scenario.name, record["step"], search.outcome())

    def _finish(self, scenario: Scenario, search: Search) -> None:
        """Brings the releases, the records and the metrics into line with the last step."""
        name, record = scenario.name, search.journal.last
        with self.scenarios.lock:
            if release := search.release():
                if release.operation == "training":
                    scenario.last_training = release
                if not release.pending:
                    scenario.head = Head(release, scenario.head.endpoint)
            self.records.settle([scenario.last_training] if scenario.last_training else [])
        if record["step"]:
            notes = {"step": record["step"], "outcome": search.outcome()}
            self.records.advance(name, dict.fromkeys(record["receipts"], (Status.SEARCHED, notes)))
            self._write_metrics(name, search)
        self._searches[name] = search

    def _write_metrics(self, name: str, search: Search) -> None:
        run = self.run
        self._log = self._log or MetricsLog(run.metrics_file, run.tensorboard, resume_after=None)
        logged = {line.get("scenario"): line["step"] for line in read_metrics(run.metrics_file)}
        if logged.get(name) != search.journal.last["step"]:
            prefix = "" if name == DEFAULT_SCENARIO else f"scenario {name}/"
            search.log(self._log, prefix=prefix, scenario=name)
