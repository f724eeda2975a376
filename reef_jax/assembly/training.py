"""Builds a training run or an evaluation."""

import os
from typing import Any

from ml_collections import ConfigDict

from reef_jax.assembly.models import (
    base_dtype,
    configured_lora,
    make_learner,
    open_for_sampling,
    open_model,
)
from reef_jax.core.config import with_defaults
from reef_jax.core.config_checks import check_training_config
from reef_jax.core.errors import UserError
from reef_jax.model.runtime import prepare_runtime
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.rewards import load_reward
from reef_jax.tasks.splits import fingerprint, load_held_out, load_splits
from reef_jax.weight_loop.evaluation import Evaluation, Evaluator
from reef_jax.weight_loop.grpo import Grpo
from reef_jax.weight_loop.rollouts import Rollouts


def evaluate(config: ConfigDict, workdir: str | None = None, release: str = "head") -> Evaluation:
    prepare_runtime()
    if not config.data.eval_size:
        raise UserError("data.eval_size=0 turns evaluation off. Give it the number of tasks.")
    reward, tasks = load_reward(config.reward), load_held_out(config.data)
    reward.check_golds(tasks)
    model, weights = open_for_sampling(config, workdir, release)
    return Evaluator(config, model.prompts(tasks), Rollouts(model.sampler, reward))(weights)


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    # Orbax and TensorBoard take a second to import, and only training needs them.
    from reef_jax.weight_loop.loop import TrainingLoop
    from reef_jax.weight_loop.publishing import Publisher

    prepare_runtime()
    config = with_defaults(config)
    check_training_config(config)
    directory = RunDirectory(workdir)
    with directory.lock():
        directory.check_resumable(config)
        reward, splits = load_reward(config.reward), load_splits(config.data)
        reward.check_golds([*splits.train, *splits.held_out])
        model = open_model(config, configured_lora(config))
        rollouts = Rollouts(model.sampler, reward)
        recipe = Grpo(config, model.prompts(splits.train), rollouts)
        evaluator = Evaluator(config, model.prompts(splits.held_out), rollouts)
        publisher = Publisher(directory, model.policy, model.identity())
        inputs = {
            "model.name": publisher.base.fingerprint,
            "data.train": fingerprint(splits.train),
            "data.eval": fingerprint(splits.held_out),
        }
        directory.record(config, inputs)
        learner, params = make_learner(
            config, model.policy, model.load_base(base_dtype(model.policy))
        )
        loop = TrainingLoop(config, directory, recipe, learner, evaluator, publisher, params)
        del params  # Or full training would hold the starting weights to the end.
        return loop.run()
