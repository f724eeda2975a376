"""The device side of sampling: prefill, and a resumable decode loop over a donated cache.

A prompt's last token is left out of its shared prefix and fed to each slot as its first input. So
prefill needs no logits, and a slot starts exactly as it continues.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from reef_jax.model.attention import Keys, Layout
from reef_jax.model.kernels import row_attention
from reef_jax.model.policy import Policy, Weights
from reef_jax.sampling.cache import Cache, Seating
from reef_jax.sampling.cached_attention import cached_attention, extending_attention
from reef_jax.sampling.draw import draw, likeliest

CHUNK_TOKENS = 16


class Slots(NamedTuple):
    """The state and the settings of each row. They are data, so changing them never recompiles."""

    active: Bool[Array, "slots"]
    last_token: Int[Array, "slots"]
    held: Int[Array, "slots"]  # Tokens of the prompt that are in the slot, not in a prefix.
    length: Int[Array, "slots"]  # Tokens sampled so far.
    key: UInt32[Array, "slots 2"]
    temperature: Float[Array, "slots"]
    top_k: Int[Array, "slots"]
    top_p: Float[Array, "slots"]
    min_length: Int[Array, "slots"]
    max_length: Int[Array, "slots"]
    alternatives: Int[Array, "slots"]


class Chunk(NamedTuple):
    slots: Slots
    tokens: Int[Array, "chunk slots"]
    logprobs: Float[Array, "chunk slots"]
    top_ids: Int[Array, "chunk slots alternatives"]
    top_logprobs: Float[Array, "chunk slots alternatives"]


def prefill(
    policy: Policy, weights: Weights, tokens: Int[Array, "rows time"]
) -> list[tuple[Keys, Keys]]:
    """Each layer's keys and values. Rows are padded on the right, where no real token looks."""
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    layout = Layout(positions, jnp.ones_like(tokens), jnp.zeros_like(tokens))
    return policy.hidden(
        weights, tokens, positions, row_attention(policy.settings, layout, tokens.shape[1])
    )[1]


def extend(
    policy: Policy,
    weights: Weights,
    cache: Cache,
    slot: Int[Array, ""],
    start: Int[Array, ""],
    tokens: Int[Array, "time"],
) -> Cache:
    """Adds a piece of a prompt to a slot. What padding writes is overwritten before use."""
    positions = start + jnp.arange(len(tokens))
    attend = extending_attention(policy.settings, slot, positions)
    return policy.changed(stationary=True).hidden(
        weights, tokens[None], positions[None], attend, cache
    )[1]


def decode_chunk(
    policy: Policy,
    end_ids: tuple[int, ...],
    alternatives: int,
    weights: Weights,
    cache: Cache,
    slots: Slots,
    seating: Seating | None,
    limit: Int[Array, ""],
) -> tuple[Cache, Chunk]:
    """Samples up to `limit` tokens in every active slot, and stops early once none is.

    `slots` may describe only the first of the cache's slots, and the others then cost nothing.
    """
    policy, ends = policy.changed(stationary=True), jnp.array(end_ids, jnp.int32)
    is_end = jnp.isin(jnp.arange(policy.settings.architecture.vocabulary), ends)
    starts = 0 if seating is None else seating.prefix_lengths[seating.prefix]
    keys = jax.random.wrap_key_data(slots.key, impl="threefry2x32")

    def is_running(state: tuple[Array, Cache, Chunk]) -> Array:
        index, _, chunk = state
        return (index < limit) & chunk.slots.active.any()

    def advance(state: tuple[Array, Cache, Chunk]) -> tuple[Array, Cache, Chunk]:
        index, cache, (slots, *drawn) = state
        attend = cached_attention(policy.settings, seating, slots.held + slots.length, slots.active)
        positions = (starts + slots.held + slots.length)[:, None]
        hidden, cache = policy.hidden(weights, slots.last_token[:, None], positions, attend, cache)
        logits = policy.logits(weights, hidden)[:, 0]
        tokens, logprobs = draw(
            logits,
            jax.vmap(jax.random.fold_in)(keys, slots.length),
            slots.temperature,
            slots.top_k,
            slots.top_p,
            banned=is_end & (slots.length < slots.min_length)[:, None],
        )
        is_wanted = (slots.active & (slots.alternatives > 0)).any()
        new = (tokens, logprobs, *likeliest(logits, slots.temperature, alternatives, is_wanted))
        length = slots.length + slots.active
        slots = slots._replace(
            active=slots.active & ~jnp.isin(tokens, ends) & (length < slots.max_length),
            last_token=jnp.where(slots.active, tokens, slots.last_token),
            length=length,
        )
        drawn = [so_far.at[index].set(row) for so_far, row in zip(drawn, new, strict=True)]
        return index + 1, cache, Chunk(slots, *drawn)

    size = (CHUNK_TOKENS, len(slots.active))
    sizes, types = (size, (*size, alternatives)), (jnp.int32, jnp.float32)
    empty = Chunk(slots, *(jnp.zeros(shape, dtype) for shape in sizes for dtype in types))
    _, cache, chunk = jax.lax.while_loop(is_running, advance, (jnp.int32(0), cache, empty))
    return cache, chunk
