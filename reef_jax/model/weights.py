"""Moves weights between stored tensors and their shards on the mesh, or makes new ones."""

import functools
import hashlib
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from reef_jax.core.errors import UserError
from reef_jax.model.policy import EMBEDDING, HEAD, Policy, Weights
from reef_jax.model.sharding import sharding_for
from reef_jax.model.tensor_files import TensorFolder


def adapter_names(policy: Policy) -> list[str]:
    return [name for name in policy.tensors if ".lora_" in name]


def base_names(policy: Policy) -> list[str]:
    return [name for name in policy.tensors if ".lora_" not in name]


def _is_transposed(name: str) -> bool:
    """Projections are stored [out, in] but held [in, out], which decodes faster on a CPU."""
    return "_proj." in name and name.endswith(".weight")


def _sharding(policy: Policy, name: str) -> NamedSharding:
    return sharding_for(policy.settings.mesh, *policy.tensors[name])


def check_base_tensors(policy: Policy, stored: TensorFolder) -> None:
    """A missing, unused or misshapen tensor means that config.json describes another model."""
    expected = base_names(policy)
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
    for name in expected:
        shape = policy.tensors[name].shape[:: -1 if _is_transposed(name) else 1]
        if stored.shapes[name] != shape:
            raise UserError(
                f"{name} in {stored.folder} has shape {stored.shapes[name]}, but config.json "
                f"implies {shape}."
            )


def load_weights(policy: Policy, stored: TensorFolder, names: Iterable[str], dtype: Any) -> Weights:
    like = {
        n: jax.ShapeDtypeStruct(policy.tensors[n].shape, dtype, sharding=_sharding(policy, n))
        for n in names
    }
    return load_like(like, stored)


def load_like(like: Mapping[str, Any], stored: TensorFolder) -> Weights:
    """Reads each shard straight from the file, so no host holds the whole model."""

    def read(name: str, index: Any) -> np.ndarray:
        part = (
            stored.read(name, index[::-1]).T if _is_transposed(name) else stored.read(name, index)
        )
        return np.ascontiguousarray(part).astype(like[name].dtype, copy=False)

    return {
        name: jax.make_array_from_callback(each.shape, each.sharding, functools.partial(read, name))
        for name, each in like.items()
    }


def stored_form(weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    for name in sorted(weights):
        tensor = np.asarray(weights[name])
        yield name, tensor.T if _is_transposed(name) else tensor


def new_adapter(policy: Policy, seed: int) -> Weights:
    """A is uniform within 1/sqrt(inputs) and B is zero, so the policy starts as the base model."""
    adapter = {}
    for name in adapter_names(policy):
        shape = policy.tensors[name].shape
        bound = shape[0] ** -0.5 if ".lora_A." in name else 0.0
        values = np.random.default_rng([seed, zlib.crc32(name.encode())]).uniform(0, 2, shape)
        scaled = (values * bound - bound).astype(np.float32)
        adapter[name] = jax.device_put(scaled, _sharding(policy, name))
    return adapter


def random_base(policy: Policy, seed: int, dtype: Any) -> Weights:
    """Weights of the right shape and scale, made on the devices, for measuring speed."""

    @functools.cache
    def maker(shape: tuple[int, ...], sharding: NamedSharding) -> Any:
        def make(key: jax.Array) -> jax.Array:
            if len(shape) == 1:
                return jnp.ones(shape, dtype)
            return jax.random.uniform(key, shape, dtype, -1, 1) / math.sqrt(min(shape))

        return jax.jit(make, out_shardings=sharding)

    names = base_names(policy)
    keys = jax.random.split(jax.random.key(seed), len(names))
    return {
        name: maker(policy.tensors[name].shape, _sharding(policy, name))(key)
        for name, key in zip(names, keys, strict=True)
    }


def hash_in_memory(weights: Weights) -> str:
    """Of the arrays as the devices hold them, one at a time."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(np.array(weights[name], order="C").reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
