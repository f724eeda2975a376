"""Builds what a config names. Every check on the user's input comes before the first compile."""

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from reef_jax.checkpoints.release_tensors import open_release
from reef_jax.core.chat import Chat
from reef_jax.core.config import with_defaults
from reef_jax.core.config_checks import check_config, check_training_config
from reef_jax.core.errors import UserError
from reef_jax.core.records import Prompt, Task
from reef_jax.core.releases import BaseModel, Lora
from reef_jax.learning.learner import Learner
from reef_jax.model import weights as model_weights
from reef_jax.model.architecture import Architecture, read_architecture
from reef_jax.model.decoder import DecoderSettings
from reef_jax.model.hub import ModelFolder, find_model
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.runtime import prepare_runtime
from reef_jax.model.sharding import make_mesh
from reef_jax.model.tensor_files import TensorFolder
from reef_jax.sampling.sampler import Sampler
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.prompts import render_prompts
from reef_jax.tasks.rewards import load_reward
from reef_jax.tasks.splits import fingerprint, load_held_out, load_splits
from reef_jax.weight_loop.evaluation import Evaluation, Evaluator
from reef_jax.weight_loop.grpo import Grpo
from reef_jax.weight_loop.rollouts import Rollouts


@dataclass(frozen=True)
class Model:
    """A pretrained model, checked against a config. Its weights are fetched when first needed."""

    config: ConfigDict
    folder: ModelFolder
    chat: Chat
    sampler: Sampler

    @property
    def policy(self) -> Policy:
        return self.sampler.policy

    @functools.cached_property
    def tensors(self) -> TensorFolder:
        tensors = TensorFolder(find_model(self.folder.name, self.folder.revision).path)
        model_weights.check_base_tensors(self.policy, tensors)
        return tensors

    def identity(self) -> BaseModel:
        specs = self.policy.without_adapter().tensors.values()
        size = sum(math.prod(spec.shape) for spec in specs)
        return BaseModel(self.folder.name, self.folder.revision, self.tensors.content_hash(), size)

    def prompts(self, tasks: Sequence[Task]) -> list[Prompt]:
        prompts = render_prompts(tasks, self.chat, self.config.data)
        for prompt in prompts:
            try:
                self.sampler.check_fit(prompt.ids, self.config.sampling.max_new_tokens)
            except UserError as error:
                raise UserError(f"{prompt.task.origin}: {error}") from error
        return prompts

    def load_base(self, dtype: Any, tensors: TensorFolder | None = None) -> Weights:
        names = model_weights.base_names(self.policy)
        return model_weights.load_weights(self.policy, tensors or self.tensors, names, dtype)


def configured_lora(config: ConfigDict) -> Lora | None:
    rank, alpha = config.model.lora_rank, config.model.lora_alpha
    return Lora(rank, alpha or 2.0 * rank, config.model.lora_targets) if rank else None


def make_policy(
    config: ConfigDict, architecture: Architecture, usable_ids: int, lora: Lora | None
) -> Policy:
    dtype = config.model.dtype
    if dtype == "auto":
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    mesh = make_mesh(config.mesh, architecture)
    settings = DecoderSettings(architecture, mesh, jnp.dtype(dtype), lora, config.model.remat)
    return Policy(settings, min(usable_ids, architecture.vocabulary))


def open_model(config: ConfigDict, lora: Lora | None, base: BaseModel | None = None) -> Model:
    """The model that the config names, or else a release's `base`."""
    name, revision = (base.name, base.revision) if base else (config.model.name, None)
    folder = find_model(name, revision, weights=False)
    architecture = read_architecture(folder.path)
    chat = Chat(folder.path, thinking=config.data.thinking)
    policy = make_policy(config, architecture, chat.vocabulary, lora)
    sampler = Sampler(policy, chat.end_ids, chat.decode, config.sampling.slots)
    return Model(config, folder, chat, sampler)


def base_dtype(policy: Policy) -> Any:
    """A frozen base is held in the compute type; a trained one is its own float32 master copy."""
    return policy.settings.dtype if policy.settings.lora else jnp.float32


def make_learner(config: ConfigDict, policy: Policy, base: Weights) -> tuple[Learner, Weights]:
    """The learner, and the parameters that it starts from."""
    params = model_weights.new_adapter(policy, config.seed) if policy.settings.lora else base
    return Learner(config, policy, base, params), params


def open_for_sampling(
    config: ConfigDict, workdir: str | None = None, release: str = "head"
) -> tuple[Model, Weights]:
    """The config's pretrained model, or with `workdir` one of that run's releases."""
    prepare_runtime()
    check_config(config)
    if workdir is None:
        model = open_model(config, None)
        return model, model.load_base(model.policy.settings.dtype)
    directory = RunDirectory.existing(workdir)
    stored = directory.releases().find(release).weights
    model = open_model(config, stored.lora, stored.base)
    tensors, adapter = open_release(directory.weights, stored)
    dtype = model.policy.settings.dtype
    weights = model.load_base(dtype, tensors)
    if adapter:
        weights |= model_weights.load_weights(model.policy, adapter, adapter.shapes, dtype)
    return model, weights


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
            "model.name": f"sha256 {publisher.base.content_hash[:16]}",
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
