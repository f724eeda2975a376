"""Connects trained weights to a release history."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import jax.numpy as jnp

from reef_jax.checkpoints.release_tensors import open_trained, store_tensors
from reef_jax.core.records import Metrics
from reef_jax.core.releases import SCORE_HEAD, BaseModel, Release, ReleaseWeights
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.sharding import place, sharding_for
from reef_jax.model.weights import adapter_names, base_names, load_like, load_weights, stored_form
from reef_jax.resources.run_models import RunModels
from reef_jax.store.run_directory import RunDirectory


@dataclass(frozen=True)
class Publisher:
    """Stores a policy's trained parameters as releases, and loads them again."""

    run: RunDirectory
    policy: Policy
    base: BaseModel
    frozen: Mapping[str, BaseModel] = field(default_factory=dict)  # Such as a judge.

    @classmethod
    def of_models(cls, run: RunDirectory, models: RunModels) -> Self:
        """Makes a publisher whose releases list the frozen models that a recipe has loaded."""
        frozen = {name: model.identity for name, model in models.frozen.items()}
        return cls(run, models.policy, models.identity, frozen)

    def first(self, params: Weights, auxiliary: Mapping[str, Weights]) -> Release:
        """Returns the run's first release, and makes it of these parameters if there is none."""
        history = self.run.releases()
        if history.head():
            return history.find("first")
        weights = self.starting_weights(params)
        return history.publish("creation", 0, weights, companions=self.store_all(auxiliary))

    def starting_weights(self, params: Weights) -> ReleaseWeights:
        """Stores parameters that are new: an adapter, or a score head. A base is only named."""
        is_new = self.policy.settings.lora or SCORE_HEAD in params
        return self.store(params) if is_new else ReleaseWeights(self.base)

    def publish(
        self,
        step: int,
        params: Weights,
        auxiliary: Mapping[str, Weights],
        evidence: Metrics,
        *,
        after: str,
    ) -> Release:
        """Releases the parameters. A step that is taken again finds the release that it made."""
        weights = self.store(params)
        companions = self.store_all(auxiliary)
        history = self.run.releases()
        for release in reversed(history.since(after)):
            has_same_tensors = release.weights == weights and release.companions == companions
            if release.operation == "training" and release.step == step and has_same_tensors:
                return release
        last = history.newest()  # Its files stay, and so does their wait for a review.
        return history.publish(
            "training",
            step,
            weights,
            evidence=evidence,
            files=last.files,
            pending=last.pending,
            companions=companions,
        )

    def load(self, weights: ReleaseWeights, dtype: Any = jnp.float32) -> Weights:
        """Reads the trained parameters: an adapter, or the whole model, and any score head."""
        names = adapter_names(self.policy) or base_names(self.policy)
        stored = open_trained(self.run.weights, weights)
        params = load_weights(self.policy, stored, names, dtype)
        if SCORE_HEAD in stored.shapes:
            head = stored.read(SCORE_HEAD).astype(dtype)
            everywhere = sharding_for(self.policy.settings.mesh, head.shape, (None, None))
            params[SCORE_HEAD] = place(head, everywhere)
        return params

    def store(self, params: Weights) -> ReleaseWeights:
        content_hash = store_tensors(self.run.weights, lambda: stored_form(params))
        return ReleaseWeights(self.base, content_hash, self.policy.settings.lora)

    def store_all(self, auxiliary: Mapping[str, Weights]) -> dict[str, ReleaseWeights]:
        """Stores the auxiliary models, and names the frozen ones beside them."""
        stored = {name: self.store(params) for name, params in auxiliary.items()}
        return stored | {name: ReleaseWeights(base) for name, base in self.frozen.items()}

    def load_auxiliary(self, name: str, first: Weights, release: Release) -> Weights:
        """Reads an auxiliary model from the release, or returns `first` if that has none."""
        stored = release.companions.get(name)
        return load_like(first, open_trained(self.run.weights, stored)) if stored else first
