"""Connects a training run to its release history."""

from dataclasses import dataclass

import jax.numpy as jnp

from reef_jax.checkpoints.release_tensors import open_release, store_tensors
from reef_jax.core.records import Metrics
from reef_jax.core.releases import BaseModel, Release, ReleaseWeights
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.weights import load_weights, stored_form
from reef_jax.store.run_directory import RunDirectory


@dataclass(frozen=True)
class Publisher:
    run: RunDirectory
    policy: Policy
    base: BaseModel

    def first(self, params: Weights) -> Release:
        """The starting point. It stores a new adapter, but only names a base model."""
        history = self.run.releases()
        if releases := history.all():
            return releases[0]
        is_adapter = self.policy.settings.lora is not None
        weights = self._stored(params) if is_adapter else ReleaseWeights(self.base)
        return history.publish("creation", 0, weights)

    def publish(self, step: int, params: Weights, evidence: Metrics, *, after: str) -> Release:
        """A step that is taken again after a crash finds the release that it made before."""
        weights = self._stored(params)
        for release in self._since(after):
            if (release.operation, release.step, release.weights) == ("training", step, weights):
                return release
        return self.run.releases().publish("training", step, weights, evidence=evidence)

    def moved_by_hand(self, *, after: str) -> Release | None:
        """The latest rollback or promotion that training has not yet taken up."""
        moves = [release for release in self._since(after) if release.operation != "training"]
        return moves[-1] if moves else None

    def params_of(self, release: Release, like: Weights) -> Weights:
        model, adapter = open_release(self.run.weights, release.weights)
        return load_weights(self.policy, adapter or model, like, jnp.float32)

    def _stored(self, params: Weights) -> ReleaseWeights:
        content_hash = store_tensors(self.run.weights, stored_form(params))
        return ReleaseWeights(self.base, content_hash, self.policy.settings.lora)

    def _since(self, release_id: str) -> list[Release]:
        releases = self.run.releases().all()
        return releases[[release.id for release in releases].index(release_id) + 1 :]
