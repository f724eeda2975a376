"""Connects a training run to its release history."""

from dataclasses import dataclass

import jax.numpy as jnp

from reef_jax.checkpoints.release_tensors import open_trained, store_tensors
from reef_jax.core.records import Metrics
from reef_jax.core.releases import BaseModel, Release, ReleaseWeights
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.weights import adapter_names, base_names, load_weights, stored_form
from reef_jax.store.run_directory import RunDirectory


@dataclass(frozen=True)
class Publisher:
    run: RunDirectory
    policy: Policy
    base: BaseModel

    def first(self, params: Weights) -> Release:
        history = self.run.releases()
        if releases := history.all():
            return releases[0]
        return history.publish("creation", 0, self.starting_weights(params))

    def starting_weights(self, params: Weights) -> ReleaseWeights:
        """A new adapter is stored, but a base model is only named."""
        return self.store(params) if self.policy.settings.lora else ReleaseWeights(self.base)

    def publish(self, step: int, params: Weights, evidence: Metrics, *, after: str) -> Release:
        """A step that is taken again after a crash finds the release that it made before."""
        weights = self.store(params)
        for release in self._since(after):
            if (release.operation, release.step, release.weights) == ("training", step, weights):
                return release
        return self.run.releases().publish("training", step, weights, evidence=evidence)

    def moved_by_hand(self, *, after: str) -> Release | None:
        """The latest rollback or promotion that training has not yet taken up."""
        moves = [release for release in self._since(after) if release.operation != "training"]
        return moves[-1] if moves else None

    def load(self, weights: ReleaseWeights) -> Weights:
        """The trained parameters: an adapter, or the whole model."""
        names = adapter_names(self.policy) or base_names(self.policy)
        return load_weights(
            self.policy, open_trained(self.run.weights, weights), names, jnp.float32
        )

    def store(self, params: Weights) -> ReleaseWeights:
        content_hash = store_tensors(self.run.weights, stored_form(params))
        return ReleaseWeights(self.base, content_hash, self.policy.settings.lora)

    def _since(self, release_id: str) -> list[Release]:
        releases = self.run.releases().all()
        return releases[[release.id for release in releases].index(release_id) + 1 :]
