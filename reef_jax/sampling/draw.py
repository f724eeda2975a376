"""Draws one token per row, with settings per row and no sort of the vocabulary."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

Logits = Float[Array, "rows vocabulary"]


def draw(
    logits: Logits,
    keys: Key[Array, "rows"],
    temperature: Float[Array, "rows"],
    top_k: Int[Array, "rows"],
    top_p: Float[Array, "rows"],
    banned: Array,
) -> tuple[Int[Array, "rows"], Float[Array, "rows"]]:
    """The tokens, and their log-probs before any token was banned or cut off."""
    greedy = temperature == 0
    scaled = logits / jnp.where(greedy, 1.0, temperature)[:, None]
    allowed = jnp.where(banned, -jnp.inf, scaled)
    allowed = jax.lax.cond(
        jnp.any(~greedy & ((top_k > 0) | (top_p < 1))),
        lambda: truncate(allowed, top_k, top_p),
        lambda: allowed,
    )
    tokens = jax.vmap(_gumbel_max)(allowed, keys, greedy)
    chosen = jnp.take_along_axis(scaled, tokens[:, None], axis=-1)[:, 0]
    return tokens, chosen - jax.nn.logsumexp(scaled, axis=-1)


def likeliest(
    logits: Logits, temperature: Float[Array, "rows"], count: int, is_wanted: Array
) -> tuple[Int[Array, "rows count"], Float[Array, "rows count"]]:
    """Each row's best tokens and their log-probs, computed only while some row wants them."""

    def find() -> tuple[Array, Array]:
        scaled = logits / jnp.where(temperature == 0, 1.0, temperature)[:, None]
        logprobs, ids = jax.lax.top_k(jax.nn.log_softmax(scaled), count)
        return ids, logprobs

    size = (len(logits), count)
    nothing = jnp.zeros(size, jnp.int32), jnp.zeros(size, logits.dtype)
    return jax.lax.cond(is_wanted, find, lambda: nothing) if count else nothing


def _gumbel_max(logits: Float[Array, "vocabulary"], key: Key[Array, ""], greedy: Array) -> Array:
    """Draws a block of the vocabulary, then a token in it: exact, from 2·sqrt(V) random numbers.

    One uniform number and a cumulative sum would be cheaper still, but rounding would then change
    the token far more often, and with it the run, from one mesh to another.
    """
    size = 1 << math.isqrt(len(logits)).bit_length()
    blocks = jnp.pad(logits, (0, -len(logits) % size), constant_values=-jnp.inf).reshape(-1, size)
    noise = jnp.where(greedy, 0.0, jax.random.gumbel(key, (len(blocks) + size,)))
    mass = jnp.where(greedy, blocks.max(axis=-1), jax.nn.logsumexp(blocks, axis=-1))
    block = jnp.argmax(mass + noise[size:])
    return block * size + jnp.argmax(blocks[block] + noise[:size])


def truncate(logits: Logits, top_k: Int[Array, "rows"], top_p: Float[Array, "rows"]) -> Logits:
    """Keeps the k best, then the fewest of those that hold p of their mass. Ties stay together."""
    logits = _keep_best(logits, jnp.ones_like(logits), jnp.where(top_k > 0, top_k, jnp.inf))
    return _keep_best(logits, jax.nn.softmax(logits), jnp.where(top_p < 1, top_p, jnp.inf))


def _keep_best(logits: Logits, weights: Logits, wanted: Float[Array, "rows"]) -> Logits:
    """Finds, bit by bit, the highest cut that leaves `wanted` weight at or above it."""
    bits = jax.lax.bitcast_convert_type(logits, jnp.uint32)
    sign = jnp.uint32(1 << 31)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)  # Integers ordered as the floats are.

    def try_bit(index: Array, cut: Array) -> Array:
        higher = cut | (sign >> index.astype(jnp.uint32))
        left = jnp.sum(weights, axis=-1, where=ranks >= higher[:, None])
        return jnp.where((left >= wanted) & (left > 0), higher, cut)

    rounds = jnp.where(jnp.isfinite(wanted).any(), 32, 0)
    cut = jax.lax.fori_loop(0, rounds, try_bit, jnp.zeros(len(logits), jnp.uint32))
    return jnp.where(ranks >= cut[:, None], logits, -jnp.inf)
