"""Trains a policy on samples: packs them, adds the log-probs that the loss needs, and steps."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from ml_collections import ConfigDict

from reef_jax.core.records import Metrics, Sample
from reef_jax.learning.batches import Microbatch, Packing, pack, teaches
from reef_jax.learning.losses import LossSettings, log_ratio, policy_loss, topk_loss
from reef_jax.learning.scoring import score
from reef_jax.learning.step import Step, TrainState, make_optimizer
from reef_jax.model.hosts.calls import place, program
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.runtime import Issue, issue_here
from reef_jax.model.sharding import sharding_for, shards
from reef_jax.model.weights import in_compute_type

PER_TOKEN_METRICS = ("entropy", "kl", "clip_fraction", "logp_gap/mean", "logp_gap/ratio")


@program(static_argnums=(0, 1))
def logp_of(policy: Policy, chunk: int, weights: Weights, batch: Microbatch) -> jax.Array:
    logp = score(policy, weights, batch, chunk=chunk).logp
    return jax.lax.with_sharding_constraint(logp, row_sharding(policy, batch))


def packing_for(train: ConfigDict, policy: Policy) -> Packing:
    rows = train.microbatch_rows * shards(policy.settings.mesh, "batch")
    return Packing(rows, train.min_row_tokens, train.max_row_tokens)


def row_sharding(policy: Policy, batch: Microbatch) -> NamedSharding:
    return sharding_for(policy.settings.mesh, batch.tokens.shape, ("batch", None))


@dataclass(frozen=True)
class PolicyObjective:
    policy: Policy
    settings: LossSettings
    chunk: int
    is_against_sampler: bool

    def __call__(
        self, params: Weights, frozen: Weights, batch: Microbatch
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        scored = score(self.policy, frozen | params, batch, chunk=self.chunk)
        logp = scored.logp
        old_logp = jax.lax.stop_gradient(logp) if batch.old_logp is None else batch.old_logp
        loss, sums = policy_loss(
            logp,
            old_logp=batch.behaviour_logp if self.is_against_sampler else old_logp,
            behaviour_logp=batch.behaviour_logp,
            ref_logp=batch.ref_logp,
            advantages=batch.advantages,
            weights=batch.loss_weights,
            mask=batch.loss_mask,
            segments=batch.layout.segments,
            settings=self.settings,
        )
        if batch.topk_advantages is not None:
            loss += topk_loss(scored.at_ids, batch.topk_advantages, batch.loss_weights)
        gap = log_ratio(old_logp, batch.behaviour_logp)
        sums |= {"tokens": batch.loss_mask.sum(), "entropy": scored.entropy.sum()}
        sums["packed"] = jnp.count_nonzero(batch.layout.segments)
        if self.settings.ratio == "likelihood":  # Nothing was sampled.
            return loss, sums
        return loss, sums | {
            "logp_gap/mean": jnp.sum(jnp.abs(gap), where=batch.loss_mask),
            "logp_gap/ratio": jnp.sum(jnp.exp(gap), where=batch.loss_mask),
        }


def objective_for(config: ConfigDict, policy: Policy) -> PolicyObjective:
    loss = config.loss
    settings = LossSettings(loss.ratio, loss.clip_low, loss.clip_high, loss.kl_coef, loss.tis_cap)
    return PolicyObjective(policy, settings, config.train.logit_chunk, loss.old_logp == "sampler")


class Learner:
    """With LoRA, the policy, the sampler and the reference all share the one copy of `base`."""

    def __init__(
        self,
        config: ConfigDict,
        policy: Policy,
        base: Weights,
        params: Weights,
        issue: Issue = issue_here,
    ) -> None:
        """`params` are the trained tensors as they start: an adapter, or `base` itself."""
        self._config, self._policy, self._issue = config, policy, issue
        self._packing = packing_for(config.train, policy)
        self._frozen = {name: tensor for name, tensor in base.items() if name not in params}
        self._reference = None
        if config.loss.kl_coef or config.loss.log_kl:
            self._reference = in_compute_type(policy, base)
        self._step = Step(
            objective_for(config, policy), make_optimizer(config.optimizer), params, issue
        )

    def init(self, params: Weights) -> TrainState:
        return self._step.init(params)

    def weights(self, state: TrainState) -> Weights:
        return self._frozen | state.params

    def update(self, state: TrainState, samples: Sequence[Sample]) -> tuple[TrainState, Metrics]:
        """Takes `train.epochs` passes over the samples, in `train.minibatches` updates each."""
        train = self._config.train
        groups = {group: at for at, group in enumerate(dict.fromkeys(s.group for s in samples))}
        parts = [
            [sample for sample in samples if groups[sample.group] % train.minibatches == part]
            for part in range(train.minibatches)
        ]
        if self._would_drift(state):
            parts = list(itertools.dropwhile(lambda part: not any(map(teaches, part)), parts))
            parts += [[]] * (train.minibatches - len(parts))
        minibatches = [self._prepare(state, part) for part in parts]
        reports = []
        for microbatches in minibatches * train.epochs:
            state, report = self._step(state, self._frozen, microbatches)
            reports.append(report)
        return state, _summarise(reports) | {
            f"tokens/{name}": sum(report.get(key, 0) for report in reports) / train.epochs
            for name, key in (("trained", "tokens"), ("packed", "packed"))
        }

    def _would_drift(self, state: TrainState) -> bool:
        """Whether an update with no advantage would move weights that have learned nothing yet.

        There the KL term's gradient is only rounding, which Adam would scale up to a full step.
        """
        if not (self._config.loss.kl_coef or self._config.optimizer.weight_decay):
            return False
        counts = optax.tree.get_all_with_path(state.optimizer, "count")
        return not any(jax.device_get(updates) for _, updates in counts)

    def _prepare(self, state: TrainState, samples: Sequence[Sample]) -> list[Microbatch]:
        config, policy = self._config, self._policy
        chunk = config.train.logit_chunk
        prepared = []
        for batch in pack(
            samples,
            self._packing,
            config.loss.aggregation,
            norm=config.sampling.max_new_tokens,
            skip_idle=self._reference is None,  # A KL term has a gradient without any advantage.
        ):
            batch = place(batch, row_sharding(policy, batch))
            extra = {}
            # A single update starts from the weights that sampled, so it needs no second pass.
            if config.train.epochs * config.train.minibatches > 1:
                extra["old_logp"] = self._issue(logp_of, policy, chunk, self.weights(state), batch)
            if self._reference is not None:
                base = policy.without_adapter()
                extra["ref_logp"] = self._issue(logp_of, base, chunk, self._reference, batch)
            prepared.append(batch.replace(**extra))
        return prepared


def _summarise(reports: list[Metrics]) -> Metrics:
    """Means over the updates that were applied. The others are counted by cause."""
    applied = [report for report in reports if report["applied"]]
    empty = sum("tokens" not in report for report in reports)
    tokens = sum(report["tokens"] for report in applied)
    metrics = {
        name: float(np.mean([report[name] for report in applied] or 0.0))
        for name in ("loss", "grad_norm")
    }
    for name in PER_TOKEN_METRICS:
        if applied and name in applied[0]:
            metrics[name] = sum(report[name] for report in applied) / tokens
    return metrics | {
        "updates/applied": len(applied),
        "updates/empty": empty,
        "updates/non_finite": len(reports) - len(applied) - empty,
    }
