"""Trains a policy on samples: packs them, adds the log-probs that the loss needs, and steps."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from ml_collections import ConfigDict

from reef_jax.core.records import Metrics, Sample
from reef_jax.learning.batches import Microbatch, Packing, pack
from reef_jax.learning.losses import LossSettings, log_ratio, policy_loss, topk_loss
from reef_jax.learning.scoring import score
from reef_jax.learning.step import Step, TrainState, make_optimizer
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.runtime import Issue, issue_here
from reef_jax.model.sharding import sharding_for, shards

PER_TOKEN_METRICS = ("entropy", "kl", "clip_fraction", "logp_gap/mean", "logp_gap/ratio")


@jax.jit(static_argnums=(0, 1))
def _logp(policy: Policy, chunk: int, weights: Weights, batch: Microbatch) -> jax.Array:
    return score(policy, weights, batch, chunk=chunk).logp


def packing_for(train: ConfigDict, policy: Policy) -> Packing:
    rows = train.microbatch_rows * shards(policy.settings.mesh, "batch")
    return Packing(rows, train.min_row_tokens, train.max_row_tokens)


def row_sharding(policy: Policy, batch: Microbatch) -> NamedSharding:
    return sharding_for(policy.settings.mesh, batch.tokens.shape, ("batch", None))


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
        loss = config.loss
        self._settings = LossSettings(
            loss.ratio, loss.clip_low, loss.clip_high, loss.kl_coef, loss.tis_cap
        )
        self._packing = packing_for(config.train, policy)
        self._frozen = {name: tensor for name, tensor in base.items() if name not in params}
        self._reference = None
        if loss.kl_coef or loss.log_kl:
            self._reference = {name: w.astype(policy.settings.dtype) for name, w in base.items()}
        self._step = Step(self._loss, make_optimizer(config.optimizer), params, issue)

    def init(self, params: Weights) -> TrainState:
        return self._step.init(params)

    def weights(self, state: TrainState) -> Weights:
        return self._frozen | state.params

    def update(self, state: TrainState, samples: Sequence[Sample]) -> tuple[TrainState, Metrics]:
        """Takes `train.epochs` passes over the samples, in `train.minibatches` updates each."""
        train = self._config.train
        groups = {group: at for at, group in enumerate(dict.fromkeys(s.group for s in samples))}
        minibatches = [
            self._prepare(
                state, [s for s in samples if groups[s.group] % train.minibatches == part]
            )
            for part in range(train.minibatches)
        ]
        reports = []
        for microbatches in minibatches * train.epochs:
            state, report = self._step(state, self._frozen, microbatches)
            reports.append(report)
        return state, _summarise(reports)

    def _prepare(self, state: TrainState, samples: Sequence[Sample]) -> list[Microbatch]:
        config, policy = self._config, self._policy
        chunk = config.train.logit_chunk
        prepared = []
        for batch in pack(
            samples, self._packing, config.loss.aggregation, norm=config.sampling.max_new_tokens
        ):
            rows = row_sharding(policy, batch)
            batch = jax.device_put(batch, rows)
            extra = {}
            # A single update starts from the weights that sampled, so it needs no second pass.
            if config.train.epochs * config.train.minibatches > 1:
                extra["old_logp"] = self._issue(_logp, policy, chunk, self.weights(state), batch)
            if self._reference is not None:
                base = policy.without_adapter()
                extra["ref_logp"] = self._issue(_logp, base, chunk, self._reference, batch)
            prepared.append(batch.replace(**jax.device_put(extra, rows)))
        return prepared

    def _loss(
        self, params: Weights, frozen: Weights, batch: Microbatch
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        chunk = self._config.train.logit_chunk
        scored = score(self._policy, frozen | params, batch, chunk=chunk)
        logp = scored.logp
        old_logp = jax.lax.stop_gradient(logp) if batch.old_logp is None else batch.old_logp
        loss, sums = policy_loss(
            logp,
            old_logp=batch.behaviour_logp if self._config.loss.old_logp == "sampler" else old_logp,
            behaviour_logp=batch.behaviour_logp,
            ref_logp=batch.ref_logp,
            advantages=batch.advantages,
            weights=batch.loss_weights,
            mask=batch.loss_mask,
            segments=batch.layout.segments,
            settings=self._settings,
        )
        if batch.topk_advantages is not None:
            loss += topk_loss(scored.at_ids, batch.topk_advantages, batch.loss_weights)
        gap = log_ratio(old_logp, batch.behaviour_logp)
        sums |= {"tokens": batch.loss_mask.sum(), "entropy": scored.entropy.sum()}
        if self._settings.ratio == "likelihood":  # Nothing was sampled.
            return loss, sums
        return loss, sums | {
            "logp_gap/mean": jnp.sum(jnp.abs(gap), where=batch.loss_mask),
            "logp_gap/ratio": jnp.sum(jnp.exp(gap), where=batch.loss_mask),
        }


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
