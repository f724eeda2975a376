"""A weight recipe under `serve`: a batch of records becomes a release, or leaves no trace.

The order is tensors, manifest, head, statuses, metrics. Up to the manifest a crash loses only the
computation, and the turns train after the restart. From there on, a restart finishes the rest.
"""

import contextlib
import functools
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from reef_jax.checkpoints.training import Checkpoints
from reef_jax.core import hosts
from reef_jax.core.endpoint import Endpoint, Json
from reef_jax.core.errors import Faults, LogpGapError, RunError
from reef_jax.core.records import Metrics, Task
from reef_jax.core.releases import Release, ReleaseWeights
from reef_jax.judging.gate import Decision, Gate, TaskScores
from reef_jax.learning.learner import TrainState
from reef_jax.learning.losses import load_loss
from reef_jax.learning.scorer import Drift
from reef_jax.loop.loop import Loop, Report
from reef_jax.loop.models import make_learner
from reef_jax.loop.parts import Parts
from reef_jax.loop.publishing import Publisher
from reef_jax.model.policy import Weights
from reef_jax.model.weights import adapter_names
from reef_jax.recipes.base import NO_GATE, ServedRecipe, recipe_code
from reef_jax.rollouts.evaluation import evaluation_settings
from reef_jax.rollouts.harness import read_harness
from reef_jax.rollouts.rollout import Rollouts
from reef_jax.sampling.slots import DivergedError
from reef_jax.store.records import Record, Records, Status
from reef_jax.store.releases import folder_name, read_weights
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.scenarios import Head, Scenarios
from reef_jax.store.trees import open_tree
from reef_jax.tasks.splits import load_held_out

logger = logging.getLogger(__name__)


class LocalModel:
    """The engine and the learner, around one copy of the base weights."""

    def __init__(
        self, config: ConfigDict, run: RunDirectory, stack: contextlib.ExitStack, recipe: Any
    ) -> None:
        """Checks all that the config names. Nothing is loaded or compiled before `start`."""
        self.parts = parts = Parts(config, run, stack, recipe, is_served=True)
        self.gate_tasks: list[Task] = []
        if recipe.served:
            load_loss(config)
            recipe.served.check_inputs(config)
            if config.gate.policy not in NO_GATE:
                self.gate_tasks = load_held_out(config.data, has_env=bool(config.env))
                parts.env.held_out.check(self.gate_tasks)
                parts.model.prompts(self.gate_tasks, in_engine=True)
        self.context, self.identity = parts.model.served_context, parts.identity
        self.publisher = Publisher(run, parts.model.policy, self.identity)

    def start(self) -> ReleaseWeights:
        """Starts the engine, and returns the weights that a new scenario begins with."""
        parts, policy = self.parts, self.publisher.policy
        logger.info(
            "Loading %s, and compiling. Later starts reuse the compiles.", parts.config.model.name
        )
        if (history := parts.run.releases()).head():
            self._first = history.find("first").weights
        else:
            adapter = {name: parts.starting_weights[name] for name in adapter_names(policy)}
            self._first = self.publisher.starting_weights(adapter)
        base, dtype = parts.engine.held.weights, policy.settings.dtype
        parts.engine.engine.load = lambda stored: (
            base | self.publisher.load(read_weights(stored), dtype)
        )
        return self._first

    def open_endpoint(self, weights: ReleaseWeights) -> Endpoint:
        frozen = self.parts.engine
        if weights == self._first:
            return frozen
        return replace(frozen, held=frozen.engine.hold_release(asdict(weights)))

    def stage(
        self, loop: Loop, scenarios: Scenarios, records: Records, faults: Faults
    ) -> "ServedTraining":
        return ServedTraining(self, loop, scenarios, records, faults)


class TrainStates:
    """Each scenario's parameters and optimiser, kept in step with its head.

    Parameters always come from a release. A checkpoint adds only the optimiser's moments, which
    stay in use while every later release is an update of the one before, and else start anew.
    """

    def __init__(
        self,
        parts: Parts,
        folder: Path,
        init: Callable[[Weights], TrainState],
        load_params: Callable[[Release], Weights],
    ) -> None:
        self._settings, self._run, self._folder = parts.config.checkpoint, parts.run, folder
        self._init, self._load_params = init, load_params
        self._held: dict[str, tuple[Release, TrainState]] = {}

    def take(self, head: Release) -> TrainState:
        """The step donates the moments, so the state is gone until one is put back."""
        release, state = self._held.pop(head.scenario, (None, None))
        if release and state is not None and release.id == head.id:
            return state
        fresh = self._init(self._load_params(head))
        try:
            if steps := self._unbroken_steps(head.scenario):
                with self._checkpoints(head.scenario) as saves:
                    if (step := saves.latest_step()) is not None and step in steps:
                        return fresh._replace(optimizer=saves.restore(step, fresh.optimizer)[0])
        except RunError as error:
            logger.warning("Going on with a fresh optimiser. %s", error)
        return fresh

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

    @hosts.on_leader
    def _unbroken_steps(self, scenario: str) -> list[int]:
        if not (self._folder / folder_name(scenario)).exists():
            return []
        heads = (each for each in self._run.releases(scenario).newest_first() if not each.pending)
        return [
            each.step for each in itertools.takewhile(lambda r: r.operation == "training", heads)
        ]


class Work(NamedTuple):
    head: Release
    step: int
    records: list[Record]
    is_batch: bool  # Or else they wait for the judge.
    is_fresh: bool = False  # The head drew them all, and in this process.

    def is_same_as(self, other: "Work") -> bool:
        same_turns = [turn.id for turn in self.records] == [turn.id for turn in other.records]
        return self.head == other.head and same_turns


class Trained(NamedTuple):
    work: Work
    states: dict[str, TrainState]  # The policy's is under the empty name.
    endpoint: Endpoint
    metrics: Metrics
    also_read: Sequence[str]
    accepted: bool = False


class ServedTraining:
    def __init__(
        self, model: LocalModel, loop: Loop, scenarios: Scenarios, records: Records, faults: Faults
    ) -> None:
        parts, publisher = model.parts, model.publisher
        self._model, self._parts, self.config, self._loop = model, parts, parts.config, loop
        self._scenarios, self._records, self._faults = scenarios, records, faults
        policy, folder = parts.model.policy, parts.run.checkpoints
        self._learner, _ = make_learner(self.config, policy, parts.base, parts.issue)
        self._recipe: ServedRecipe = parts.recipe.served(parts, records)
        self.learns_from = self._recipe.learns_from
        self._states = {
            "": TrainStates(
                parts, folder, self._learner.init, lambda head: publisher.load(head.weights)
            )
        }
        for name, other in self._recipe.auxiliary.items():
            load = functools.partial(publisher.load_auxiliary, name, other.first)
            self._states[name] = TrainStates(parts, folder / f"_{name}", other.init, load)
        self._drift = Drift(policy, parts.base, parts.scorer(parts.starting_weights), parts.issue)
        self._baselines: dict[str, tuple[ReleaseWeights, TaskScores]] = {}
        self._ungated: dict[str, Trained] = {}  # By scenario: an update whose gate failed to run.
        self._caught_up: set[str] = set()
        self._updating: str | None = None
        self._started = time.time()
        self._unsaved: tuple[Release, dict[str, TrainState]] | None = None

    def close(self) -> None:
        with contextlib.suppress(Exception), self._faults.watching("Saving the optimiser"):
            for states in self._states.values():
                states.save_all()

    def describe(self, scenario: str, counts: dict[str, int]) -> Json:
        size = self._recipe.batch_size
        is_ready = counts.get(Status.QUEUED, 0) >= size
        reports = counts.get(Status.REPORTED, 0) * (self.learns_from == "report")
        has_reports = reports and reports > self._records.waiting_reports(scenario)
        is_busy = is_ready or has_reports or Status.NEW in counts or Status.AWAITING_JUDGE in counts
        return {
            "batch_size": size,
            "batch_ready": is_ready,
            "idle": not is_busy and self._updating != scenario,
        }

    def advance(self, name: str, stop: threading.Event) -> bool:
        """An update is short, so it finishes even if the server is closing."""
        if not (work := self._next_work(name, stop)):
            return False
        if not work.is_batch:
            self._recipe.judge(name, work.records)
            return True
        self._updating = name
        try:
            self._caught_up.discard(name)
            self._loop.step(self, work)
            self._caught_up.add(name)
        finally:
            self._updating = None
        return True

    @hosts.on_leader
    def _next_work(self, name: str, stop: threading.Event) -> Work | None:
        if stop.is_set():
            return None
        scenario = self._scenarios.get(name)
        # Nothing may train until what a crash or a full disk left undone is finished.
        if name not in self._caught_up and scenario.last_training:
            self._records.settle([scenario.last_training])
            self._loop.catch_up(_report(scenario.last_training))
        self._caught_up.add(name)
        self._recipe.link(name)
        head, step = scenario.head.release, scenario.next_step
        if len(batch := self._fresh(head, Status.QUEUED)) == self._recipe.batch_size:
            is_fresh = all(
                turn.oldest_version == head.version and turn.created > self._started
                for turn in batch
            )
            return Work(head, step, batch, True, is_fresh)
        turns = self._fresh(head, Status.AWAITING_JUDGE)
        return Work(head, step, turns, False) if turns else None

    def _fresh(self, head: Release, status: Status) -> list[Record]:
        """Up to a batch of turns. Stale ones on the way are dropped, one by one."""
        size, most = self._recipe.batch_size, self._recipe.max_staleness
        while True:
            turns = self._records.with_status(head.scenario, status, limit=size)
            stale = [turn.id for turn in turns if head.version - turn.oldest_version > most]
            foreign = [turn.id for turn in turns if turn.kind != self.learns_from]
            if not stale and not foreign:  # The recipe may have changed since they were stored.
                return turns
            moved = dict.fromkeys(stale, Status.STALE) | dict.fromkeys(foreign, Status.RECORDED)
            self._records.advance(head.scenario, {turn: (new, {}) for turn, new in moved.items()})

    def propose(self, given: Work) -> Trained | None:
        """The update and the gate's verdict, or None if the batch cannot be trained on.

        A gate that fails says nothing about the batch. The update is kept, and gated again.
        """
        name = given.head.scenario
        trained = self._ungated.pop(name, None)
        if not (trained and trained.work.is_same_as(given)):
            trained = self._train_or_give_up(given)
        if not trained:
            return None
        self._ungated[name] = trained
        gated = self._gated(trained)
        del self._ungated[name]
        return gated

    def _train_or_give_up(self, given: Work) -> Trained | None:
        try:
            with self._faults.watching(f"The last update of {given.head.scenario!r}"):
                return self._train(given)
        except (OSError, LogpGapError):  # The batch is not at fault, so it is kept.
            raise
        except Exception as error:  # The same batch would fail in the same way for ever.
            self._give_up(given, str(error)[:500])
            return None

    @hosts.on_leader
    def _give_up(self, work: Work, cause: str) -> None:
        failure = Status.UPDATE_FAILED, {"error": cause}
        self._records.advance(work.head.scenario, {turn.id: failure for turn in work.records})

    def _train(self, work: Work) -> Trained:
        started, learner, scorer = time.perf_counter(), self._learner, self._parts.scorer
        others = {name: own.take(work.head) for name, own in self._states.items()}
        state = others.pop("")
        with recipe_code(self.config):
            update = self._recipe.sample(
                work.records, work.step, scorer(learner.weights(state)), others
            )
        fresh = {sample.drawn_as for sample in update.samples} if work.is_fresh else ()
        state, learned = learner.update(state, update.samples, fresh)
        weights, metrics = learner.weights(state), update.metrics | learned
        if learned["updates/non_finite"]:
            raise RunError("The gradient was not finite.")
        if learned["updates/applied"]:
            metrics |= self._drift(state.params, scorer(weights), update.samples[0])
        # A finite gradient can still overflow the weights, and NaN must never be served.
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise RunError(f"After the step, {broken[0]} is not finite.")
        metrics |= {
            "staleness/max": max(work.head.version - turn.oldest_version for turn in work.records),
            "time/update": time.perf_counter() - started,
        }
        endpoint = self._parts.engine.holding(weights)
        return Trained(work, {"": state, **update.auxiliary}, endpoint, metrics, update.also_read)

    def _gated(self, trained: Trained) -> Trained:
        started = time.perf_counter()
        decision = Gate("always")([], [])
        if trained.metrics["updates/applied"]:
            decision = self._gate(trained.work.head, trained.endpoint)
        evidence = {f"gate/{k}": v for k, v in decision.evidence.items() if k != "policy"}
        metrics = trained.metrics | evidence | {"gate/accepted": int(decision.accepted)}
        metrics["time/update"] += time.perf_counter() - started
        return trained._replace(metrics=metrics, accepted=decision.accepted)

    @hosts.on_leader
    def _gate(self, head: Release, candidate: Endpoint) -> Decision:
        """Both sides draw the same random numbers, so stored scores are what a rerun would give."""
        gate = Gate.from_config(self.config.gate, auto="always")
        if gate.policy in ("always", "floor"):
            return self._decide(gate, head, candidate, [])
        scenario = self._scenarios.get(head.scenario)
        weights, served = scenario.history.find(self.config.gate.baseline).weights, scenario.head
        if self._baselines.get(scenario.name, (None,))[0] != weights:
            is_loaded = served.release.weights == weights
            endpoint = served.endpoint if is_loaded else self._model.open_endpoint(weights)
            self._baselines[scenario.name] = weights, self._scores(head, endpoint)
        return self._decide(gate, head, candidate, self._baselines[scenario.name][1])

    def _decide(self, gate: Gate, head: Release, candidate: Endpoint, old: TaskScores) -> Decision:
        try:
            return gate(self._scores(head, candidate), old)
        except DivergedError:  # This is the candidate's own fault, which no second try would mend.
            return Decision(False, {"diverged": 1})

    def _scores(self, head: Release, endpoint: Endpoint) -> TaskScores:
        config, parts, samples = self.config, self._parts, self.config.eval.samples
        if not (tasks := self._model.gate_tasks):
            return []
        files = open_tree(parts.run.files, head.files) if config.rollout.agent else {}
        rollouts = Rollouts(
            config,
            parts.env.held_out,
            parts.model.sampler,
            lambda: parts.engine,
            read_harness(files),
        )
        jobs = [(tasks[seed // samples], seed) for seed in range(len(tasks) * samples)]
        # A few at a time, so that clients' requests do not queue behind the whole exam.
        done = rollouts.run(
            rollouts.agent(endpoint, evaluation_settings(config)),
            jobs,
            max(1, config.server.slots // 2),
        )
        return [
            [each.reward for each in done[at : at + samples]] for at in range(0, len(done), samples)
        ]

    def commit(self, candidate: Trained | None) -> Report | None:
        """None if a rollback or a deletion came first. The other turns are then still queued."""
        if not candidate:
            return None
        publisher, states = self._model.publisher, candidate.states
        weights = publisher.store(states[""].params)
        others = publisher.store_all({name: own.params for name, own in states.items() if name})
        if not (release := self._publish(candidate, weights, others)):
            return None
        logger.info(
            "%r: release %s from %d turns with mean reward %+.2f%s.",
            release.scenario,
            release.id,
            len(candidate.work.records),
            candidate.metrics.get("reward/mean", math.nan),
            ", held back by the gate" if release.pending else "",
        )
        self._unsaved = None if release.pending else (release, states)
        return _report(release)

    @hosts.on_leader
    def _publish(
        self, candidate: Trained, weights: ReleaseWeights, others: dict[str, ReleaseWeights]
    ) -> Release | None:
        work, records = candidate.work, self._records
        scenario, receipts = (
            self._scenarios.get(work.head.scenario),
            [turn.id for turn in work.records],
        )
        counts = {f"turns/{status}": n for status, n in records.counts(scenario.name).items()}
        with self._scenarios.lock:
            now = (records.find(receipt, scenario.name) for receipt in receipts)
            is_queued = all(record and record.status == Status.QUEUED for record in now)
            if scenario.head.release != work.head or not is_queued:
                return None
            release = scenario.last_training = scenario.history.publish(
                "training",
                work.step,
                weights,
                files=work.head.files,
                evidence=candidate.metrics | counts,
                receipts=[*receipts, *candidate.also_read],
                companions=others,
                pending=not candidate.accepted,
            )
            if not release.pending:
                scenario.head = Head(release, candidate.endpoint)
            records.settle([release])
        if self.config.release.keep:
            self._scenarios.remove_old_tensors(self.config.release.keep)
        return release

    def save(self, *, is_stopping: bool = False) -> None:
        if self._unsaved:
            (release, states), self._unsaved = self._unsaved, None
            with contextlib.suppress(Exception), self._faults.watching("Saving the optimiser"):
                for name, own in self._states.items():
                    own.put(release, states[name])


def _report(release: Release) -> Report:
    return Report(
        release.step, dict(release.evidence), {"scenario": release.scenario, "release": release.id}
    )
