"""What weight recipes are built from. Each part is loaded when a recipe first asks for it."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ml_collections import ConfigDict

from reef_jax.agent.harness import Harness
from reef_jax.assembly import models
from reef_jax.assembly.agents import checked_harness
from reef_jax.core.config import with_overrides
from reef_jax.core.endpoint import Endpoint, Scorer
from reef_jax.core.http_endpoint import HttpEndpoint
from reef_jax.core.records import Prompt
from reef_jax.core.releases import BaseModel
from reef_jax.learning.scorer import LocalScorer
from reef_jax.model.decoder import Weights
from reef_jax.model.runtime import Issue, issue_here
from reef_jax.model.weights import new_adapter
from reef_jax.sampling.local_endpoint import LocalEndpoint
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.rewards import Reward, configured_reward
from reef_jax.tasks.splits import Splits, fingerprint, load_other_sets, load_splits
from reef_jax.weight_loop.engine_rollouts import EngineRollouts
from reef_jax.weight_loop.evaluation import Evaluator
from reef_jax.weight_loop.rollouts import DrawGroups, Rollouts


class FrozenModel(NamedTuple):
    identity: BaseModel
    weights: Weights  # Empty behind a URL.


@dataclass
class Parts:
    config: ConfigDict
    run: RunDirectory
    stack: contextlib.ExitStack
    inputs: dict[str, str] = field(default_factory=dict)  # Fingerprints, which a resume must match.
    frozen: dict[str, FrozenModel] = field(default_factory=dict)

    def __post_init__(self) -> None:
        lora = models.configured_lora(self.config)
        self.model = models.open_model(self.config, lora, run=self.run)

    @functools.cached_property
    def reward(self) -> Reward:
        return self.stack.enter_context(contextlib.closing(configured_reward(self.config)))

    @functools.cached_property
    def splits(self) -> Splits:
        train, held_out = splits = load_splits(self.config.data, self.run.recorded("data.eval"))
        self.reward.check_golds([*train, *held_out])
        self.inputs |= {"data.train": fingerprint(train), "data.eval": fingerprint(held_out)}
        return splits

    @functools.cached_property
    def prompts(self) -> tuple[Sequence[Prompt], Sequence[Prompt]]:
        """For training, and held out."""
        return self.model.prompts(self.splits.train), self.model.prompts(self.splits.held_out)

    def evaluator(self, rollouts: DrawGroups) -> Evaluator:
        others = {}
        for label, tasks in load_other_sets(self.config.data).items():
            self.reward.check_golds(tasks)
            self.inputs[f"data.eval {label}"] = fingerprint(tasks)
            others[label] = self.model.prompts(tasks)
        return Evaluator(self.config, self.prompts[1], rollouts, others)

    @functools.cached_property
    def harness(self) -> Harness:
        harness = checked_harness(self.config)
        self.note_input("harness.folder", repr(sorted(harness.files.items())))
        return harness

    def note_input(self, key: str, content: str) -> None:
        digest = hashlib.sha256(content.encode(errors="replace")).hexdigest()
        self.inputs[key] = f"sha256 {digest[:16]}"

    @functools.cached_property
    def identity(self) -> BaseModel:
        return self.model.identity()

    @functools.cached_property
    def base(self) -> Weights:
        return self.model.load_base(models.base_dtype(self.model.policy))

    @functools.cached_property
    def starting_weights(self) -> Weights:
        """A new adapter adds exactly 0. So this is the base model, on the policy's own compiles."""
        return self.base | new_adapter(self.model.policy, self.config.seed)

    @functools.cached_property
    def engine(self) -> LocalEndpoint:
        """It holds the starting weights."""
        return self._start(self.model, self.starting_weights)

    def _start(self, model: models.Model, weights: Weights) -> LocalEndpoint:
        endpoint = models.start_engine(model, weights, self.stack)
        endpoint.engine.is_preemptible = True
        return endpoint

    @property
    def issue(self) -> Issue:
        """Only SAO trains while the engine samples."""
        return self.engine.engine.issue if self.config.recipe == "sao" else issue_here

    @property
    def reference(self) -> Scorer:
        return LocalScorer(self.config.train, self.model.policy.without_adapter(), self.base)

    def rollouts(self) -> DrawGroups:
        if self.config.rollout.agent:
            return self.engine_rollouts()
        return Rollouts(self.model.sampler, self.reward)

    def engine_rollouts(self) -> EngineRollouts:
        harness = self.harness if self.config.rollout.agent else Harness()
        return EngineRollouts(self.config, self.engine, self.reward, harness)

    def frozen_endpoint(self, name: str) -> Endpoint:
        """The judge or the executor: at its URL, or its own local model, or else the base."""
        settings = self.config[name]
        if settings.url:
            self.frozen[name] = FrozenModel(BaseModel(settings.model or "proxied", None, "", 0), {})
            return HttpEndpoint.from_config(settings, attempts=self.config.endpoint.attempts)
        identity, endpoint = self.identity, None
        if settings.model:
            own = with_overrides(self.config, {"model.name": settings.model, "model.revision": ""})
            model, weights = models.open_frozen(own, self.run)
            identity, endpoint = model.identity(), self._start(model, weights)
            self.inputs[f"{name}.model"] = identity.fingerprint
        endpoint = endpoint or self.engine
        self.frozen[name] = FrozenModel(identity, endpoint.held.weights)
        return endpoint
