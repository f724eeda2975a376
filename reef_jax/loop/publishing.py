"""Connects trained weights to a release history."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp

from reef_jax.checkpoints.release_tensors import open_trained, store_tensors
from reef_jax.core.endpoint import Json
from reef_jax.core.records import Metrics
from reef_jax.core.releases import BaseModel, Release, ReleaseWeights
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.weights import adapter_names, base_names, load_like, load_weights, stored_form
from reef_jax.store.run_directory import RunDirectory


@dataclass(frozen=True)
class Publisher:
    run: RunDirectory
    policy: Policy
    base: BaseModel
    frozen: Mapping[str, BaseModel] = field(default_factory=dict)  # A judge or an executor.

    def first(self, params: Weights, auxiliary: Mapping[str, Weights]) -> Release:
        if (history := self.run.releases()).head():
            return history.find("first")
        weights = self.starting_weights(params)
        return history.publish("creation", 0, weights, companions=self.store_all(auxiliary))

    def starting_weights(self, params: Weights) -> ReleaseWeights:
        """A new adapter is stored, but a base model is only named."""
        return self.store(params) if self.policy.settings.lora else ReleaseWeights(self.base)

    def publish(
        self,
        step: int,
        params: Weights,
        auxiliary: Mapping[str, Weights],
        evidence: Metrics,
        *,
        after: str,
    ) -> Release:
        """A step that is taken again after a crash finds the release that it made before."""
        weights, others, history = (
            self.store(params),
            self.store_all(auxiliary),
            self.run.releases(),
        )
        for release in reversed(history.since(after)):
            is_same = (release.step, release.weights, release.companions) == (step, weights, others)
            if is_same and release.operation == "training":
                return release
        last = history.newest()  # Its files stay, and so does their wait for a review.
        kept: Json = {"files": last.files, "pending": last.pending, "companions": others}
        return history.publish("training", step, weights, evidence=evidence, **kept)

    def load(self, weights: ReleaseWeights, dtype: Any = jnp.float32) -> Weights:
        """The trained parameters: an adapter, or the whole model."""
        names = adapter_names(self.policy) or base_names(self.policy)
        return load_weights(self.policy, open_trained(self.run.weights, weights), names, dtype)

    def store(self, params: Weights) -> ReleaseWeights:
        content_hash = store_tensors(self.run.weights, lambda: stored_form(params))
        return ReleaseWeights(self.base, content_hash, self.policy.settings.lora)

    def store_all(self, auxiliary: Mapping[str, Weights]) -> dict[str, ReleaseWeights]:
        stored = {name: self.store(params) for name, params in auxiliary.items()}
        return stored | {name: ReleaseWeights(base) for name, base in self.frozen.items()}

    def load_auxiliary(self, name: str, first: Weights, release: Release) -> Weights:
        """`first`, until a release has one."""
        stored = release.companions.get(name)
        return load_like(first, open_trained(self.run.weights, stored)) if stored else first
