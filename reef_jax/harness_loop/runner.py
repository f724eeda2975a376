"""Runs episodes side by side, so that the endpoint batches them. Each has its own workspace."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict
from tqdm import tqdm

from reef_jax.agent.episodes import Agent, Episode
from reef_jax.agent.harness import Harness, read_harness
from reef_jax.core import preemption
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.records import Checked, Stream, Task, seed_for
from reef_jax.harness_loop.grading import Grader, starting_files
from reef_jax.harness_loop.traces import Trace
from reef_jax.judging.gate import MOST_DROPPED
from reef_jax.sandbox.processes import scratch_folder
from reef_jax.store.trees import write_folder

logger = logging.getLogger(__name__)

Tree = Mapping[str, str]
Grade = Callable[[Task, Episode, Path], tuple[float | None, str]]


class Job(NamedTuple):
    tree: Tree
    task: Task
    draw: str  # With the task, it decides the random numbers, which are the same for every tree.


@dataclass(frozen=True)
class Runner:
    config: ConfigDict
    agent_for: Callable[[Harness], Agent]
    grader: Grader

    def __call__(self, jobs: Sequence[Job], grade: Grade | None = None) -> list[Trace]:
        """A fault of the infrastructure leaves an episode unscored. Too many are an error."""
        pool = ThreadPoolExecutor(self.config.search.parallel, "episode")
        traces: list[Trace] = []
        try:
            running = pool.map(functools.partial(self._run, grade or self.grader), jobs)
            for trace in tqdm(running, "Episodes", len(jobs), leave=False, disable=None):
                traces.append(trace)
                faults = [each.feedback for each in traces if each.end_reason == "fault"]
                if len(faults) > MOST_DROPPED * len(jobs):
                    raise RunError(
                        f"{len(faults)} of {len(jobs)} episodes could not be run. {faults[0]}"
                    )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return traces

    def forgiving(self, task: Task, episode: Episode, workspace: Path) -> tuple[float | None, str]:
        """For a recipe that has a judge of its own for what the grader cannot score."""
        try:
            return self.grader(task, episode, workspace)
        except (RunError, UserError) as error:
            preemption.check()
            logger.warning("An episode is left unscored: %s", error)
            return None, ""

    def _run(self, grade: Grade, job: Job) -> Trace:
        task, agent = job.task, self.agent_for(read_harness(job.tree))
        question = task.question.strip()
        messages = [*task.history, {"role": "user", "content": agent.harness.expand(question)}]
        seed = seed_for(self.config.seed, Stream.EPISODE, question, job.draw)
        verifier = None if task.columns.get("checker") else functools.partial(self._verify, task)
        for _ in range(2):
            with scratch_folder() as workspace:
                write_folder(workspace, starting_files(task))
                try:
                    episode = agent.run(
                        messages, workspace, seed=seed, log=lambda event: None, verifier=verifier
                    )
                except _ScorerError as error:
                    preemption.check()
                    raise RunError(str(error)) from error
                except (OSError, RunError) as error:
                    preemption.check()  # Or a request to stop would be stored as a fault.
                    fault = str(error)
                    continue
                score, feedback = grade(task, episode, workspace)
            seen: Json = episode.summary() | {"messages": episode.messages, "task": task}
            return Trace(question, score=score, feedback=feedback, **seen)
        return Trace(question, "", None, fault, end_reason="fault")

    def _verify(self, task: Task, answer: str) -> Checked:
        try:
            return self.grader.verify(task, answer)
        except RunError as error:
            raise _ScorerError(str(error)) from error


class _ScorerError(Exception):
    """Within an episode too, a broken scorer stops the step. It is not a fault to try again."""
