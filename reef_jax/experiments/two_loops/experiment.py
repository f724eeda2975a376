"""Runs the four arms on one engine, compares them, and writes the report."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable

from ml_collections import ConfigDict

from reef_jax.assembly.parts import Parts
from reef_jax.assembly.searching import Plan
from reef_jax.core import preemption
from reef_jax.core.config import with_defaults
from reef_jax.core.endpoint import Endpoint, Json
from reef_jax.core.errors import UserError
from reef_jax.core.records import Task
from reef_jax.experiments.report.page import write_report
from reef_jax.experiments.two_loops import schedule, searching, training
from reef_jax.experiments.two_loops.arm import Arm
from reef_jax.experiments.two_loops.scoring import Examiner
from reef_jax.harness_loop.grading import Grader
from reef_jax.harness_loop.search import Search
from reef_jax.model.runtime import prepare_runtime
from reef_jax.model.weights import adapter_names
from reef_jax.store.files import write_json
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.trees import store_tree
from reef_jax.tasks.sources import Source, read_tasks
from reef_jax.tasks.splits import fingerprint

logger = logging.getLogger(__name__)


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> Json:
    prepare_runtime()
    config = with_defaults(config)
    schedule.check(config)
    if "://" in str(workdir):
        raise UserError(
            "two_loops keeps its arms in folders. Give it a local or mounted --workdir."
        )
    home = RunDirectory(workdir)
    with home.lock(), preemption.listening(), contextlib.ExitStack() as stack:
        _check_resumable(home, config)
        plan = Plan(schedule.search_config(config), home)
        stack.callback(plan.close)
        parts = Parts(schedule.training_config(config), home, stack)
        families = {"sealed": plan.sealed} | _other_family(plan, parts)
        _ = parts.prompts, parts.harness  # Bad ones are refused before anything is recorded.
        parts.inputs |= {
            "model.name": parts.identity.fingerprint,
            "two_loops.other": fingerprint(families.get("other", [])),
        }
        home.record(config, parts.inputs)
        examiner = Examiner(plan, home.path / "scores", families)
        proposer = functools.cache(lambda: plan.open_proposer(stack))
        arms, results = {}, {}
        for name in schedule.ARMS:
            arms[name] = _open_arm(name, home, plan, parts)
            results[name] = _run_arm(name, arms[name], plan, proposer, examiner)
        summary = {
            "budget": config.two_loops.budget,
            **{key: results["both"][key] for key in ("eval_size", "eval_before", "eval_after")},
            "arms": results,
            "pairs": examiner.between(arms),
        }
        write_json(home.summary_file, summary)
        write_report([home.path], home.path / "report.html")
        return summary


def _check_resumable(home: RunDirectory, config: ConfigDict) -> None:
    home.check_resumable(config)
    if home.config_file.exists() and home.config().steps != config.steps:
        raise UserError(
            "A comparison cannot be extended: its turns are over. Keep `steps` as it was."
        )


def _other_family(plan: Plan, parts: Parts) -> dict[str, list[Task]]:
    settings, data = plan.config.two_loops, plan.config.data
    if not settings.other:
        return {}
    seen = {task.identity for task in parts.splits.train}
    found = read_tasks(Source(settings.other, data.eval_split), settings.other_size)
    tasks = [task for task in found if task.identity not in seen]
    if len(tasks) < 2:
        raise UserError(f"two_loops.other={settings.other} needs tasks that are not trained on.")
    Grader(plan.config, parts.reward).check(tasks)
    return {"other": tasks}


def _open_arm(name: str, home: RunDirectory, plan: Plan, parts: Parts) -> Arm:
    """Every arm starts from the same release."""
    run = RunDirectory(home.path / name)
    parts.stack.enter_context(run.lock())
    run.record(parts.config if "weights" in schedule.ARMS[name] else plan.config, parts.inputs)
    arm = Arm(run, parts, Search(plan.config, run, history := run.releases()))
    if not history.head():
        adapter = {n: parts.starting_weights[n] for n in adapter_names(parts.model.policy)}
        files = store_tree(run.files, parts.harness.files)
        history.publish("creation", 0, arm.publisher.starting_weights(adapter), files=files)
        arm.open_log()
    is_unfinished = len(arm.turns) < len(schedule.turns_of(name, plan.config.two_loops))
    is_own = history.newest().operation in ("creation", "training")
    if is_unfinished and not is_own and not plan.config.search.recheck_every:
        raise UserError(f"The head of {run.path} was moved by hand, which voids the comparison.")
    return arm


def _run_arm(
    name: str, arm: Arm, plan: Plan, proposer: Callable[[], Endpoint | None], examiner: Examiner
) -> Json:
    turns = schedule.turns_of(name, plan.config.two_loops)
    for turn in turns[len(arm.turns) :]:
        logger.info("Arm %s: the %s loop, up to %d rollouts.", name, turn.loop, turn.until)
        if turn.loop == "harness":
            searching.take_turn(arm, plan, proposer(), turn.until)
        else:
            training.take_turn(arm, turn.until)
        arm.end_turn(turn.loop)
    write_json(arm.run.summary_file, summary := {"arm": name} | examiner.summary(arm, turns))
    return summary
