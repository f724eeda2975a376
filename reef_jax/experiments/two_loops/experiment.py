"""Runs the arms on one engine, scores them on tasks that no loop sees, and reports."""

import contextlib
import functools
import logging
import os

from ml_collections import ConfigDict

from reef_jax.core import hosts, preemption
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import UserError
from reef_jax.core.records import Task
from reef_jax.experiments.report.page import write_report
from reef_jax.experiments.two_loops import schedule
from reef_jax.experiments.two_loops.arm import Arm
from reef_jax.experiments.two_loops.budget import take_search_turn, take_training_turn
from reef_jax.experiments.two_loops.scores import ArmScores
from reef_jax.experiments.two_loops.shares import CROSSED_FILE, shares
from reef_jax.loop.build import Built, build
from reef_jax.loop.build_search import BuiltSearch, build_search, open_proposer
from reef_jax.loop.run_log import RunLog
from reef_jax.model.runtime import prepare_runtime
from reef_jax.model.weights import adapter_names
from reef_jax.recipes import free_keys
from reef_jax.store.files import write_json
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.trees import store_tree
from reef_jax.tasks.sources import Source, read_tasks
from reef_jax.tasks.splits import Splits, fingerprint

logger = logging.getLogger(__name__)


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> Json:
    """Runs or resumes the comparison, and returns its `summary.json`."""
    prepare_runtime()
    schedule.check(config)
    if "://" in str(workdir):
        raise UserError(
            "two_loops keeps its arms in folders. Give it a local or mounted --workdir."
        )
    home = RunDirectory(workdir)
    with home.lock(), preemption.listening(), contextlib.ExitStack() as stack:
        search_config = schedule.search_config(config)
        free = [*free_keys(config), *free_keys(search_config)]
        _check_resumable(home, config, free)
        search = build_search(search_config, home, stack)
        built = build(schedule.training_config(config), home, stack)
        families = {"sealed": search.sealed} | _other_family(search, built.splits)
        built.inputs["two_loops.other"] = fingerprint(families.get("other", []))
        home.record(config, built.inputs, free=free)
        scores = ArmScores(search, home, families)
        # A local proposer is loaded only if a search turn is still to come.
        proposer = functools.cache(lambda: open_proposer(search.config, home, stack))
        arms = {}
        results = {}
        for name in schedule.arms_of(config.two_loops):
            arm = _open_arm(name, home, search, built, free, stack)
            phases = schedule.turns_of(name, config.two_loops)
            for loop, until, _ in phases[len(arm.turns) :]:
                logger.info("Arm %s: the %s loop, up to %d rollouts.", name, loop, until)
                if loop == "harness":
                    take_search_turn(arm, search, proposer(), until)
                else:
                    take_training_turn(arm, built, until)
                arm.end_turn(loop)
            arms[name] = arm
            results[name] = {"arm": name} | scores.summary(arm, phases)
            write_json(arm.run.summary_file, results[name])
        crossed = scores.crossed(arms)
        write_json(home.path / CROSSED_FILE, {"scores": crossed})
        *_, last = results.values()
        summary = {
            "budget": config.two_loops.budget,
            **{key: last[key] for key in ("eval_size", "eval_before", "eval_after")},
            "arms": results,
            "pairs": scores.between(arms),
            "shares": shares(crossed),
        }
        write_json(home.summary_file, summary)
        _write_page(home)
        return summary


@hosts.on_leader
def _write_page(home: RunDirectory) -> None:
    write_report([home.path], home.path / "report.html")


def _check_resumable(home: RunDirectory, config: ConfigDict, free: list[str]) -> None:
    home.check_resumable(config, free=free)
    if home.recorded() and home.config().steps != config.steps:
        raise UserError(
            "A comparison cannot be extended: its turns are over. Keep `steps` as it was."
        )


def _other_family(search: BuiltSearch, splits: Splits) -> dict[str, list[Task]]:
    """Reads the tasks of `two_loops.other`, without those that are trained on."""
    settings = search.config.two_loops
    data = search.config.data
    if not settings.other:
        return {}
    key = splits.key or (lambda task: task.identity)
    seen = set(map(key, splits.train))
    source = Source(settings.other, data.eval_split, encoding=data.encoding)
    found = read_tasks(source, settings.other_size)
    tasks = [task for task in found if key(task) not in seen]
    if len(tasks) < 2:
        raise UserError(f"two_loops.other={settings.other} needs tasks that are not trained on.")
    search.env.held_out.check(tasks)
    return {"other": tasks}


def _open_arm(
    name: str,
    home: RunDirectory,
    search: BuiltSearch,
    built: Built,
    free: list[str],
    stack: contextlib.ExitStack,
) -> Arm:
    """Opens an arm's run directory. Every arm starts from the same release."""
    run = RunDirectory(home.path / name)
    stack.enter_context(run.lock())
    config = built.recipe.config if "weights" in schedule.ARMS[name] else search.config
    run.record(config, built.inputs, free=free)
    models = built.models
    arm = Arm(run, models)
    if not arm.history.head():
        adapter = {each: models.starting_weights[each] for each in adapter_names(models.policy)}
        files = store_tree(run.files, built.recipe.rollouts.harness.files)
        arm.history.publish("creation", 0, arm.publisher.starting_weights(adapter), files=files)
        RunLog(config, run).rewind(0)  # An arm that takes no step still has its log.
    if name == "prompt" and arm.history.newest() == arm.history.find("first"):
        _publish_prompt(arm, config.two_loops.prompt)
    is_unfinished = len(arm.turns) < len(schedule.turns_of(name, config.two_loops))
    is_own = arm.history.newest().operation in ("creation", "training")
    if is_unfinished and not is_own and not config.search.recheck_every:
        raise UserError(f"The head of {run.path} was moved by hand, which voids the comparison.")
    return arm


def _publish_prompt(arm: Arm, prompt: str) -> None:
    """Releases the starting harness, with the prompt after any rules that it has."""
    first = arm.history.newest()
    tree = arm.tree(first)
    rules = f"{tree.get('rules.md', '').strip()}\n\n{prompt}".strip()
    files = store_tree(arm.run.files, {**tree, "rules.md": rules})
    arm.history.publish("training", 0, first.weights, files=files)
