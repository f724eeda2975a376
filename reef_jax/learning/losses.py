"""Log-probs at the trained positions, and the losses that are functions of them.

Four log-probs of a sampled token are kept apart: `logp` (current weights, the only one with a
gradient), `old_logp` (the trainer, at the weights that sampled), `behaviour_logp` (recorded by the
sampler) and `ref_logp` (the frozen starting model).
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from ml_collections import ConfigDict, FrozenConfigDict

from reef_jax.core import plugins
from reef_jax.core.config_checks import loss_name
from reef_jax.core.errors import UserError, suggestion
from reef_jax.core.releases import SCORE_HEAD
from reef_jax.learning.batches import Microbatch
from reef_jax.model.experts import load_of
from reef_jax.model.policy import Policy, Weights


class Scored(NamedTuple):
    """What a forward pass gives at each position of a microbatch."""

    logp: Float[Array, "rows time"]  # Of the targets.
    entropy: Float[Array, "rows time"]
    at_ids: Float[Array, "rows time n"]  # Of the batch's `topk_ids`.
    top_ids: Int[Array, "rows time k"]
    top_logp: Float[Array, "rows time k"]
    expert_load: Int[Array, "layers experts"] | None = None


def score(
    policy: Policy,
    weights: Weights,
    batch: Microbatch,
    *,
    chunk: int,
    top_k: int = 0,
    trains_entropy: bool = False,
) -> Scored:
    """The log-probs and entropies at the trained positions. Everything else is 0.

    Trained positions are moved to the front of their row and scored `chunk` at a time. Chunks with
    none are skipped, and the backward pass recomputes each chunk's logits instead of storing them.

    A reward model has one number in place of a distribution, and that takes the log-prob's place.
    """
    forward = batch.forward(policy, weights)
    hidden = forward.hidden
    chosen = forward.chosen
    if SCORE_HEAD in weights:
        return _classified(hidden, weights[SCORE_HEAD], batch.loss_mask)
    rows, length = batch.tokens.shape
    chunk = min(chunk, length)
    row = jnp.arange(rows)[:, None]
    order = jnp.argsort(~batch.loss_mask, axis=1, stable=True)
    count = -(-length // chunk)

    def in_chunks(field: Array) -> Array:
        padding = [(0, 0), (0, -length % chunk)] + [(0, 0)] * (field.ndim - 2)
        padded = jnp.pad(field[row, order], padding, mode="edge")
        return padded.reshape(rows, count, chunk, *field.shape[2:]).swapaxes(0, 1)

    def in_place(chunks: Array) -> Array:
        joined = chunks.swapaxes(0, 1).reshape(rows, count * chunk, *chunks.shape[3:])
        mask = jnp.expand_dims(batch.loss_mask, range(2, joined.ndim))
        return jnp.where(mask, joined[row, jnp.argsort(order, axis=1)], 0)

    @jax.checkpoint
    @jax.named_scope("log_probs")
    def score_chunk(fields: tuple[Array, ...]) -> Scored:
        hidden, targets, temperature, ids, mask = fields

        def read() -> Scored:
            found = read_logits(policy.logits(weights, hidden), targets, temperature, ids, top_k)
            if trains_entropy:
                return found
            # The entropy's gradient would cost further passes over the logits.
            return found._replace(entropy=jax.lax.stop_gradient(found.entropy))

        # A branch hands all that its backward pass reads to the outside, which on a GPU would keep
        # the logits' last steps from being fused.
        branch = jax.checkpoint(read) if policy.settings.platform == "gpu" else read
        return jax.lax.cond(
            mask.any(), branch, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(read))
        )

    ids = jnp.zeros((rows, length, 0), jnp.int32) if batch.topk_ids is None else batch.topk_ids
    fields = (hidden, batch.targets, batch.temperature, ids, batch.loss_mask)
    scored = jax.tree.map(in_place, jax.lax.map(score_chunk, tuple(map(in_chunks, fields))))
    if chosen is None or not (mixture := policy.settings.architecture.experts):
        return scored
    return scored._replace(expert_load=load_of(chosen, batch.layout.segments > 0, mixture.count))


def _classified(hidden: Array, head: Float[Array, "1 width"], mask: Array) -> Scored:
    scores = jnp.where(mask, hidden.astype(jnp.float32) @ head[0], 0.0)
    nothing = jnp.zeros((*mask.shape, 0))
    return Scored(scores, jnp.zeros_like(scores), nothing, nothing.astype(jnp.int32), nothing)


def read_logits(
    logits: Float[Array, "rows time vocabulary"],
    targets: Int[Array, "rows time"],
    temperature: Float[Array, "rows time"],
    ids: Int[Array, "rows time n"],
    top_k: int,
) -> Scored:
    scaled = logits / temperature[..., None]
    shifted = scaled - jax.lax.stop_gradient(scaled.max(axis=-1, keepdims=True))
    odds = jnp.exp(shifted)
    total = odds.sum(axis=-1)
    log_total = jnp.log(total)
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    entropy = log_total - jnp.sum(odds * shifted, axis=-1, where=odds > 0) / total
    nothing = jnp.zeros((*targets.shape, 0), shifted.dtype)
    at_ids = jnp.take_along_axis(shifted, ids, axis=-1) if ids.shape[-1] else nothing
    top, top_ids = jax.lax.top_k(shifted, top_k) if top_k else (nothing, nothing.astype(jnp.int32))
    return Scored(
        logp=jnp.sum(shifted, axis=-1, where=is_target) - log_total,
        entropy=entropy,
        at_ids=at_ids - log_total[..., None],
        top_ids=top_ids,
        top_logp=top - log_total[..., None],
    )


PerToken = Float[Array, "rows time"]
Mask = Bool[Array, "rows time"]
TokenLosses = tuple[PerToken, dict[str, Array]]  # With statistics, whose means are logged.
# What a loss may name.
ARRAYS: dict[str, Any] = {
    **dict.fromkeys(("logp", "old_logp", "sampled_logp", "reference_logp"), jnp.float32),
    **dict.fromkeys(("teacher_logp", "entropy", "advantage"), jnp.float32),
    "mask": bool,
    "segments": jnp.int32,
}

STALE_TIS_CAP = 2.0
PROBE_TOKENS = 16  # Of each reply on which a user's loss is tried.
MAX_LOG_RATIO = 20.0
MAX_SEQUENCE_LOG_RATIO = 10.0


@dataclass(frozen=True)
class OwnLoss:
    """A user's loss. It keys compiled programs, so it holds the config only if it reads that."""

    reference: str
    function: Callable[..., Any]
    config: FrozenConfigDict | None


@dataclass(frozen=True)
class LossSettings:
    """The choice of a loss and its coefficients. It keys compiled programs."""

    ratio: str = "clip"
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_coef: float = 0.0
    tis_cap: float = 0.0  # 0 is off.
    own: OwnLoss | None = None  # In place of the shipped loss that `ratio` names.

    @property
    def function(self) -> Callable[..., Any]:
        return self.own.function if self.own else LOSSES[self.ratio]

    @property
    def corrects_for_lag(self) -> bool:
        """Whether it allows by itself for samples that older weights drew, or none did."""
        return bool(self.tis_cap) or "sampled_logp" in self.names or self.ratio == "likelihood"

    @property
    def names(self) -> list[str]:
        """The names of the arrays that the loss takes."""
        found = plugins.parameters_of("loss.function", self.function).parameters.values()
        return [each.name for each in found if each.default is each.empty or each.name in ARRAYS]

    def per_token(self, arrays: Mapping[str, Any]) -> tuple[PerToken, Mapping[str, Array]]:
        label = f"loss.function={self.own.reference if self.own else self.ratio}"
        config = self.own.config if self.own else SimpleNamespace(loss=self)
        with plugins.blamed(label):
            result = plugins.with_config(self.function, config)(
                **{n: arrays[n] for n in self.names}
            )
        has_statistics = (
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        )
        loss, statistics = result if has_statistics else (result, {})
        for each in (loss, *statistics.values()):
            if (shape := getattr(each, "shape", type(each).__name__)) != arrays["logp"].shape:
                cause = f"must return a value for each token: {arrays['logp'].shape}, not {shape}"
                raise plugins.refusal(label, self.function, cause)
        return loss, statistics


def load_loss(config: ConfigDict) -> LossSettings:
    """The configured loss."""
    loss = config.loss
    name = loss_name(config)
    function = plugins.find("loss.function", name, LOSSES)
    label = f"loss.function={name}"
    own = None
    if ":" in name:
        plugins.parameters_of(label, function)
        reads_config = "config" in inspect.signature(function).parameters
        own = OwnLoss(name, function, FrozenConfigDict(config.to_dict()) if reads_config else None)
    settings = LossSettings(name, loss.clip_low, loss.clip_high, loss.kl_coef, loss.tis_cap, own)
    is_corrected = loss.tis_cap or loss.old_logp == "sampler" or "sampled_logp" in settings.names
    if config.rollout.max_staleness and not is_corrected:  # Decoupled PPO, arXiv:2505.24298.
        settings = replace(settings, tis_cap=STALE_TIS_CAP)
    return settings


def check_loss(config: ConfigDict, own_arrays: Sequence[str] = ()) -> None:
    """Shows a loss's faults before a model is loaded. `own_arrays` are those of the recipe."""
    settings = load_loss(config)
    label = f"loss.function={loss_name(config)}"
    if taken := sorted({*own_arrays} & {*ARRAYS, "config"}):
        raise UserError(f"recipe={config.recipe} lists {taken[0]} in `arrays`. Take another name.")
    kinds = ARRAYS | dict.fromkeys(own_arrays, jnp.float32)
    if unknown := [each for each in settings.names if each not in kinds]:
        cause = (
            f"names {unknown[0]}, and may name only config, {', '.join(ARRAYS)}, and what the "
            f"recipe lists in `arrays`.{suggestion(unknown[0], kinds)}"
        )
        raise plugins.refusal(label, settings.function, cause.rstrip("."))
    like = {name: jax.ShapeDtypeStruct((2, 3), kind) for name, kind in kinds.items()}
    jax.eval_shape(settings.per_token, like)
    if settings.own and _depends_on_packing(settings, kinds):
        cause = (
            "gives a reply another loss when other replies share its microbatch, so its gradient "
            "would change with train.max_row_tokens. Use `segments` for sums over one reply. For "
            "a statistic of the whole step, compute it in a recipe, and pass it in `Sample.arrays`"
        )
        raise plugins.refusal(label, settings.function, cause)


def _depends_on_packing(settings: LossSettings, kinds: Mapping[str, Any]) -> bool:
    """Whether one reply's losses alone in a row differ from those among other replies."""
    segments = np.repeat([[1, 2, 3], [1, 2, 0]], PROBE_TOKENS, axis=1).astype(np.int32)
    mask = segments > 0
    reply = np.s_[:1, PROBE_TOKENS : 2 * PROBE_TOKENS]
    packed: dict[str, Any] = {"mask": mask, "segments": segments}
    for name in kinds.keys() - packed.keys():
        random = np.random.default_rng(list(name.encode()))
        values = 3 * random.uniform(0.5, 1, mask.shape) * mask
        values[reply] = random.uniform(0.5, 1, PROBE_TOKENS)
        packed[name] = np.float32(-values if name.endswith("logp") else values)
    alone = {name: values[reply] for name, values in packed.items()}
    losses = jax.jit(lambda arrays: settings.per_token(arrays)[0])
    among_others = np.asarray(losses(packed))[reply]
    return not np.allclose(among_others, losses(alone), rtol=1e-3, atol=1e-6, equal_nan=True)


def clip(logp: PerToken, old_logp: PerToken, advantage: PerToken, config: Any) -> TokenLosses:
    """PPO's and GRPO's surrogate (arXiv:2402.03300)."""
    ratio = jnp.exp(log_ratio(logp, old_logp))
    loss = config.loss
    losses, is_clipped = clipped_surrogate(ratio, advantage, loss.clip_low, loss.clip_high)
    return losses, {"clip_fraction": is_clipped}


def seq_clip(
    logp: PerToken,
    old_logp: PerToken,
    advantage: PerToken,
    mask: Mask,
    segments: Array,
    config: Any,
) -> TokenLosses:
    """The clipped surrogate with one ratio for each reply (GSPO, arXiv:2507.18071)."""
    ratio = sequence_ratio(logp, old_logp, mask, segments)
    loss = config.loss
    losses, is_clipped = clipped_surrogate(ratio, advantage, loss.clip_low, loss.clip_high)
    return losses, {"clip_fraction": is_clipped}


def window(logp: PerToken, sampled_logp: PerToken, advantage: PerToken, config: Any) -> TokenLosses:
    kept = windowed_ratio(logp, sampled_logp, config.loss.clip_low, config.loss.clip_high)
    return -kept * advantage * logp, {"clip_fraction": kept == 0}


def cispo(logp: PerToken, old_logp: PerToken, advantage: PerToken, config: Any) -> TokenLosses:
    """REINFORCE weighted by the clipped ratio, so every token has a gradient (arXiv:2506.13585)."""
    ratio = jax.lax.stop_gradient(jnp.exp(log_ratio(logp, old_logp)))
    weight = ratio.clip(1 - config.loss.clip_low, 1 + config.loss.clip_high)
    return -weight * advantage * logp, {"clip_fraction": weight != ratio}


def unclipped(logp: PerToken, sampled_logp: PerToken, advantage: PerToken) -> PerToken:
    return -jnp.exp(log_ratio(logp, sampled_logp)) * advantage


def likelihood(logp: PerToken, advantage: PerToken) -> PerToken:
    return -advantage * logp


LOSSES: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (clip, seq_clip, window, cispo, likelihood)},
    "none": unclipped,
}


@jax.named_scope("loss")
def policy_loss(
    logp: PerToken,
    *,
    old_logp: PerToken,
    behaviour_logp: PerToken,
    ref_logp: PerToken | None,
    advantages: PerToken,
    weights: PerToken,
    mask: Mask,
    segments: Int[Array, "rows time"],
    settings: LossSettings,
    entropy: PerToken | None = None,
    teacher_logp: PerToken | None = None,
    own_arrays: Mapping[str, PerToken] = {},
    is_replayed: PerToken | None = None,
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Σ w·(u·loss + kl_coef·k3) (arXiv:2402.03300), and statistics summed over tokens."""

    # Selected, not multiplied: padding may hold NaN, and 0 times NaN is NaN.
    def masked(values: Any) -> Any:
        return None if values is None else jnp.where(mask, values, 0.0)

    logp = masked(logp)
    old_logp = masked(old_logp)
    behaviour_logp = masked(behaviour_logp)
    arrays = {name: masked(values) for name, values in own_arrays.items()} | {
        "logp": logp,
        "old_logp": old_logp,
        "sampled_logp": behaviour_logp,
        "reference_logp": masked(ref_logp),
        "teacher_logp": masked(teacher_logp),
        "entropy": masked(entropy),
        "advantage": masked(advantages),
        "mask": mask,
        "segments": segments,
    }
    loss, statistics = settings.per_token(arrays)
    loss = masked(loss)
    sums = {"clip_fraction": jnp.zeros(())}
    for name, values in statistics.items():
        sums[name if name == "clip_fraction" else f"loss/{name}"] = masked(values).sum()
    if settings.tis_cap:
        loss *= tis_weights(old_logp, behaviour_logp, cap=settings.tis_cap)
    if is_replayed is not None:
        correction = tis_weights(old_logp, behaviour_logp, cap=STALE_TIS_CAP)
        loss *= jnp.where(is_replayed, correction, 1.0)
    if ref_logp is not None:
        kl = k3_kl(logp, masked(ref_logp))
        loss += settings.kl_coef * kl
        sums["kl"] = kl.sum()
    return jnp.sum(weights * loss), sums


def log_ratio(numerator: Array, denominator: Array) -> Array:
    """The difference of two log-probs, bounded since an overflow would put NaN in the gradient."""
    return jnp.clip(numerator - denominator, -MAX_LOG_RATIO, MAX_LOG_RATIO)


def sequence_ratio(
    logp: PerToken, old_logp: PerToken, mask: Mask, segments: Int[Array, "rows time"]
) -> PerToken:
    """A reply's geometric-mean ratio, with each token's own gradient (GSPO, arXiv:2507.18071)."""

    @jax.vmap
    def reply_sum(values: Array, segments: Array) -> Array:
        # An empty prefix takes an id too, so ids go up to twice the row's length.
        return jax.ops.segment_sum(values, segments, 2 * len(values) + 1)[segments]

    counts = jnp.maximum(reply_sum(mask.astype(logp.dtype), segments), 1)
    mean = jax.lax.stop_gradient(reply_sum(log_ratio(logp, old_logp), segments) / counts)
    return jnp.exp(jnp.minimum(mean + (logp - jax.lax.stop_gradient(logp)), MAX_SEQUENCE_LOG_RATIO))


def clipped_surrogate(
    ratio: PerToken, advantages: PerToken, low: float, high: float
) -> tuple[PerToken, Mask]:
    """max(-A·r, -A·clip(r)), and where the clipped side won, which leaves no gradient."""
    plain = -advantages * ratio
    clipped = -advantages * jnp.clip(ratio, 1 - low, 1 + high)
    return jnp.where(clipped > plain, clipped, plain), clipped > plain


def windowed_ratio(logp: PerToken, behaviour_logp: PerToken, low: float, high: float) -> PerToken:
    """The ratio, or 0 outside the window whatever the advantage's sign (SAO, arXiv:2607.07508)."""
    ratio = jax.lax.stop_gradient(jnp.exp(log_ratio(logp, behaviour_logp)))
    return jnp.where((ratio > 1 - low) & (ratio < 1 + high), ratio, 0.0)


def topk_loss(
    topk_logp: Float[Array, "rows time k"],
    topk_advantages: Float[Array, "rows time k"],
    weights: PerToken,
) -> Float[Array, ""]:
    """-Σ w·a·r over the chosen tokens of each position (OpenClaw-RL, arXiv:2603.10165).

    The advantages come from the step's starting weights, so r is 1 and there is nothing to clip.
    """
    ratio = jnp.exp(topk_logp - jax.lax.stop_gradient(topk_logp))
    return -jnp.sum(weights[..., None] * topk_advantages * ratio)


def topk_reverse_kl(
    logp: Float[Array, "*positions k"], teacher_logp: Float[Array, "*positions k"]
) -> Float[Array, "*positions"]:
    """KL(policy || teacher) over the teacher's likeliest tokens, and one bin for all the others."""

    def with_rest(head: Array) -> Array:
        total = jnp.minimum(jax.nn.logsumexp(head, axis=-1, keepdims=True), -1e-7)
        return jnp.concatenate([head, jnp.log(-jnp.expm1(total))], axis=-1)

    logp = with_rest(logp)
    teacher_logp = with_rest(teacher_logp)
    return jnp.sum(jnp.exp(logp) * (logp - teacher_logp), axis=-1)


def tis_weights(old_logp: Array, behaviour_logp: Array, *, cap: float) -> Array:
    """Truncated importance weights for the numerical gap between the sampler and the trainer."""
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(log_ratio(old_logp, behaviour_logp)), cap))


def k3_kl(logp: Array, ref_logp: Array) -> Array:
    """The estimate exp(d) - d - 1 of KL(policy || reference), which is never negative."""
    gap = log_ratio(ref_logp, logp)
    return jnp.expm1(gap) - gap
