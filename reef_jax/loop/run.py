"""The driver that gives a recipe tasks: `run`. Also `eval`, which scores as a run does."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ml_collections import ConfigDict

from reef_jax.checkpoints.audit import audit
from reef_jax.core import hosts, plugins, preemption
from reef_jax.core.endpoint import Endpoint, Json
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.releases import ReleaseWeights
from reef_jax.loop.agents import (
    SearchPlan,
    checked_harness,
    open_agent,
    open_environment,
    released_files,
)
from reef_jax.loop.loop import Loop
from reef_jax.loop.search import Search
from reef_jax.recipes import checked_recipe, find_recipe
from reef_jax.recipes.base import WeightRecipe, recipe_code
from reef_jax.rollouts.evaluation import Evaluation, Evaluator
from reef_jax.rollouts.harness import Harness
from reef_jax.rollouts.rollout import Rollouts, Runner
from reef_jax.rollouts.sealed import evaluate_side, examine
from reef_jax.store.files import exists, read_json, write_json
from reef_jax.store.run_directory import RunDirectory, check_secrets_given
from reef_jax.store.trees import store_tree
from reef_jax.tasks.splits import held_out_of_run

if TYPE_CHECKING:
    from reef_jax.loop.parts import Parts
    from reef_jax.loop.training import Training

T = TypeVar("T")


def launched(work: Callable[[], T], workdir: str | os.PathLike[str] | None = None) -> T:
    """Does a command's work on the hosts that a launcher gave it. One host needs no JAX."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(plugins.loading_once())
        if jax := sys.modules.get("jax"):  # Our arrays are on our own mesh, not on the caller's.
            stack.enter_context(jax.set_mesh(None))
            stack.enter_context(jax.enable_x64(False))
            stack.enter_context(jax.numpy_rank_promotion("allow"))
        if os.environ.get("REEF_CLUSTER"):
            from reef_jax.model.runtime import joined_hosts

            stack.enter_context(
                joined_hosts(str(RunDirectory(workdir).compiles) if workdir else None)
            )
        return work()


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> Json:
    recipe, directory = checked_recipe(config), RunDirectory(workdir)
    if recipe.changes == "weights":
        from reef_jax.model.runtime import prepare_runtime

        prepare_runtime()
    with directory.lock(), contextlib.ExitStack() as stack:
        directory.check_resumable(config)
        summary = (_train if recipe.changes == "weights" else _search)(config, directory, stack)
        write_json(directory.summary_file, summary)
        return hosts.on_leader(lambda: summary)()


def drive(stage: Any, done: int) -> Json:
    """Steps a `Training` or a `Search` that has taken `done` steps to its end."""
    with contextlib.closing(Loop(stage.config, stage.run, resume_after=done)) as loop:
        stage.start(loop)
        if stage.has_more():
            hosts.on_leader(stage.run.summary_file.unlink)(missing_ok=True)
        while stage.has_more():
            loop.step(stage)
        return stage.finish(loop)


def _train(config: ConfigDict, run: RunDirectory, stack: contextlib.ExitStack) -> Json:
    parts, recipe, evaluator = build_training(config, run, stack)
    with preemption.listening(), contextlib.closing(resume(parts, recipe, evaluator)) as stage:
        return drive(stage, stage.progress.step)


def build_training(
    config: ConfigDict, run: RunDirectory, stack: contextlib.ExitStack
) -> tuple[Parts, WeightRecipe, Evaluator | None]:
    from reef_jax.learning.losses import load_loss
    from reef_jax.loop.parts import Parts

    parts = Parts(config, run, stack, find_recipe(config))
    _ = load_loss(config), parts.env  # A wrong plug-in is refused before the model is opened.
    evaluator = parts.evaluator()
    with recipe_code(config):
        recipe = parts.recipe.build(parts)
    parts.record()
    return parts, recipe, evaluator


def resume(parts: Parts, recipe: WeightRecipe, evaluator: Evaluator | None) -> Training:
    from reef_jax.loop.training import Training

    stage, summary = Training(parts, parts.run, recipe, evaluator), parts.run.summary_file
    parts.forget_base()
    if not stage.progress.step and exists(summary) and read_json(summary)["steps"]:
        stage.close()
        raise UserError(
            f"{parts.run.path} holds a finished run whose checkpoints are gone, and starting again "
            "would overwrite its metrics. Choose another --workdir."
        )
    return stage


def _search(config: ConfigDict, run: RunDirectory, stack: contextlib.ExitStack) -> Json:
    history, plan = run.releases(), stack.enter_context(contextlib.closing(SearchPlan(config, run)))
    # On a restart the stored seed counts, whatever has become of harness.folder.
    seed = None if history.head() else checked_harness(config).files
    policy = plan.open_policy(stack)
    parts = plan.parts(plan.open_proposer(stack), policy.endpoint)
    run.record(config, {"model.name": policy.identity.fingerprint} | plan.inputs)
    if seed is not None:
        history.publish(
            "creation", 0, ReleaseWeights(policy.identity), files=store_tree(run.files, seed)
        )

    @hosts.on_leader
    def search() -> Json:
        stage = Search(config, run, history, parts)
        return drive(stage, stage.journal.last["step"])

    before, summary = policy.hash_weights(), search()
    if (after := policy.hash_weights()) != before:
        raise RunError("The weights in memory changed during the search. Its scores are void.")
    summary |= {"weights_hash_before": before, "weights_hash_after": after}
    return summary | audit(run.weights, history.find("first"), history.newest()).summary()


def score(config: ConfigDict, workdir: str | None = None, release: str = "head") -> Evaluation:
    """The held-out replies and rewards of a release, or else of the config's model and harness."""
    check_secrets_given(config, unused=("proposer.", "teacher.", "executor.", "homework."))
    recipe = find_recipe(config)
    if not getattr(recipe, "runs_tasks", True):
        raise UserError(
            f"recipe={config.recipe} has no held-out tasks. See best_score in summary.json."
        )
    if not config.data.eval_size:
        raise UserError("data.eval_size=0 turns evaluation off. Give it the number of tasks.")
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(contextlib.closing(open_environment(config)))
        recorded = RunDirectory.existing(workdir).recorded() if workdir else {}
        tasks, others = held_out_of_run(config.data, recorded, has_env=bool(config.env))
        for each in (tasks, *others.values()):
            env.held_out.check(each)
        if recipe.changes == "files":
            agent = stack.enter_context(open_agent(config, workdir, release))
            runner = Runner(config, getattr(agent, "endpoint", cast(Endpoint, None)), env)
            [side] = hosts.on_leader(examine)(runner, [agent.harness.files], tasks)["sides"]
            return evaluate_side(config, side, env.eval_version)
        from reef_jax.loop.models import open_for_sampling, start_engine

        harness = Harness()
        if getattr(recipe, "uses_harness", False):
            harness = checked_harness(
                config, released_files(workdir, release), has_tools=config.rollout.agent
            )
        model, weights = open_for_sampling(config, workdir, release)
        engine = functools.cache(lambda: start_engine(model, weights, stack))
        rollouts = Rollouts(config, env, model.sampler, engine, harness)
        other_sets = {label: model.prompts(each) for label, each in others.items()}
        return Evaluator(config, model.prompts(tasks), rollouts, other_sets)(weights)
