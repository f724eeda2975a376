"""One online update: a batch of judged turns becomes a release, or leaves no trace.

The order is tensors, manifest, head, statuses, metrics. Up to the manifest a crash loses only the
computation, and the turns train after the restart. From there on, a restart finishes the rest.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reef_jax.core.endpoint import Endpoint, Scorer
from reef_jax.core.errors import RunError
from reef_jax.core.records import Metrics
from reef_jax.core.releases import DEFAULT_SCENARIO, Release
from reef_jax.judging.gate import Decision
from reef_jax.learning.learner import Learner, TrainState
from reef_jax.learning.scorer import Drift
from reef_jax.model.decoder import Weights
from reef_jax.store.metrics import MetricsLog, read_metrics
from reef_jax.store.records import Record, Records, Status
from reef_jax.store.scenarios import Head, Scenario, Scenarios
from reef_jax.weight_loop.admission import Admission
from reef_jax.weight_loop.lessons import Lesson, OnlineTeacher
from reef_jax.weight_loop.publishing import Publisher
from reef_jax.weight_loop.train_states import TrainStates


class Candidate(NamedTuple):
    parent: Release
    receipts: list[str]
    state: TrainState
    endpoint: Endpoint
    decision: Decision
    metrics: Metrics
    written: Lesson


@dataclass(frozen=True)
class Trainer:
    """Makes candidates. Nothing is written until one is kept."""

    learner: Learner
    states: TrainStates
    companion_states: Mapping[str, TrainStates]
    teacher: OnlineTeacher
    drift: Drift
    admission: Admission
    scorer_for: Callable[[Weights], Scorer]
    endpoint_for: Callable[[Weights], Endpoint]

    def __call__(self, scenario: Scenario, head: Release, turns: Sequence[Record]) -> Candidate:
        started, learner = time.perf_counter(), self.learner
        state = self.states.take(scenario, head)
        others = {name: own.take(scenario, head) for name, own in self.companion_states.items()}
        scorer = self.scorer_for(learner.weights(state))
        written = self.teacher.written(turns, scenario.next_step, scorer, others)
        state, learned = learner.update(state, written.samples)
        weights, metrics = learner.weights(state), written.metrics | learned
        if learned["updates/non_finite"]:
            raise RunError("The gradient was not finite.")
        if has_moved := learned["updates/applied"]:
            metrics |= self.drift(state.params, self.scorer_for(weights), written.samples[0])
        # A finite gradient can still overflow the weights, and NaN must never be served.
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise RunError(f"After the step, {broken[0]} is not finite.")
        endpoint = self.endpoint_for(weights)
        decision = self.admission(scenario, endpoint if has_moved else None)
        metrics |= {f"gate/{k}": v for k, v in decision.evidence.items() if k != "policy"} | {
            "gate/accepted": int(decision.accepted),
            "staleness/max": max(head.version - turn.oldest_version for turn in turns),
            "time/update": time.perf_counter() - started,
        }
        return Candidate(
            head, [turn.id for turn in turns], state, endpoint, decision, metrics, written
        )

    def keep(self, release: Release, candidate: Candidate) -> None:
        self.states.put(release, candidate.state)
        for name, states in self.companion_states.items():
            states.put(release, candidate.written.companions[name])

    def save_all(self) -> None:
        for states in (self.states, *self.companion_states.values()):
            states.save_all()


class Committer:
    def __init__(self, scenarios: Scenarios, records: Records, publisher: Publisher) -> None:
        self._scenarios, self._records, self._publisher = scenarios, records, publisher
        self._log: MetricsLog | None = None  # None while the stores may lag behind a manifest.

    def catch_up(self) -> None:
        """Finishes what a crash or a full disk left undone. Nothing may train before it has."""
        if self._log is not None:
            return
        run = self._publisher.run
        log = MetricsLog(run.metrics_file, run.tensorboard, resume_after=None)
        logged = {line.get("scenario"): line["step"] for line in read_metrics(run.metrics_file)}
        for scenario in self._scenarios.all():
            if release := scenario.last_training:
                self._records.settle([release])
                if logged.get(scenario.name) != release.step:
                    _write_metrics(log, release)
        self._log = log

    def commit(self, scenario: Scenario, candidate: Candidate) -> Release | None:
        """None if a rollback or a deletion came first. The other turns are then still queued."""
        counts = {f"turns/{status}": n for status, n in self._records.counts(scenario.name).items()}
        with self._scenarios.lock:
            weights = self._publisher.store(candidate.state.params)
            others = {name: state.params for name, state in candidate.written.companions.items()}
            companions = self._publisher.store_all(others)
            now = (self._records.find(receipt, scenario.name) for receipt in candidate.receipts)
            is_queued = all(record and record.status == Status.QUEUED for record in now)
            if scenario.head.release != candidate.parent or not is_queued:
                return None
            release = scenario.last_training = scenario.history.publish(
                "training",
                scenario.next_step,
                weights,
                files=candidate.parent.files,
                evidence=candidate.metrics | counts,
                receipts=[*candidate.receipts, *candidate.written.also_read],
                companions=companions,
                pending=not candidate.decision.accepted,
            )
            log, self._log = self._log, None
            if not release.pending:
                scenario.head = Head(release, candidate.endpoint)
            self._records.settle([release])
        assert log is not None
        _write_metrics(log, release)
        self._log = log
        return release


def _write_metrics(log: MetricsLog, release: Release) -> None:
    name = release.scenario
    prefix = "" if name == DEFAULT_SCENARIO else f"scenario {name}/"
    log.write_step(release.step, release.evidence, prefix=prefix, scenario=name, release=release.id)
