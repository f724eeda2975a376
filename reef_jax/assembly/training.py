"""Builds a training run or an evaluation."""

import contextlib
import os
from typing import Any

from ml_collections import ConfigDict

from reef_jax.agent.harness import Harness
from reef_jax.assembly.agents import checked_harness, released_files
from reef_jax.assembly.models import make_learner, open_for_sampling, start_engine
from reef_jax.core.config import with_defaults
from reef_jax.core.config_checks import check_training_config
from reef_jax.core.config_values import DISCOVERY_RECIPES
from reef_jax.core.errors import RunError, UserError
from reef_jax.model.runtime import prepare_runtime
from reef_jax.model.weights import hash_in_memory
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.rewards import configured_reward
from reef_jax.tasks.splits import load_held_out, load_other_sets
from reef_jax.weight_loop.engine_rollouts import EngineRollouts
from reef_jax.weight_loop.evaluation import Evaluation, Evaluator
from reef_jax.weight_loop.rollouts import DrawGroups, Rollouts


def evaluate(config: ConfigDict, workdir: str | None = None, release: str = "head") -> Evaluation:
    prepare_runtime()
    if config.recipe in DISCOVERY_RECIPES:
        raise UserError(
            f"recipe={config.recipe} has no held-out tasks. See best_score in summary.json."
        )
    if not config.data.eval_size:
        raise UserError("data.eval_size=0 turns evaluation off. Give it the number of tasks.")
    reward, tasks = configured_reward(config), load_held_out(config.data)
    others = load_other_sets(config.data)
    for each in (tasks, *others.values()):
        reward.check_golds(each)
    model, weights = open_for_sampling(config, workdir, release)
    with contextlib.ExitStack() as stack:
        rollouts: DrawGroups = Rollouts(model.sampler, reward)
        if config.rollout.agent:
            texts = released_files(workdir, release) or None if workdir else None
            harness = Harness() if config.recipe == "distil" else checked_harness(config, texts)
            rollouts = EngineRollouts(config, start_engine(model, weights, stack), reward, harness)
        other_sets = {label: model.prompts(each) for label, each in others.items()}
        return Evaluator(config, model.prompts(tasks), rollouts, other_sets)(weights)


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    # Orbax and TensorBoard take a second to import, and only training needs them.
    from reef_jax.assembly.parts import Parts
    from reef_jax.assembly.weight_recipes import BUILDERS
    from reef_jax.weight_loop.loop import TrainingLoop
    from reef_jax.weight_loop.publishing import Publisher

    prepare_runtime()
    config = with_defaults(config)
    check_training_config(config)
    directory = RunDirectory(workdir)
    with directory.lock(), contextlib.ExitStack() as stack:
        directory.check_resumable(config)
        parts = Parts(config, directory, stack)
        (recipe, evaluator), policy = BUILDERS[config.recipe](parts), parts.model.policy
        directory.record(config, {"model.name": parts.identity.fingerprint} | parts.inputs)
        frozen = parts.frozen
        publisher = Publisher(
            directory, policy, parts.identity, {k: v.identity for k, v in frozen.items()}
        )
        learner, params = make_learner(config, policy, parts.base, parts.issue)
        loop = TrainingLoop(config, directory, recipe, learner, evaluator, publisher, params)
        del params, parts  # Or full training would hold the starting weights to the end.
        hashes = {name: hash_in_memory(each.weights) for name, each in frozen.items()}
        summary = loop.run()
        for name, each in frozen.items():  # The audit reads their files; this reads what ran.
            if hash_in_memory(each.weights) != hashes[name]:
                raise RunError(f"The {name}'s weights changed in memory. The run is void.")
        return summary
