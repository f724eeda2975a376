"""Log-probs at the trained positions, and the losses that are functions of them.

Four log-probs of a sampled token are kept apart: `logp` (current weights, the only one with a
gradient), `old_logp` (the trainer, at the weights that sampled), `behaviour_logp` (recorded by the
sampler) and `ref_logp` (the frozen starting model).
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from reef_jax.learning.batches import Microbatch
from reef_jax.model.attention import row_attention
from reef_jax.model.decoder import Policy, Weights


class Scored(NamedTuple):
    logp: Float[Array, "rows time"]  # Of the targets.
    entropy: Float[Array, "rows time"]
    at_ids: Float[Array, "rows time n"]  # Of the batch's `topk_ids`.
    top_ids: Int[Array, "rows time k"]
    top_logp: Float[Array, "rows time k"]


def score(
    policy: Policy, weights: Weights, batch: Microbatch, *, chunk: int, top_k: int = 0
) -> Scored:
    """Everything is 0 outside the loss mask.

    Trained positions are moved to the front of their row and scored `chunk` at a time. Chunks with
    none are skipped, and the backward pass recomputes each chunk's logits instead of storing them.
    """
    attend = row_attention(policy.settings, batch.layout, batch.span)
    hidden, _ = policy.hidden(weights, batch.tokens, batch.layout.positions, attend)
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
    def score_chunk(fields: tuple[Array, ...]) -> Scored:
        hidden, targets, temperature, ids, mask = fields

        def read() -> Scored:
            return read_logits(policy.logits(weights, hidden), targets, temperature, ids, top_k)

        return jax.lax.cond(
            mask.any(), read, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(read))
        )

    ids = jnp.zeros((rows, length, 0), jnp.int32) if batch.topk_ids is None else batch.topk_ids
    fields = (hidden, batch.targets, batch.temperature, ids, batch.loss_mask)
    return Scored._make(map(in_place, jax.lax.map(score_chunk, tuple(map(in_chunks, fields)))))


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
        entropy=jax.lax.stop_gradient(entropy),
        at_ids=at_ids - log_total[..., None],
        top_ids=top_ids,
        top_logp=top - log_total[..., None],
    )


PerToken = Float[Array, "rows time"]
Mask = Bool[Array, "rows time"]

MAX_LOG_RATIO = 20.0
MAX_SEQUENCE_LOG_RATIO = 10.0


@dataclass(frozen=True)
class LossSettings:
    ratio: str = "clip"
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_coef: float = 0.0
    tis_cap: float = 0.0  # 0 is off.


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
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Σ w·(u·surrogate + kl_coef·k3) (arXiv:2402.03300), and statistics summed over tokens."""

    # Selected, not multiplied: padding may hold NaN, and 0 times NaN is NaN.
    def masked(values: PerToken) -> PerToken:
        return jnp.where(mask, values, 0.0)

    logp, old_logp, behaviour_logp = masked(logp), masked(old_logp), masked(behaviour_logp)
    advantages, window = masked(advantages), (settings.clip_low, settings.clip_high)
    is_clipped = jnp.zeros_like(mask)
    match settings.ratio:
        case "clip":
            loss, is_clipped = clipped_surrogate(
                jnp.exp(log_ratio(logp, old_logp)), advantages, *window
            )
        case "seq_clip":
            ratio = sequence_ratio(logp, old_logp, mask, segments)
            loss, is_clipped = clipped_surrogate(ratio, advantages, *window)
        case "window":
            kept = windowed_ratio(logp, behaviour_logp, *window)
            loss, is_clipped = -kept * advantages * logp, kept == 0
        case "none":
            loss = -jnp.exp(log_ratio(logp, behaviour_logp)) * advantages
        case "likelihood":
            loss = -advantages * logp
    sums = {"clip_fraction": jnp.sum(is_clipped & mask)}
    if settings.tis_cap:
        loss *= tis_weights(old_logp, behaviour_logp, cap=settings.tis_cap)
    if ref_logp is not None:
        kl = k3_kl(logp, masked(ref_logp))
        loss += settings.kl_coef * kl
        sums["kl"] = kl.sum()
    return jnp.sum(weights * loss), sums


def log_ratio(numerator: Array, denominator: Array) -> Array:
    """Bounded, because an overflow in its exponential would put NaN in the gradient."""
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
    plain, clipped = -advantages * ratio, -advantages * jnp.clip(ratio, 1 - low, 1 + high)
    return jnp.where(clipped > plain, clipped, plain), clipped > plain


def windowed_ratio(logp: PerToken, behaviour_logp: PerToken, low: float, high: float) -> PerToken:
    """0 outside the window, whatever the advantage's sign (SAO, arXiv:2607.07508)."""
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

    logp, teacher_logp = with_rest(logp), with_rest(teacher_logp)
    return jnp.sum(jnp.exp(logp) * (logp - teacher_logp), axis=-1)


def tis_weights(old_logp: Array, behaviour_logp: Array, *, cap: float) -> Array:
    """Truncated importance weights for the numerical gap between the sampler and the trainer."""
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(log_ratio(old_logp, behaviour_logp)), cap))


def k3_kl(logp: Array, ref_logp: Array) -> Array:
    """The estimate exp(d) - d - 1 of KL(policy || reference), which is never negative."""
    gap = log_ratio(ref_logp, logp)
    return jnp.expm1(gap) - gap
