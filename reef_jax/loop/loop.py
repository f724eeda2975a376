"""The one loop: a recipe proposes a candidate, which is gated, committed, logged and saved.

A stage is a recipe of either kind, with what it has done so far. `run` steps one on tasks until it
is done, `serve` steps one whenever records are ready, and `two_loops` alternates two. A restart
goes back to what was saved, drops the later metrics, and takes those steps again.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from ml_collections import ConfigDict

from reef_jax.core import hosts
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.records import Metrics
from reef_jax.core.releases import DEFAULT_SCENARIO
from reef_jax.core.secrets import masked_config
from reef_jax.store.metrics import MetricsLog, read_metrics, rollout_files, write_rollouts
from reef_jax.store.run_directory import RunDirectory

logger = logging.getLogger(__name__)


class Report(NamedTuple):
    """Of a committed step."""

    step: int
    metrics: Metrics
    labels: Mapping[str, str] = {}  # For its line in metrics.jsonl.
    texts: Mapping[str, str] = {}  # For TensorBoard.
    rollouts: Iterable[Json] = ()
    # What may fail without costing the step, such as its evaluation. It runs after the save.
    afterwards: Callable[["Loop"], None] = lambda loop: None


class Stage(Protocol):
    def propose(self, given: Any) -> Any:
        """Takes a step, on the records that are given if any. It leaves no trace on the disk."""

    def commit(self, candidate: Any) -> Report | None:
        """Gates the candidate, and releases what is due. None if it is void."""

    def save(self, *, is_stopping: bool = False) -> None:
        """What a resume needs besides the releases, if that is due."""


class Loop:
    def __init__(self, config: ConfigDict, run: RunDirectory, *, resume_after: int | None) -> None:
        """What was logged after step `resume_after` is dropped."""
        self._config, self._run, self._resume_after = config, run, resume_after
        self._logged: dict[str, int] = {}  # Each scenario's last step.
        self._wandb: Any = None
        if resume_after is not None:
            self.catch_up(None)

    def step(self, stage: Stage, given: Any = None) -> None:
        with _saving_on_failure(stage), self._traced_on_demand():
            candidate = stage.propose(given)
        if report := stage.commit(candidate):
            self._write(report)
            stage.save()
            with _saving_on_failure(stage):
                report.afterwards(self)

    @hosts.on_leader
    def catch_up(self, last: Report | None) -> None:
        """Logs the last committed step, if a crash or a full disk came between."""
        if self._log and last and self._logged.get(_scenario(last.labels)) != last.step:
            self._write(last)

    @hosts.on_leader
    def draw(self, step: int, metrics: Metrics) -> None:
        self._log.board.draw(step, metrics)
        self._mirror(step, metrics)

    @hosts.on_leader
    def amend(self, step: int, metrics: Metrics, *, in_place_of: str = "") -> None:
        """Adds figures to a step that is logged, and drops those whose names have that prefix."""
        self._log.amend(step, metrics, in_place_of)
        self.draw(step, metrics)

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish()

    def _mirror(self, step: int, metrics: Metrics) -> None:
        """To Weights & Biases. Its counter cannot go back, as a resume does, so ours is a key."""
        if not (project := self._config.wandb.project):
            return
        if not self._wandb:
            import wandb

            try:
                self._wandb = wandb.init(
                    project=project,
                    name=self._run.path.name,
                    id=hashlib.sha256(str(self._run.path).encode()).hexdigest()[:16],
                    dir=self._run.disk,
                    config=json.loads(json.dumps(masked_config(self._config))),
                    resume="allow",
                    reinit="create_new",
                )
            except wandb.Error as error:
                raise UserError(f"wandb.project={project}: {error}") from error
            self._wandb.define_metric("*", step_metric="step")
        self._wandb.log({"step": step, **metrics})

    @functools.cached_property
    def _log(self) -> MetricsLog:
        run, after = self._run, self._resume_after
        log = MetricsLog(run.metrics_file, run.tensorboard, resume_after=after)
        self._logged = {_scenario(line): line["step"] for line in read_metrics(run.metrics_file)}
        for step, path in rollout_files(run.rollouts).items():
            if after is not None and step > after:
                path.unlink()
        return log

    @hosts.on_leader
    def _write(self, report: Report) -> None:
        log, scenario = self._log, _scenario(report.labels)
        prefix = "" if scenario == DEFAULT_SCENARIO else f"scenario {scenario}/"
        kept = itertools.islice(report.rollouts, self._config.rollout.keep)
        write_rollouts(self._run.rollouts, report.step, kept)
        log.write_step(report.step, report.metrics, prefix=prefix, **report.labels)
        self._logged[scenario] = report.step
        self._mirror(report.step, {prefix + name: value for name, value in report.metrics.items()})
        for tag, text in report.texts.items():
            log.board.show_text(report.step, prefix + tag, text)

    @contextlib.contextmanager
    def _traced_on_demand(self) -> Iterator[None]:
        """A profiler trace of this step, if the user has asked for one by creating a file."""
        run, jax = self._run, sys.modules.get("jax")
        if not (jax and hosts.is_leader() and run.profile_request.exists()):
            yield
            return
        run.profile_request.unlink(missing_ok=True)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Its events would crowd out those of the devices.
        with jax.profiler.trace(run.tensorboard, profiler_options=options):
            yield
        logger.info("A trace of this step is in %s.", run.path / "tensorboard" / "plugins")


@contextlib.contextmanager
def _saving_on_failure(stage: Stage) -> Iterator[None]:
    """So that SIGTERM, or a broken plug-in, costs no step."""
    try:
        yield
    except Exception as error:
        cluster = hosts.in_step()
        if cluster and error is not cluster.shared_error and not isinstance(error, UserError):
            cluster.abandon(error)
        if isinstance(error, RunError | UserError):
            stage.save(is_stopping=True)
        raise


def _scenario(labels: Mapping[str, Any]) -> str:
    return labels.get("scenario", DEFAULT_SCENARIO)
