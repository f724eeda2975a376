"""Moves weights between stored tensors and their shards on the mesh, or makes new ones."""

import functools
import hashlib
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from reef_jax.core.errors import UserError
from reef_jax.core.progress import tracked
from reef_jax.model.layers import STACKED
from reef_jax.model.policy import EMBEDDING, HEAD, Policy, Weights
from reef_jax.model.sharding import place, replicated, sharding_for
from reef_jax.model.tensor_files import TensorFolder

_STACK = re.compile(rf"\.{STACKED}(?:(\d+)of(\d+))?\.")  # See `decoder.held_as`.


def adapter_names(policy: Policy) -> list[str]:
    return [name for name in policy.tensors if ".lora_" in name]


def base_names(policy: Policy) -> list[str]:
    return [name for name in policy.tensors if ".lora_" not in name]


def is_transposed(name: str) -> bool:
    """Whether it is a projection's matrix, which is stored [out, in] but held [in, out]."""
    return ("_proj." in name or ".in_proj_" in name) and name.endswith(".weight")


def _sharding(policy: Policy, name: str) -> NamedSharding:
    return sharding_for(policy.settings.mesh, *policy.tensors[name])


def check_base_tensors(policy: Policy, stored: TensorFolder) -> None:
    """Refuses missing, unused or misshapen tensors, since config.json describes another model."""
    expected = {
        part: policy.tensors[name].shape[len(index) :]
        for name in base_names(policy)
        for part, index in _stored_parts(name, policy.tensors[name].shape)
    }
    unused = {name for name in stored.shapes if not name.endswith("inv_freq")} - set(expected)
    missing = set(expected) - set(stored.shapes)
    # Some tied checkpoints store the shared matrix twice.
    if not missing and HEAD in unused and np.array_equal(stored.read(HEAD), stored.read(EMBEDDING)):
        unused.remove(HEAD)
    for problem, names in (("lacks", missing), ("has no use for", unused)):
        if names:
            raise UserError(
                f"The model in {stored.folder} {problem} {len(names)} tensor(s), given its "
                f"config.json: {', '.join(sorted(names)[:5])}."
            )
    for name, held in expected.items():
        shape = held[::-1] if is_transposed(name) else held
        if stored.shapes[name] != shape:
            raise UserError(
                f"{name} in {stored.folder} has shape {stored.shapes[name]}, but config.json "
                f"implies {shape}."
            )


def specs_of(policy: Policy, names: Iterable[str], dtype: Any) -> dict[str, Any]:
    return {
        n: jax.ShapeDtypeStruct(policy.tensors[n].shape, dtype, sharding=_sharding(policy, n))
        for n in names
    }


def load_weights(policy: Policy, stored: TensorFolder, names: Iterable[str], dtype: Any) -> Weights:
    return load_like(specs_of(policy, names, dtype), stored)


def load_like(like: Mapping[str, Any], stored: TensorFolder) -> Weights:
    """Loads tensors as `like` describes them. Each host reads only its own shards from the file."""

    def read(dtype: Any, name: str, index: Any) -> np.ndarray:
        part = stored.read(name, index[::-1]).T if is_transposed(name) else stored.read(name, index)
        return np.ascontiguousarray(part).astype(dtype, copy=False)

    def shard(name: str, shape: tuple[int, ...], dtype: Any, index: Any) -> np.ndarray:
        if names := _unstacked(name, shape):
            return np.stack([shard(each, shape[1:], dtype, index[1:]) for each in names[index[0]]])
        return read(dtype, name, index)

    return {
        name: jax.make_array_from_callback(
            each.shape, each.sharding, functools.partial(shard, name, each.shape, each.dtype)
        )
        for name, each in tracked(like.items(), "Loading weights", "tensor")
    }


def _unstacked(name: str, shape: tuple[int, ...]) -> list[str]:
    """The names along the first axis of a stack of layers or of experts. Another has none."""
    mark = _STACK.search(name)
    if not mark:
        return []
    first = int(mark[1] or 0)
    period = int(mark[2] or 1)
    return [name.replace(mark[0], f".{first + at * period}.", 1) for at in range(shape[0])]


def _stored_parts(name: str, shape: tuple[int, ...]) -> list[tuple[str, tuple[int, ...]]]:
    """The stored tensors that make up one in memory, each with its index there."""
    return [
        (part, (at, *index))
        for at, each in enumerate(_unstacked(name, shape))
        for part, index in _stored_parts(each, shape[1:])
    ] or [(name, ())]


def stored_form(weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """One layer's tensor at a time, by name. Of several hosts, each gets its share of them."""
    parts = sorted(
        (stored, name, index)
        for name, tensor in weights.items()
        for stored, index in _stored_parts(name, tensor.shape)
    )

    # In the order of names, a layer's three projections and their adapters take turns.
    @functools.lru_cache(maxsize=9)
    def experts_of(name: str, *layer: int) -> np.ndarray:
        return np.asarray(replicated(weights[name], *layer))

    for number, (stored, name, index) in enumerate(tracked(parts, "Saving weights", "tensor")):
        if ".experts." in name:
            whole: Any = experts_of(name, *index[:-1])[index[-1]]
        else:
            whole = replicated(weights[name], *index)
        if number % jax.process_count() == jax.process_index():
            yield stored, np.asarray(whole).T if is_transposed(name) else np.asarray(whole)


def new_adapter(policy: Policy, seed: int) -> Weights:
    """An adapter that changes nothing yet: A is uniform within 1/sqrt(inputs), and B is zero."""

    def new(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if names := _unstacked(name, shape):
            return np.stack([new(each, shape[1:]) for each in names])
        bound = shape[0] ** -0.5 if ".lora_A." in name else 0.0
        values = np.random.default_rng([seed, zlib.crc32(name.encode())]).uniform(0, 2, shape)
        return (values * bound - bound).astype(np.float32)

    return {
        n: place(new(n, policy.tensors[n].shape), _sharding(policy, n))
        for n in adapter_names(policy)
    }


def random_base(policy: Policy, seed: int, dtype: Any) -> Weights:
    """Weights of the right shape and scale, made on the devices, for measuring speed."""

    @functools.cache
    def maker(shape: tuple[int, ...], sharding: NamedSharding, is_scale: bool) -> Any:
        def make(number: jax.Array) -> jax.Array:
            if is_scale:
                return jnp.ones(shape, dtype)
            key = jax.random.fold_in(jax.random.key(seed), number)
            return jax.random.uniform(key, shape, dtype, -1, 1) / math.sqrt(min(shape[-2:]))

        return jax.jit(make, out_shardings=sharding)

    return {
        name: maker(policy.tensors[name].shape, _sharding(policy, name), "norm" in name)(number)
        for number, name in enumerate(base_names(policy))
    }


def hash_in_memory(weights: Weights) -> str:
    """The hash of the arrays as this host's devices hold them, read one shard at a time."""
    digest = hashlib.sha256()
    for name in tracked(sorted(weights), "Hashing weights", "tensor"):
        digest.update(name.encode())
        for shard in (each for each in weights[name].addressable_shards if not each.replica_id):
            digest.update(np.array(shard.data, order="C").reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
