"""What recipes are built from. Each part is loaded when it is first asked for."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import optax
from ml_collections import ConfigDict

from reef_jax.core.config import with_overrides
from reef_jax.core.endpoint import Endpoint, Scorer
from reef_jax.core.errors import UserError
from reef_jax.core.http_endpoint import HttpEndpoint
from reef_jax.core.records import Prompt, Task
from reef_jax.core.releases import BaseModel
from reef_jax.learning.scalar_model import ScalarLearner
from reef_jax.learning.scorer import LocalScorer
from reef_jax.loop import models
from reef_jax.loop.agents import checked_harness, open_environment
from reef_jax.model.policy import Weights
from reef_jax.model.sharding import Issue, issue_here
from reef_jax.model.weights import new_adapter
from reef_jax.rollouts.environments import Environment
from reef_jax.rollouts.evaluation import Evaluator
from reef_jax.rollouts.harness import Harness
from reef_jax.rollouts.rollout import Rollouts, needs_engine
from reef_jax.sampling.local_endpoint import LocalEndpoint
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.splits import Splits, splits_of_run

logger = logging.getLogger(__name__)


class FrozenModel(NamedTuple):
    identity: BaseModel
    weights: Weights  # Empty behind a URL.


@dataclass
class Parts:
    config: ConfigDict
    run: RunDirectory
    stack: contextlib.ExitStack
    recipe: Any  # Its class.
    is_served: bool = False
    inputs: dict[str, str] = field(default_factory=dict)  # Fingerprints, which a resume must match.
    frozen: dict[str, FrozenModel] = field(default_factory=dict)

    @functools.cached_property
    def model(self) -> models.Model:
        return models.open_model(self.config, models.configured_lora(self.config), run=self.run)

    @property
    def _is_scored(self) -> bool:
        config = self.config
        if self.recipe.needs_reward(config) and not (config.reward or config.env):
            raise UserError(f"recipe={config.recipe} learns from rewards. Set `reward` or `env`.")
        return bool(config.reward or config.env or config.eval.reward)

    @functools.cached_property
    def env(self) -> Environment:
        if not self._is_scored:
            return Environment(self.config, None)
        return self.stack.enter_context(contextlib.closing(open_environment(self.config)))

    @functools.cached_property
    def splits(self) -> Splits:
        splits, inputs = splits_of_run(
            self.config.data, self.run.recorded(), has_env=bool(self.config.env)
        )
        train = [] if getattr(self.recipe, "reads_targets", False) else splits.train
        self.env.check(train)
        for tasks in (splits.held_out, *splits.other_sets.values()):
            self.env.held_out.check(tasks)
        self.inputs |= inputs
        return splits

    @functools.cached_property
    def prompts(self) -> Sequence[Prompt]:
        """The training tasks."""
        return self._rendered(self.splits.train)

    def _rendered(self, tasks: Sequence[Task]) -> Sequence[Prompt]:
        in_engine = self.recipe.is_asynchronous or needs_engine(self.config)
        return self.model.prompts(tasks, in_engine=in_engine or bool(self.rollouts.harness.files))

    def evaluator(self) -> Evaluator | None:
        if not (self.recipe.runs_tasks and self.splits.held_out and self._is_scored):
            return None
        others = {label: self._rendered(each) for label, each in self.splits.other_sets.items()}
        return Evaluator(self.config, self._rendered(self.splits.held_out), self.rollouts, others)

    @functools.cached_property
    def harness(self) -> Harness:
        harness = checked_harness(
            self.config, has_tools=self.config.rollout.agent or not self.recipe.uses_harness
        )
        self.note_input("harness.folder", repr(sorted(harness.files.items())))
        return harness

    @functools.cached_property
    def rollouts(self) -> Rollouts:
        config, recorded = self.config, self.run.recorded()
        has_harness = self.recipe.uses_harness and (config.rollout.agent or config.harness.folder)
        if has_harness and recorded and "harness.folder" not in recorded:
            logger.warning("This run began without harness.folder, and so goes on without it.")
            has_harness = False
        harness = self.harness if has_harness else Harness()
        return Rollouts(config, self.env, self.model.sampler, lambda: self.engine, harness)

    def note_input(self, key: str, content: str) -> None:
        digest = hashlib.sha256(content.encode(errors="replace")).hexdigest()
        self.inputs[key] = f"sha256 {digest[:16]}"

    def record(self) -> None:
        """Stores the config, or refuses one that cannot resume the run."""
        self.run.record(self.config, {"model.name": self.identity.fingerprint} | self.inputs)

    @functools.cached_property
    def identity(self) -> BaseModel:
        return self.model.identity()

    @functools.cached_property
    def base(self) -> Weights:
        policy, trains = self.model.policy, self.recipe.changes == "weights"
        return self.model.load_base(
            models.base_dtype(policy) if trains else policy.settings.frozen_dtype
        )

    @functools.cached_property
    def starting_weights(self) -> Weights:
        """A new adapter adds exactly 0. So this is the base model, on the policy's own compiles."""
        return self.base | new_adapter(self.model.policy, self.config.seed)

    def forget_base(self) -> None:
        """Or training all parameters would hold the starting weights to the end."""
        if not self.config.model.lora_rank:
            vars(self).pop("base", None)
            vars(self).pop("starting_weights", None)

    @functools.cached_property
    def engine(self) -> LocalEndpoint:
        """It holds the starting weights."""
        return self._start(self.model, self.starting_weights)

    def _start(self, model: models.Model, weights: Weights) -> LocalEndpoint:
        endpoint = models.start_engine(model, weights, self.stack)
        endpoint.engine.is_preemptible = not self.is_served
        return endpoint

    @property
    def issue(self) -> Issue:
        """Training that goes on while the engine samples takes turns with it."""
        is_shared = self.is_served or self.recipe.is_asynchronous
        return self.engine.engine.issue if is_shared else issue_here

    @property
    def reference(self) -> Scorer:
        return LocalScorer(self.config.train, self.model.policy.without_adapter(), self.base)

    def scorer(self, weights: Weights) -> Scorer:
        return LocalScorer(self.config.train, self.model.policy, weights, self.issue)

    def scalar_learner(self, optax_loss: str, learning_rate: float) -> ScalarLearner:
        """For a critic or a reward model."""
        policy, loss = self.model.policy, getattr(optax, optax_loss)
        return ScalarLearner(self.config, policy, self.base, loss, learning_rate, self.issue)

    def keep_frozen(self, name: str, identity: BaseModel, weights: Weights) -> None:
        """Releases list this model, and the run is void if its weights change in memory."""
        self.frozen[name] = FrozenModel(identity, weights)

    def frozen_scorer(self, name: str) -> Scorer:
        """The model that `<name>.model` gives. It reads the policy's tokens."""
        own = {"model.name": self.config[name].model, "model.revision": ""}
        model = models.open_model(with_overrides(self.config, own), None, run=self.run)
        if not model.chat.has_tokens_of(self.model.chat):
            raise UserError(
                f"{name}.model={own['model.name']} has another tokenizer than model.name, so it "
                "cannot score the policy's tokens. Take a model of the same family."
            )
        weights, identity = model.load_base(model.policy.settings.frozen_dtype), model.identity()
        self.inputs[f"{name}.model"] = identity.fingerprint
        self.keep_frozen(name, identity, weights)
        return LocalScorer(self.config.train, model.policy, weights)

    def frozen_endpoint(self, name: str) -> Endpoint:
        """The judge or the executor: at its URL, or its own local model, or else the base."""
        settings = self.config[name]
        if settings.url:
            self.keep_frozen(name, BaseModel(settings.model or "proxied", None, "", 0), {})
            return HttpEndpoint.from_config(settings, attempts=self.config.endpoint.attempts)
        identity, endpoint = self.identity, None
        if settings.model:
            own = with_overrides(self.config, {"model.name": settings.model, "model.revision": ""})
            model, weights = models.open_frozen(own, self.run)
            identity, endpoint = model.identity(), self._start(model, weights)
            self.inputs[f"{name}.model"] = identity.fingerprint
        endpoint = endpoint or self.engine
        self.keep_frozen(name, identity, endpoint.held.weights)
        return endpoint
