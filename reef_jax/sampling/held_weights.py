"""The weights that a request is sampled with, and the form in which the decoder reads them.

Decoding is bound by memory traffic and by launches, so whatever can be done to the weights is done
once for each set of them, and not for every token. They are always narrowed to the compute type.
Unrolled, they are also copied layer by layer: each leaves its stack, the projections that share an
input are joined into one matrix, and an adapter takes in its own scale. On a CPU, the
matrices are also transposed, as `cpu.project_few` wants them.
"""

import functools
import math
import weakref
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from reef_jax.model.decoder import held_as
from reef_jax.model.layers import JOINED, join_features, narrowed
from reef_jax.model.policy import Policy, Weights, in_compute_type
from reef_jax.model.sharding import constrain, sharding_for
from reef_jax.model.weights import is_transposed

LAYERS = "model.layers."
UNROLLED_SHARE = 0.25  # Of a device's memory, the most that the copy takes unless it is asked for.
SMALLEST_CPU_COPY = 64 << 20  # In bytes. A smaller model gains too little to repay the compile.


@dataclass(frozen=True, eq=False)
class HeldWeights:
    """One set of weights. The cache remembers only the label, so they can be freed."""

    weights: Weights
    label: object = field(default_factory=object)
    version: int | None = None  # In training, the updates that were applied to them.


def should_unroll(policy: Policy, device_bytes: int) -> bool:
    """Whether to decode from a copy of the layers, if there is room for one.

    Under `scan`, a GPU may copy each layer out of its stack for every token. A CPU repacks each
    matrix for every token, unless it is transposed. A base that is narrower than the computation
    is not copied there, since it was narrowed to save memory.
    """
    settings = policy.settings
    size = settings.dtype.itemsize * sum(
        math.prod(sharding_for(settings.mesh, *spec).shard_shape(spec.shape))
        for name, spec in policy.tensors.items()
        if name.startswith(LAYERS)
    )
    is_narrowed = settings.frozen_dtype != settings.dtype
    gains_on_cpu = _transposes(policy) and not is_narrowed and size >= SMALLEST_CPU_COPY
    gains = settings.platform == "gpu" or gains_on_cpu
    return gains and size <= UNROLLED_SHARE * device_bytes


def _transposes(policy: Policy) -> bool:
    return policy.settings.platform == "cpu"


@functools.cache
def unrolled(policy: Policy) -> Policy:
    """The same function as `policy`, of the unrolled weights."""
    lora = policy.settings.lora
    unscaled = lora and replace(lora, alpha=lora.rank)
    return policy.changed(scan=False, joins=True, transposes=_transposes(policy), lora=unscaled)


class _Made(NamedTuple):
    sources: list[int]  # The `id` of each tensor that it was made from.
    weights: Weights


class DecodingWeights:
    """Makes each set's weights for the decoder, and keeps them as long as the set lives."""

    def __init__(self, policy: Policy, *, unrolls: bool) -> None:
        self._policy = policy
        self._unrolls = unrolls
        self._made = weakref.WeakKeyDictionary[HeldWeights, list[_Made]]()

    def of(self, held: HeldWeights) -> Weights:
        if held not in self._made:
            # Apart, so that the adapters of one frozen base share a single copy of it.
            adapter = {name: each for name, each in held.weights.items() if ".lora_" in name}
            base = {name: each for name, each in held.weights.items() if name not in adapter}
            self._made[held] = [self._make(base), self._make(adapter)]
        base_part, adapter_part = self._made[held]
        return base_part.weights | adapter_part.weights

    def _make(self, weights: Weights) -> _Made:
        sources = list(map(id, weights.values()))
        known = (made for parts in self._made.values() for made in parts if made.sources == sources)
        if made := next(known, None):
            return made
        form = _unroll if self._unrolls else in_compute_type
        return _Made(sources, form(self._policy, _on_own_devices(self._policy, weights)))


def _on_own_devices(policy: Policy, weights: Weights) -> Weights:
    """The weights on this policy's mesh, which with `mesh.sampler_devices` is not the trainer's."""
    mesh = policy.settings.mesh
    devices = set(mesh.devices.flat)
    away = {
        name: each
        for name, each in weights.items()
        if isinstance(each, jax.Array) and each.sharding.device_set.isdisjoint(devices)
    }
    shardings = {name: sharding_for(mesh, *policy.tensors[name]) for name in away}
    return weights | jax.device_put(in_compute_type(policy, away), shardings)


def _unroll(policy: Policy, weights: Weights) -> Weights:
    others = {name: each for name, each in weights.items() if not name.startswith(LAYERS)}
    found = in_compute_type(policy, others)
    kinds = policy.settings.architecture.kinds
    for layer, kind in enumerate(kinds):
        number, place = held_as(policy.settings, layer)
        stored = f"{LAYERS}{number}."
        own = {n.removeprefix(stored): each for n, each in weights.items() if n.startswith(stored)}
        # Layers of one kind have the same tensors, so they share the first one's program.
        made = _unrolled_layer(policy, kinds.index(kind), own, place) if own else {}
        found |= {f"{LAYERS}{layer}.{name}": each for name, each in made.items()}
    return found


@jax.jit(static_argnums=(0, 1))
def _unrolled_layer(policy: Policy, like: int, tensors: Weights, place: jax.Array) -> Weights:
    """One layer's base or adapter, by the names within a layer."""
    settings = policy.settings
    prefix = f"{LAYERS}{like}."
    apart = policy.changed(scan=False).tensors
    tensors = {name: each[place] if settings.scan else each for name, each in tensors.items()}
    if lora := settings.lora:
        scale = lora.alpha / lora.rank
        tensors |= {name: each * scale for name, each in tensors.items() if ".lora_B." in name}
    for module in ("self_attn", "mlp", "mlp.shared_expert"):
        for joined, members in JOINED.items():
            paths = [f"{module}.{member}" for member in members]
            if all(f"{prefix}{path}.weight" in apart for path in paths):
                features = {path: apart[f"{prefix}{path}.weight"].shape[1] for path in paths}
                tensors = _join(policy, tensors, f"{module}.{joined}", features)
    if _transposes(policy):  # A stack of experts has a third axis, and a product of its own.
        tensors |= {n: each.T for n, each in tensors.items() if is_transposed(n) and each.ndim == 2}
    specs = unrolled(policy).tensors
    return {
        name: constrain(narrowed(each, settings.dtype), settings.mesh, *specs[prefix + name].axes)
        for name, each in tensors.items()
    }


def _join(policy: Policy, tensors: Weights, joined: str, features: dict[str, int]) -> Weights:
    """The tensors, with the projections in `features` replaced by one of the name `joined`."""
    tensors = dict(tensors)
    mesh = policy.settings.mesh

    def take(kind: str) -> dict[str, jax.Array]:
        return {p: tensors.pop(f"{p}.{kind}") for p in features if f"{p}.{kind}" in tensors}

    for kind in ("weight", "bias"):
        if parts := take(kind):
            tensors[f"{joined}.{kind}"] = join_features(mesh, list(parts.values()))
    if downs := take("lora_A.weight"):
        down = jnp.concatenate(list(downs.values()), axis=1)
        ups = take("lora_B.weight")

        def column(path: str) -> jax.Array:
            """A projection reads only its own part of the joined adapter's rank."""
            blocks = [
                up if owner == path else jnp.zeros((len(up), features[path]), up.dtype)
                for owner, up in ups.items()
            ]
            return jnp.concatenate(blocks)

        tensors[f"{joined}.lora_A.weight"] = down
        tensors[f"{joined}.lora_B.weight"] = join_features(mesh, list(map(column, features)))
    return tensors
