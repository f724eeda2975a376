"""Attention that writes new tokens into the KV cache, and reads it only as far as it is used.

A prompt's readers' queries are gathered to it, which moves far less memory than gathering its keys
to each of them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from reef_jax.model.attention import MASKED, Attend, Keys, Queries, Stacked, softmax_attention
from reef_jax.model.decoder import DecoderSettings
from reef_jax.sampling.cache import BLOCK, LayerCache, Pair, Seating, at_slot

READ_WHOLE = 512  # Up to here, a loop costs more than it saves.
Part = tuple[Array, Array]  # Attention over some of the keys, and the log of their total weight.


def cached_attention(
    settings: DecoderSettings,
    seating: Seating | None,
    lengths: Int[Array, "width"],
    active: Bool[Array, "width"],
) -> Attend:
    """Attention for one new token in each of the first slots, which is written at `lengths`."""
    return jax.tree_util.Partial(_bound(_attend, settings), seating, lengths, active)


@functools.cache
def _bound(attend: Callable[..., Any], settings: DecoderSettings) -> Callable[..., Any]:
    """Always the same object, or each trace would look new to the layer's own jit."""
    return functools.partial(attend, settings)


def _opened(entry: LayerCache | Stacked) -> tuple[LayerCache, tuple[Array, ...]]:
    """The arrays, and the start of every index into them."""
    return (entry.cache, (entry.layer,)) if isinstance(entry, Stacked) else (entry, ())


def _attend(
    settings: DecoderSettings,
    seating: Seating | None,
    lengths: Array,
    active: Array,
    queries: Queries,
    keys: Keys,
    values: Keys,
    entry: LayerCache | Stacked,
) -> tuple[Queries, LayerCache]:
    cache, layer = _opened(entry)
    read, (kv_heads, capacity, size) = (
        functools.partial(_read, settings.platform, layer),
        cache.keys.shape[-3:],
    )
    # An idle slot may be full, or hold what a later request will use: its write is dropped.
    places = jnp.where(active, lengths, capacity)[:, None]
    cache = cache._replace(
        keys=_write(cache.keys, layer, jnp.arange(len(lengths)), places, keys),
        values=_write(cache.values, layer, jnp.arange(len(lengths)), places, values),
    )
    folded = queries.reshape(len(lengths), kv_heads, -1, size)
    output = read(folded, cache.keys, cache.values, 0, jnp.where(active, lengths + 1, 0)[:, None])
    if seating is not None:
        output = _merge(output, _read_prefixes(read, folded, seating, cache))
    return output[0].astype(queries.dtype).reshape(queries.shape), cache


def _read_prefixes(
    read: Callable[..., Part], folded: Array, seating: Seating, cache: LayerCache
) -> Part:
    prefixes, seats = seating.readers.shape
    _, kv_heads, _, size = folded.shape
    seated = folded[seating.readers].swapaxes(1, 2).reshape(prefixes, kv_heads, -1, size)
    output, mass = (
        part.reshape(prefixes, kv_heads, seats, -1, part.shape[-1])[seating.prefix, :, seating.seat]
        for part in read(
            seated, cache.prefix_keys, cache.prefix_values, 0, seating.prefix_lengths[:, None]
        )
    )
    return output, mass


def extending_attention(
    settings: DecoderSettings, slot: Int[Array, ""], positions: Int[Array, "time"]
) -> Attend:
    """Attention for the next tokens of one slot's prompt, which join what the slot holds."""
    return jax.tree_util.Partial(_bound(_extend, settings), slot, positions)


def _extend(
    settings: DecoderSettings,
    slot: Array,
    positions: Array,
    queries: Queries,
    keys: Keys,
    values: Keys,
    entry: LayerCache | Stacked,
) -> tuple[Queries, LayerCache]:
    cache, layer = _opened(entry)

    def extend(
        row: Array, is_here: Any, stored: Pair, new: tuple[Array, ...]
    ) -> tuple[Pair, Array]:
        (kv_heads, capacity, size), queries = stored[0].shape[-3:], new[0]
        places = jnp.where(is_here, positions, capacity)[None]
        keys, values = (_write(stored[at], layer, row[None], places, new[at + 1]) for at in (0, 1))
        by_head = queries.reshape(1, len(positions), kv_heads, -1).swapaxes(1, 2)
        folded = by_head.reshape(1, kv_heads, -1, size)
        ends = jnp.repeat((positions + 1) * is_here, folded.shape[2] // len(positions))[None]
        output, _ = _read(settings.platform, layer, folded, keys, values, row, ends)
        unfolded = output.astype(queries.dtype).reshape(by_head.shape).swapaxes(1, 2)
        return (keys, values), unfolded.reshape(queries.shape)

    stored, output = at_slot(
        settings.mesh, extend, slot, (cache.keys, cache.values), (queries, keys, values), -2
    )
    return output, LayerCache(*cache[:2], *stored)


def _write(
    stored: Array,
    layer: tuple[Array, ...],
    rows: Int[Array, "rows"],
    places: Int[Array, "rows time"],
    new: Keys,
) -> Array:
    """Each head is indexed too. Given a slice of heads, a TPU would transpose the whole cache."""
    heads = jnp.arange(stored.shape[-3])
    return stored.at[*layer, rows[:, None, None], heads, places[..., None]].set(new, mode="drop")


def _read(
    platform: str,
    layer: tuple[Array, ...],
    queries: Float[Array, "rows kv_heads queries size"],
    keys: Array,
    values: Array,
    first_row: int | Array,
    ends: Int[Array, "rows #queries"],
) -> Part:
    """Each query sees its row's keys up to its end. A long cache is read only as far as is used."""
    rows, kv_heads, _, size = queries.shape
    capacity = keys.shape[-2]
    # A turn of the loop costs an accelerator far more than a CPU, next to the reading.
    block = BLOCK if platform == "cpu" else READ_WHOLE
    block = block if capacity > READ_WHOLE else capacity

    def read_block(index: int | Array) -> Part:
        # The last block of a cache may overlap the one before it.
        start = jnp.minimum(index * block, capacity - block)
        corner, extent = (*layer, first_row, 0, start, 0), (rows, kv_heads, block, size)
        places = start + jnp.arange(block)
        is_seen = (places >= index * block) & (places < ends[:, None, :, None])
        parts = (
            jax.lax.dynamic_slice(stored, corner, (1,) * len(layer) + extent).reshape(extent)
            for stored in (keys, values)
        )
        return softmax_attention(queries, next(parts), next(parts), is_seen)

    if block == capacity:
        return read_block(0)
    nothing = jnp.zeros(queries.shape), jnp.full((*queries.shape[:-1], 1), MASKED)
    return jax.lax.fori_loop(
        0, -(-ends.max() // block), lambda index, so_far: _merge(so_far, read_block(index)), nothing
    )


def _merge(one: Part, other: Part) -> Part:
    share = jax.nn.sigmoid(one[1] - other[1])
    return share * one[0] + (1 - share) * other[0], jnp.logaddexp(one[1], other[1])
