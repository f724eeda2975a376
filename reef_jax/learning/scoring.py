"""Log-probs of the sampled tokens, without ever holding a whole batch's logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reef_jax.learning.batches import Microbatch
from reef_jax.model.attention import packed_attention
from reef_jax.model.policy import Policy, Weights

PerToken = Float[Array, "rows time"]


def score(
    policy: Policy, weights: Weights, batch: Microbatch, *, chunk: int
) -> tuple[PerToken, PerToken]:
    """Each target's log-prob and the entropy at its position; both are 0 outside the loss mask.

    Trained positions are moved to the front of their row and scored `chunk` at a time. Chunks with
    none are skipped, and the backward pass recomputes each chunk's logits instead of storing them.
    """
    attend = packed_attention(batch.layout, batch.span)
    hidden, _ = policy.hidden(weights, batch.tokens, batch.layout.positions, attend)
    rows, length = batch.tokens.shape
    chunk = min(chunk, length)
    row = jnp.arange(rows)[:, None]
    order = jnp.argsort(~batch.loss_mask, axis=1, stable=True)

    def in_chunks(field: Array) -> Array:
        padding = [(0, 0), (0, -length % chunk)] + [(0, 0)] * (field.ndim - 2)
        padded = jnp.pad(field[row, order], padding, mode="edge")
        return padded.reshape(rows, -1, chunk, *field.shape[2:]).swapaxes(0, 1)

    def in_place(chunks: Array) -> PerToken:
        restored = chunks.swapaxes(0, 1).reshape(rows, -1)[row, jnp.argsort(order, axis=1)]
        return jnp.where(batch.loss_mask, restored, 0.0)

    @jax.checkpoint
    def score_chunk(fields: tuple[Array, ...]) -> tuple[Array, Array]:
        hidden, targets, temperature, mask = fields
        return jax.lax.cond(
            mask.any(),
            lambda: _logp_and_entropy(policy.logits(weights, hidden), targets, temperature),
            lambda: (jnp.zeros(mask.shape, jnp.float32),) * 2,
        )

    fields = (hidden, batch.targets, batch.temperature, batch.loss_mask)
    logp, entropy = jax.lax.map(score_chunk, tuple(map(in_chunks, fields)))
    return in_place(logp), in_place(entropy)


def _logp_and_entropy(logits: Array, targets: Array, temperature: Array) -> tuple[Array, Array]:
    scaled = logits / temperature[..., None]
    shifted = scaled - jax.lax.stop_gradient(scaled.max(axis=-1, keepdims=True))
    odds = jnp.exp(shifted)
    total = odds.sum(axis=-1)
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    logp = jnp.sum(shifted, axis=-1, where=is_target) - jnp.log(total)
    entropy = jnp.log(total) - jnp.sum(odds * shifted, axis=-1, where=odds > 0) / total
    return logp, jax.lax.stop_gradient(entropy)
