"""The learner, which packs a batch of samples and feeds the step with the policy loss."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from reef_jax.core import hosts
from reef_jax.core.errors import LogpGapError, RunError, UserError
from reef_jax.core.records import Metrics, Sample
from reef_jax.core.releases import SCORE_HEAD
from reef_jax.learning.batches import (
    TOLERATED_TOKENS,
    Microbatch,
    Packing,
    RowShape,
    has_advantage,
    on_devices,
    pack,
    real_tokens,
    row_sharding,
)
from reef_jax.learning.losses import (
    ARRAYS,
    LossSettings,
    load_loss,
    log_ratio,
    policy_loss,
    score,
    topk_loss,
)
from reef_jax.learning.optimizers import make_optimizer, updates_applied
from reef_jax.learning.step import TrainState, TrainStep
from reef_jax.model.compiling import forward_options, gradient_options
from reef_jax.model.policy import Policy, Weights, costs_of, in_compute_type
from reef_jax.model.sharding import Issue, issue_here, shards

PER_TOKEN_METRICS = ("entropy", "kl", "clip_fraction", "logp_gap/mean", "logp_gap/ratio")
# The mean gap between the sampler's and the trainer's log-probs that rounding can explain, in nats.
ROUNDING_GAP = {"float32": 0.005, "bfloat16": 0.15}
# The mean of a few tokens varies more, so this many tokens with no gap are counted in as well.
GRACE_TOKENS = 64
TOLERATED_WORK_ON_A_CPU = 4 * 10**11  # Padding tokens times parameters: some ten seconds' work.
REPLAYED = "is replayed"  # Among a sample's arrays. No parameter of a loss can have this name.


@functools.cache
def logp_program(policy: Policy, chunk: int) -> Callable[[Weights, Microbatch], jax.Array]:
    def logp_of(weights: Weights, batch: Microbatch) -> jax.Array:
        logp = score(policy, weights, batch, chunk=chunk).logp
        return jax.lax.with_sharding_constraint(logp, row_sharding(policy, batch))

    return jax.jit(logp_of, compiler_options=dict(forward_options(policy.settings)))


def packing_for(train: ConfigDict, policy: Policy) -> Packing:
    rows = train.microbatch_rows * shards(policy.settings.mesh, "batch")
    most = train.max_row_tokens
    window = policy.settings.architecture.window
    if window and policy.settings.attention == "splash":
        # Splash counts a window in places of the row, which a sibling's reply would take up.
        most = min(most, window)
    is_cpu = policy.settings.platform == "cpu"
    ample = min(512 if is_cpu else 4096, train.max_row_tokens)
    tolerated = TOLERATED_TOKENS
    if is_cpu:  # Padding costs more in a larger model, and a compile hardly does.
        tolerated = min(tolerated, TOLERATED_WORK_ON_A_CPU // costs_of(policy).layers)
    return Packing(rows, train.min_row_tokens, most, ample, policy.settings.attention, tolerated)


@dataclass(frozen=True)
class PolicyObjective:
    """The policy's loss on a microbatch, and the sums from which the step's metrics are made."""

    policy: Policy
    settings: LossSettings
    chunk: int
    is_against_sampler: bool

    def __call__(
        self, params: Weights, frozen: Weights, batch: Microbatch
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        trains_entropy = "entropy" in self.settings.names
        scored = score(
            self.policy, frozen | params, batch, chunk=self.chunk, trains_entropy=trains_entropy
        )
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
            entropy=scored.entropy,
            teacher_logp=batch.teacher_logp,
            own_arrays=batch.arrays,
            is_replayed=batch.arrays.get(REPLAYED),
        )
        if batch.topk_advantages is not None:
            loss += topk_loss(scored.at_ids, batch.topk_advantages, batch.loss_weights)
        gap = log_ratio(old_logp, batch.behaviour_logp)
        sums |= {"tokens": batch.loss_mask.sum(), "entropy": scored.entropy.sum()}
        sums["packed"] = jnp.count_nonzero(batch.layout.segments)
        if scored.expert_load is not None:
            sums["expert_load"] = scored.expert_load
        if SCORE_HEAD in params:
            del sums["entropy"]
        if self.settings.ratio == "likelihood":  # Nothing was sampled.
            return loss, sums
        if batch.is_fresh is not None:
            # A low temperature magnifies the logits' rounding, so that is taken out again.
            rounding = jnp.abs(gap) * jnp.minimum(batch.temperature, 1)
            sums["fresh_gap"] = jnp.sum(rounding, where=batch.is_fresh)
            sums["fresh_tokens"] = batch.is_fresh.sum()
        return loss, sums | {
            "logp_gap/mean": jnp.sum(jnp.abs(gap), where=batch.loss_mask),
            "logp_gap/ratio": jnp.sum(jnp.exp(gap), where=batch.loss_mask),
        }


def objective_for(config: ConfigDict, policy: Policy) -> PolicyObjective:
    is_against_sampler = config.loss.old_logp == "sampler"
    return PolicyObjective(policy, load_loss(config), config.train.logit_chunk, is_against_sampler)


class Learner:
    """Updates the policy from batches of samples.

    With LoRA, the policy, the sampler and the reference all share the one copy of `base`.
    """

    def __init__(
        self,
        config: ConfigDict,
        policy: Policy,
        base: Weights,
        params: Weights,
        issue: Issue = issue_here,
    ) -> None:
        """Builds the step for `params`, the trained tensors: an adapter, or `base` itself."""
        self._config = config
        self._policy = policy
        self._issue = issue
        self._packing = packing_for(config.train, policy)
        self.row_shapes: list[RowShape] = []  # They decide the rounding, so checkpoints hold them.
        self._frozen = {name: tensor for name, tensor in base.items() if name not in params}
        objective = objective_for(config, policy)
        self._loss = objective.settings
        names = self._names = self._loss.names
        self._reference = None
        if config.loss.kl_coef or config.loss.log_kl or "reference_logp" in names:
            self._reference = in_compute_type(policy, base)
        # A single update starts from the weights that sampled, so it needs no second pass.
        is_wanted = ("old_logp" in names and not objective.is_against_sampler) or self._loss.tis_cap
        self._has_several_updates = config.train.epochs * config.train.minibatches > 1
        self._wants_old_logp = bool(is_wanted)
        self._corrects_for_lag = self._loss.corrects_for_lag or objective.is_against_sampler
        optimizer = make_optimizer(config)
        options = gradient_options(policy.settings)
        self._step = TrainStep(objective, optimizer, params, issue, options)

    def init(self, params: Weights) -> TrainState:
        return self._step.init(params)

    def weights(self, state: TrainState) -> Weights:
        return self._frozen | state.params

    def update(
        self,
        state: TrainState,
        samples: Sequence[Sample],
        fresh: Collection[int] = (),
        version: int = 0,
    ) -> tuple[TrainState, Metrics]:
        """Takes `train.epochs` passes over the samples, in `train.minibatches` updates each.

        `fresh` holds the `drawn_as` of replies that these very weights drew. If the first update
        gives any of those other log-probs than the sampler did, nothing is trained.

        `version` is that of these weights. A sample of an earlier one is off-policy, so its tokens
        get truncated importance weights, unless the loss has a correction of its own.
        """
        train = self._config.train
        self._check(samples)
        samples = [self._with_arrays_in_use(sample, version) for sample in samples]
        groups = {group: at for at, group in enumerate(dict.fromkeys(s.group for s in samples))}
        parts = [
            [sample for sample in samples if groups[sample.group] % train.minibatches == part]
            for part in range(train.minibatches)
        ]
        if self._would_drift(state):
            parts = list(itertools.dropwhile(lambda part: not any(map(has_advantage, part)), parts))
            parts += [[]] * (train.minibatches - len(parts))
        packed = list(map(self._pack, parts))
        real = sum(map(real_tokens, packed, parts))
        room = sum(batch.tokens.size for microbatches in packed for batch in microbatches)
        minibatches = [
            [self._prepare(state, _mark_fresh(batch, part, fresh)) for batch in each]
            for each, part in zip(packed, parts, strict=True)
        ]
        reports: list[Metrics] = []
        for microbatches in minibatches * train.epochs:
            has_moved = any(report["applied"] for report in reports)
            check = None if has_moved else self._check_gap
            state, report = self._step(state, self._frozen, microbatches, check)
            reports.append(report)
        metrics = _summarise(reports)
        if replayed := sum(REPLAYED in sample.arrays for sample in samples):
            metrics["staleness/replayed"] = replayed / len(samples)
        if room:
            metrics["tokens/real_share"] = real / room
        for name, key in (("tokens/trained", "tokens"), ("tokens/packed", "packed")):
            metrics[name] = sum(report.get(key, 0) for report in reports) / train.epochs
        return state, metrics

    def _check(self, samples: Sequence[Sample]) -> None:
        if "teacher_logp" in self._names and any(s.teacher_logp is None for s in samples):
            raise UserError("loss.function names teacher_logp, which the recipe's samples lack.")
        for name in self._names:
            if name not in ARRAYS:
                _check_array(name, samples)
        if hosts.in_step():
            contents = [
                (s.group, s.prompt_ids, s.token_ids, np.sum(s.advantage).item()) for s in samples
            ]
            if len(set(hosts.on_each(lambda: hash(tuple(contents))))) > 1:
                raise RunError("The hosts' samples differ. A recipe must draw from its seed alone.")

    def _with_arrays_in_use(self, sample: Sample, version: int) -> Sample:
        """The sample with only the arrays that the loss names, and a mark if it is replayed."""
        is_old = sample.version is not None and sample.version < version
        is_replayed = is_old and not self._corrects_for_lag
        if not (sample.arrays or is_replayed):
            return sample
        arrays = {name: own for name, own in sample.arrays.items() if name in self._names}
        return replace(sample, arrays=arrays | ({REPLAYED: 1.0} if is_replayed else {}))

    def _check_gap(self, sums: Metrics) -> None:
        settings = self._policy.settings
        # Splash multiplies in bfloat16, whatever it is given.
        is_rounded = settings.attention == "splash" and settings.platform == "tpu"
        precision = "bfloat16" if is_rounded else settings.dtype.name
        limit = self._config.train.max_logp_gap or ROUNDING_GAP[precision]
        gap = sums.get("fresh_gap", 0)
        tokens = sums.get("fresh_tokens", 0)
        if gap <= limit * (tokens + GRACE_TOKENS) or not np.isfinite(gap):
            return  # What is not finite is skipped by the step, and counted.
        kernels = [
            f"model.{key}=xla"
            for key in ("decode_attention", "attention", "experts")
            if getattr(settings, key) != "xla"
        ]
        advice = f" To find a kernel at fault, try {', then '.join(kernels)}." if kernels else ""
        raise LogpGapError(
            f"On {tokens:.0f} tokens that these same weights have just drawn, the sampler's and "
            f"the trainer's log-probs differ by {gap / tokens:.3g} on average. Rounding in "
            f"{precision} explains up to {limit:g} (train.max_logp_gap), so one of them computes "
            f"another model, and this step was not taken.{advice}"
        )

    def _would_drift(self, state: TrainState) -> bool:
        """Whether an update with no advantage would move weights that have learned nothing yet.

        There the KL term's gradient is only rounding, which Adam would scale up to a full step.
        """
        if self._loss.own or not (self._config.loss.kl_coef or self._config.optimizer.weight_decay):
            return False
        return not updates_applied(state.optimizer)

    def _pack(self, samples: Sequence[Sample]) -> list[Microbatch]:
        return pack(
            samples,
            self._packing,
            self._config.loss.aggregation,
            norm=self._config.sampling.max_new_tokens,
            # A KL term has a gradient without any advantage, and so may a user's loss.
            skip_idle=self._reference is None and not self._loss.own,
            shapes=self.row_shapes,
        )

    def _prepare(self, state: TrainState, batch: Microbatch) -> Microbatch:
        """Puts a microbatch on the devices, and adds the log-probs that have no gradient."""
        policy = self._policy
        chunk = self._config.train.logit_chunk
        extra = {}
        batch = on_devices(policy, self.weights(state), batch)
        if self._has_several_updates and (self._wants_old_logp or REPLAYED in batch.arrays):
            extra["old_logp"] = self._issue(logp_program(policy, chunk), self.weights(state), batch)
        if self._reference is not None:
            base = policy.without_adapter()
            unrouted = batch.replace(experts=None)  # The reference chooses its own experts.
            extra["ref_logp"] = self._issue(logp_program(base, chunk), self._reference, unrouted)
        return batch.replace(**extra)


def _check_array(name: str, samples: Sequence[Sample]) -> None:
    """Refuses samples without a number under this name, or one for each of their tokens."""
    for sample in samples:
        if name not in sample.arrays:
            raise UserError(f"loss.function names {name}, which a sample's `arrays` lack.")
        shape = np.shape(sample.arrays[name])
        if shape not in ((), (len(sample.token_ids),)):
            raise UserError(
                f"A sample has {len(sample.token_ids)} tokens, but its array {name} has shape "
                f"{shape}. Give one number, or one for each of its `token_ids`."
            )


def _mark_fresh(batch: Microbatch, samples: Sequence[Sample], fresh: Collection[int]) -> Microbatch:
    """Marks the tokens that the current weights sampled."""
    is_fresh = np.array([sample.drawn_as in fresh for sample in samples])[batch.owners]
    # Tokens between two replies were not sampled, and have a recorded log-prob of 0.
    return batch.replace(is_fresh=is_fresh & batch.loss_mask & (batch.behaviour_logp != 0))


def _summarise(reports: list[Metrics]) -> Metrics:
    """Means over the updates that were applied. The others are counted by cause."""
    applied = [report for report in reports if report["applied"]]
    empty = sum("tokens" not in report for report in reports)
    tokens = sum(report["tokens"] for report in applied)
    metrics = {
        name: float(np.mean([report[name] for report in applied] or 0.0))
        for name in ("loss", "grad_norm")
    }
    for name in applied[0] if applied else ():
        if name in PER_TOKEN_METRICS or name.startswith("loss/"):
            metrics[name] = sum(report[name] for report in applied) / tokens
    if rates := [report["learning_rate"] for report in applied if "learning_rate" in report]:
        metrics["learning_rate"] = rates[-1]
    if loads := [report["expert_load"] for report in applied if "expert_load" in report]:
        metrics |= _expert_balance(np.sum(loads, axis=0))
    return metrics | {
        "updates/applied": len(applied),
        "updates/empty": empty,
        "updates/non_finite": len(reports) - len(applied) - empty,
    }


def _expert_balance(load: np.ndarray) -> Metrics:
    """Metrics of the tokens that each layer's experts got. A load of 1 is an even share."""
    busiest = load.max(axis=1) / load.mean(axis=1)
    return {
        "experts/max_load": float(busiest.max()),
        "experts/mean_max_load": float(busiest.mean()),
        "experts/unused": float(np.mean(load == 0)),
    }
