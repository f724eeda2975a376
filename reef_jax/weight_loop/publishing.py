"""Connects a training run to its release history."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax.numpy as jnp

from reef_jax.checkpoints.release_tensors import open_trained, store_tensors
from reef_jax.core.records import Metrics
from reef_jax.core.releases import BaseModel, Release, ReleaseWeights
from reef_jax.model.decoder import Policy, Weights
from reef_jax.model.hosts.calls import on_all_hosts
from reef_jax.model.tensor_files import TensorFolder
from reef_jax.model.weights import adapter_names, base_names, load_like, load_weights, stored_form
from reef_jax.store.run_directory import RunDirectory


@dataclass(frozen=True)
class Publisher:
    run: RunDirectory
    policy: Policy
    base: BaseModel
    frozen: Mapping[str, BaseModel] = field(default_factory=dict)  # A judge or an executor.

    def first(self, params: Weights, companions: Mapping[str, Weights]) -> Release:
        history = self.run.releases()
        if releases := history.all():
            return releases[0]
        return history.publish(
            "creation", 0, self.starting_weights(params), companions=self.store_all(companions)
        )

    def starting_weights(self, params: Weights) -> ReleaseWeights:
        """A new adapter is stored, but a base model is only named."""
        return self.store(params) if self.policy.settings.lora else ReleaseWeights(self.base)

    def publish(
        self,
        step: int,
        params: Weights,
        companions: Mapping[str, Weights],
        evidence: Metrics,
        *,
        after: str,
    ) -> Release:
        """A step that is taken again after a crash finds the release that it made before."""
        weights, others = self.store(params), self.store_all(companions)
        for release in self._since(after):
            is_same = (release.step, release.weights, release.companions) == (step, weights, others)
            if is_same and release.operation == "training":
                return release
        history = self.run.releases()
        last = history.newest()  # Its files stay, and so does their wait for a review.
        return history.publish(
            "training",
            step,
            weights,
            files=last.files,
            evidence=evidence,
            pending=last.pending,
            companions=others,
        )

    def moved_by_hand(self, *, after: str) -> Release | None:
        """The latest rollback or promotion that training has not yet taken up."""
        moves = [release for release in self._since(after) if release.operation != "training"]
        return moves[-1] if moves else None

    def load(self, weights: ReleaseWeights) -> Weights:
        """The trained parameters: an adapter, or the whole model."""
        names = adapter_names(self.policy) or base_names(self.policy)
        return load_weights(self.policy, self._open(weights), names, jnp.float32)

    def _open(self, weights: ReleaseWeights) -> TensorFolder:
        on_all_hosts(self.run.fetch_tensors, weights.tensors_hash)
        return open_trained(self.run.weights, weights)

    def store(self, params: Weights) -> ReleaseWeights:
        content_hash = store_tensors(self.run.weights, stored_form(params))
        return ReleaseWeights(self.base, content_hash, self.policy.settings.lora)

    def store_all(self, companions: Mapping[str, Weights]) -> dict[str, ReleaseWeights]:
        stored = {name: self.store(params) for name, params in companions.items()}
        return stored | {name: ReleaseWeights(base) for name, base in self.frozen.items()}

    def load_companion(self, name: str, first: Weights, release: Release) -> Weights:
        """`first`, until a release has one."""
        stored = release.companions.get(name)
        return load_like(first, self._open(stored)) if stored else first

    def _since(self, release_id: str) -> list[Release]:
        releases = self.run.releases().all()
        return releases[[release.id for release in releases].index(release_id) + 1 :]
