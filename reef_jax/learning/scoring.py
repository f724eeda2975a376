"""Log-probs at the trained positions, without ever holding a whole batch's logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from reef_jax.learning.batches import Microbatch
from reef_jax.model.kernels import row_attention
from reef_jax.model.policy import Policy, Weights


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
