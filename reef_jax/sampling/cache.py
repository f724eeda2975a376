"""The KV cache: a pool of prompts, and slots that each point at one and hold their own reply.

A prompt is stored once, however many slots read it. A server's cache has no pool: each slot holds a
whole conversation, which its next turn extends.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from reef_jax.model.attention import Keys
from reef_jax.model.decoder import DecoderSettings
from reef_jax.model.sharding import sharding_for, shards

BLOCK = 64  # Tokens read or moved at a time.
Pair = tuple[Array, Array]  # Keys and values.


class CacheShape(NamedTuple):
    """All that the compiled decode loop depends on, besides the model."""

    slots: int
    prefixes: int
    seats: int  # Slots that can read one prefix at a time.
    prefix_tokens: int
    new_tokens: int
    alternatives: int = 0  # The most that a request may ask for.


class LayerCache(NamedTuple):
    prefix_keys: Float[Array, "prefixes kv_heads prefix_tokens size"]
    prefix_values: Float[Array, "prefixes kv_heads prefix_tokens size"]
    keys: Float[Array, "slots kv_heads new_tokens size"]
    values: Float[Array, "slots kv_heads new_tokens size"]


class Seating(NamedTuple):
    """Which slot reads which prefix, looked up from either side."""

    prefix: Int[Array, "slots"]
    seat: Int[Array, "slots"]
    readers: Int[Array, "prefixes seats"]
    prefix_lengths: Int[Array, "prefixes"]


Cache = list[LayerCache]  # Under `scan` it has one entry, whose arrays have a first axis of layers.


def cache_spec(settings: DecoderSettings, shape: CacheShape) -> Cache:
    """The cache's shapes, types and shardings."""

    model = settings.architecture
    stack = (model.layers,) * settings.scan

    def spec(rows: int, tokens: int) -> jax.ShapeDtypeStruct:
        size = (*stack, rows, model.kv_heads, tokens, model.head_size)
        return jax.ShapeDtypeStruct(size, settings.dtype, sharding=_sharding(settings.mesh, size))

    shared, own = spec(shape.prefixes, shape.prefix_tokens), spec(shape.slots, shape.new_tokens)
    return [LayerCache._make([shared, shared, own, own])] * (1 if stack else model.layers)


def _sharding(mesh: Mesh, size: tuple[int, ...]) -> NamedSharding:
    return sharding_for(mesh, size, (None,) * (len(size) - 4) + ("batch", "heads", None, None))


def store_prefixes(
    cache: Cache, computed: list[tuple[Keys, Keys]], entries: Int[Array, "rows"]
) -> Cache:
    """An entry past the end of the pool marks a padding row, which is dropped."""

    def store(pool: Array, new: Keys) -> Array:
        return pool.at[..., entries, :, : new.shape[-3], :].set(new.swapaxes(-3, -2), mode="drop")

    return [
        layer._replace(
            prefix_keys=store(layer.prefix_keys, keys),
            prefix_values=store(layer.prefix_values, values),
        )
        for layer, (keys, values) in zip(cache, computed, strict=True)
    ]


def take_block(mesh: Mesh, cache: Cache, slot: Int[Array, ""], start: Int[Array, ""]) -> list[Pair]:
    """Apart from `put_block`: in one program with it, XLA would copy the whole cache."""

    def take(row: Array, is_here: Any, stored: Pair, _: None) -> tuple[Pair, Pair]:
        return stored, (_cut(stored[0], row, start), _cut(stored[1], row, start))

    return [at_slot(mesh, take, slot, (layer.keys, layer.values), None, -3)[1] for layer in cache]


def put_block(
    mesh: Mesh, cache: Cache, slot: Int[Array, ""], start: Int[Array, ""], block: list[Pair]
) -> Cache:
    def put(row: Array, is_here: Any, stored: Pair, new: Pair) -> tuple[Pair, None]:
        def write(old: Array, part: Array) -> Array:
            part = part if is_here is True else jnp.where(is_here, part, _cut(old, row, start))
            return jax.lax.dynamic_update_slice(old, part, _corner(old, row, start))

        return jax.tree.map(write, stored, new), None

    return [
        LayerCache(*layer[:2], *at_slot(mesh, put, slot, (layer.keys, layer.values), new, -3)[0])
        for layer, new in zip(cache, block, strict=True)
    ]


def _corner(stored: Array, row: Array, start: Array) -> tuple[Any, ...]:
    return (0,) * (stored.ndim - 4) + (row, 0, start, 0)


def _cut(stored: Array, row: Array, start: Array) -> Array:
    *stack, _, kv_heads, _, size = stored.shape
    return jax.lax.dynamic_slice(
        stored, _corner(stored, row, start), (*stack, 1, kv_heads, BLOCK, size)
    )


def at_slot(
    mesh: Mesh,
    work: Callable[..., tuple[Pair, Any]],
    slot: Array,
    stored: Pair,
    data: Any,
    heads_axis: int,
) -> tuple[Pair, Any]:
    """Calls `work(row, is_here, stored, data)` on every device, and keeps the owner's result.

    Left to itself, XLA would gather the whole cache in order to index it by a traced slot.
    """
    spec = _sharding(mesh, stored[0].shape).spec
    if not (rows := spec[-4]) or shards(mesh, "batch") == 1:
        return work(slot, True, stored, data)

    def local(stored: Pair, data: Any) -> tuple[Pair, Any]:
        owner, row = jnp.divmod(slot, stored[0].shape[-4])
        is_here = owner == jax.lax.axis_index(rows)
        stored, result = work(row, is_here, stored, data)
        return stored, jax.tree.map(lambda x: jax.lax.psum(jnp.where(is_here, x, 0), rows), result)

    rank = jax.tree.leaves([data, stored])[0].ndim
    specs = spec, PartitionSpec(*[None] * (rank + heads_axis), spec[-3])
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)(
        stored, data
    )
