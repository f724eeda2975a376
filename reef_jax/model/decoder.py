"""The one forward pass, and the policy: that pass as pure functions of a dictionary of weights.

Modules are named as in Hugging Face checkpoints, so a parameter's path is its stored name.
Attention is an argument, which is all that differs between prefill, decoding and training.

Weights are always an argument, so new ones never recompile. An adapter is more entries in the same
dictionary, and the reference model is the same base weights read without it.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from reef_jax.core.releases import Lora
from reef_jax.model import cpu
from reef_jax.model.architecture import Architecture
from reef_jax.model.attention import MASKED, Attend, Stacked
from reef_jax.model.cpu import project, project_onto_rows
from reef_jax.model.sharding import Axes, constrain

Rotation = tuple[Float[Array, "batch time 1 half"], Float[Array, "batch time 1 half"]]


def frequencies(architecture: Architecture) -> np.ndarray:
    size = architecture.head_size
    plain = architecture.rope_base ** (-np.arange(0, size, 2) / size)
    scaling = architecture.rope_scaling
    if scaling is None:
        return plain
    # Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
    turns = scaling.original_context * plain / (2 * np.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0.0, 1.0])
    return kept * plain + (1 - kept) * plain / scaling.factor


def rotation_at(positions: Int[Array, "batch time"], architecture: Architecture) -> Rotation:
    angles = positions[..., None, None] * frequencies(architecture).astype(np.float32)
    return cpu.cos_and_sin(angles)


def rotate(
    x: Float[Array, "batch time heads size"], rotation: Rotation
) -> Float[Array, "batch time heads size"]:
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)


Hidden = Float[Array, "batch time width"]

ALL_LAYERS = "all"  # In a stacked tensor's name, in place of the layer's number.
PROJECTED = "projected"


@dataclass(frozen=True)
class DecoderSettings:
    architecture: Architecture
    mesh: Mesh
    dtype: Any = jnp.float32  # Of the computation; weights may be held wider.
    lora: Lora | None = None
    remat: bool = False
    scan: bool = False  # The layers' weights and caches are stacked, and one layer is compiled.
    attention: str = "xla"  # Or splash, or cudnn.
    # For a few tokens at a time: activations move to the weights' shards, which are never gathered.
    stationary: bool = False

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    def lay_out(self, x: Array, features: str | None) -> Array:
        """Constrains an activation of shape [batch, time, features]."""
        if self.stationary:
            return constrain(x, self.mesh, "replicas", None, features)
        return constrain(x, self.mesh, "batch", None, None if features == "width" else features)


class Part(nn.Module):
    settings: DecoderSettings

    def tensor(self, name: str, shape: tuple[int, ...], axes: Axes) -> Array:
        """Declares a parameter. Its values always come from `model.weights`, never from `init`."""
        declare = nn.with_logical_partitioning(nn.initializers.zeros, axes)
        return jnp.asarray(self.param(name, declare, shape), self.settings.dtype)


class Linear(Part):
    features: int
    axes: tuple[str | None, str | None]
    bias: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        pin = self.settings.lay_out if self.settings.stationary else lambda x, features: x
        weight = self.tensor("weight", (x.shape[-1], self.features), self.axes)
        y = pin(project(pin(x, self.axes[0]), weight), self.axes[1])
        if self.bias:
            y += self.tensor("bias", (self.features,), self.axes[1:])
        lora = self.settings.lora
        if lora and self.name in lora.targets:
            low_rank = Linear(self.settings, lora.rank, (self.axes[0], None), name="lora_A")(x)
            up = Linear(self.settings, self.features, (None, self.axes[1]), name="lora_B")
            y += up(low_rank * (lora.alpha / lora.rank))
        return checkpoint_name(y, PROJECTED)


class RMSNorm(Part):
    @nn.compact
    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        power = jnp.mean(wide * wide, axis=-1, keepdims=True)
        normed = wide * jax.lax.rsqrt(power + self.settings.architecture.norm_epsilon)
        return normed.astype(x.dtype) * self.tensor("weight", x.shape[-1:], (None,))


class SelfAttention(Part):
    @nn.compact
    def __call__(
        self, x: Hidden, rotation: Rotation, attend: Attend, cache: Any
    ) -> tuple[Hidden, Any]:
        settings, shape = self.settings, self.settings.architecture

        def heads_of(name: str, heads: int) -> Array:
            size = heads * shape.head_size
            flat = Linear(settings, size, ("width", "heads"), shape.qkv_bias, name=name)(x)
            split = flat.reshape(*x.shape[:2], heads, shape.head_size)
            return constrain(split, settings.mesh, "batch", None, "heads", None)

        queries = heads_of("q_proj", shape.heads)
        keys = heads_of("k_proj", shape.kv_heads)
        values = heads_of("v_proj", shape.kv_heads)
        if shape.qk_norm:
            queries = RMSNorm(settings, name="q_norm")(queries)
            keys = RMSNorm(settings, name="k_norm")(keys)
        queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        mixed, cache = attend(queries, keys, values, cache)
        merge = Linear(settings, shape.width, ("heads", "width"), shape.output_bias, name="o_proj")
        return merge(mixed.reshape(*x.shape[:2], -1)), cache


class MLP(Part):
    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        settings, shape = self.settings, self.settings.architecture
        gate, up = (
            Linear(settings, shape.mlp_width, ("width", "mlp"), shape.mlp_bias, name=name)(x)
            for name in ("gate_proj", "up_proj")
        )
        down = Linear(settings, shape.width, ("mlp", "width"), shape.mlp_bias, name="down_proj")
        return down(settings.lay_out(nn.silu(gate) * up, "mlp"))


class Layer(Part):
    @nn.compact
    def __call__(
        self, x: Hidden, rotation: Rotation, attend: Attend, cache: Any
    ) -> tuple[Hidden, Any]:
        settings = self.settings
        x = settings.lay_out(x, "width")
        normed = RMSNorm(settings, name="input_layernorm")(x)
        mixed, cache = SelfAttention(settings, name="self_attn")(normed, rotation, attend, cache)
        x += mixed
        normed = RMSNorm(settings, name="post_attention_layernorm")(x)
        return x + MLP(settings, name="mlp")(normed), cache


class Layers(Part):
    @nn.compact
    def __call__(
        self, x: Hidden, rotation: Rotation, attend: Attend, cache: Sequence[Any] | None
    ) -> tuple[Hidden, list[Any]]:
        if self.settings.scan and not self.is_initializing():
            return _scan_layers(
                self.settings,
                self.get_variable("params", ALL_LAYERS),
                x,
                rotation,
                attend,
                cache and cache[0],
            )
        updated = []
        for index, entry in enumerate(cache or [None] * self.settings.architecture.layers):
            if self.is_initializing():
                x, entry = Layer(self.settings, name=str(index))(x, rotation, attend, entry)
            else:
                params: Any = self.get_variable("params", str(index))
                x, entry = _apply_layer(self.settings, params, x, rotation, attend, entry)
            updated.append(entry)
        return x, updated


def _scan_layers(
    settings: DecoderSettings,
    params: Any,
    x: Hidden,
    rotation: Rotation,
    attend: Attend,
    cache: Any,
) -> tuple[Hidden, list[Any]]:
    """A cache is carried whole and written in place: slicing a layer out of it would copy that."""

    def one(carried: tuple[Hidden, Any], layer: tuple[Any, Array]) -> tuple[Any, Any]:
        (x, cache), (params, index) = carried, layer
        x, entry = _apply_layer(
            settings, params, x, rotation, attend, cache and Stacked(cache, index)
        )
        return ((x, entry), None) if cache else ((x, None), entry)

    layers = params, jnp.arange(settings.architecture.layers)
    (x, cache), computed = jax.lax.scan(one, (settings.lay_out(x, "width"), cache), layers)
    return x, [cache or computed]


@jax.jit(static_argnums=0)
def _apply_layer(settings: DecoderSettings, params: Any, *inputs: Any) -> Any:
    """Under its own jit, one layer is traced and differentiated for all of them."""
    apply = Layer(settings, parent=None).apply
    if settings.remat:
        apply = jax.checkpoint(apply)
    elif settings.platform == "cpu":
        apply = cpu.saving_only(PROJECTED, apply)
    return apply({"params": params}, *inputs)


class TokenTable(Part):
    @nn.compact
    def __call__(self) -> Float[Array, "vocabulary width"]:
        shape = self.settings.architecture
        return self.tensor("weight", (shape.vocabulary, shape.width), ("vocabulary", "width"))


class Decoder(Part):
    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "batch time"],
        positions: Int[Array, "batch time"],
        attend: Attend,
        cache: Sequence[Any] | None = None,
    ) -> tuple[Hidden, list[Any]]:
        settings = self.settings
        x = settings.lay_out(TokenTable(settings, name="embed_tokens")()[tokens], "width")
        rotation = rotation_at(positions, settings.architecture)
        x, cache = Layers(settings, name="layers")(x, rotation, attend, cache)
        return RMSNorm(settings, name="norm")(x), cache


Weights = dict[str, jax.Array]  # By Hugging Face name.

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    axes: Axes


@dataclass(frozen=True)
class Policy:
    settings: DecoderSettings
    usable_ids: int  # Output rows past the tokenizer's last id are padding, and get no probability.

    def hidden(
        self,
        weights: Weights,
        tokens: Int[Array, "batch time"],
        positions: Int[Array, "batch time"],
        attend: Attend,
        cache: Sequence[Any] | None = None,
    ) -> tuple[Hidden, list[Any]]:
        variables = {"params": traverse_util.unflatten_dict(weights, sep=".")["model"]}
        outputs: Any = Decoder(self.settings).apply(variables, tokens, positions, attend, cache)
        return outputs

    def logits(self, weights: Weights, hidden: Hidden) -> Float[Array, "batch time vocabulary"]:
        """In float32, whatever the compute type."""
        head = weights[EMBEDDING if self.settings.architecture.tied else HEAD]
        settings = self.settings
        logits = project_onto_rows(
            settings.lay_out(hidden, "width"), head.astype(hidden.dtype), settings.platform
        )
        logits = settings.lay_out(logits, "vocabulary")
        if self.usable_ids < len(head):
            logits = jnp.where(jnp.arange(len(head)) < self.usable_ids, logits, MASKED)
        return constrain(logits, self.settings.mesh, "batch", None, "vocabulary")

    def without_adapter(self) -> "Policy":
        return self.changed(lora=None)

    def changed(self, **settings: Any) -> "Policy":
        return replace(self, settings=replace(self.settings, **settings))

    @functools.cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        """Every weight's shape in memory and its logical axes, as the modules declare them."""
        architecture = self.settings.architecture
        # Layers are alike, so tracing one is enough.
        one_layer = replace(self.settings, architecture=replace(architecture, layers=1))

        def declare() -> Any:
            tokens = jnp.zeros((1, 1), jnp.int32)
            attend = jax.tree_util.Partial(lambda queries, keys, values, cache: (queries, cache))
            return Decoder(one_layer).init(jax.random.key(0), tokens, tokens, attend)["params"]

        boxes: dict[str, nn.Partitioned] = traverse_util.flatten_dict(
            {"model": jax.eval_shape(declare)}, sep="."
        )
        specs = {}
        for layer in [ALL_LAYERS] if self.settings.scan else range(architecture.layers):
            for name, box in boxes.items():
                stack = int(self.settings.scan and ".0." in name)
                shape, axes = (
                    (architecture.layers,) * stack + box.value.shape,
                    (None,) * stack + box.names,
                )
                specs[name.replace(".0.", f".{layer}.")] = TensorSpec(shape, axes)
        return specs if architecture.tied else {**specs, HEAD: specs[EMBEDDING]}


class Costs(NamedTuple):
    """The arithmetic of the weight matrices. That of attention itself is left out."""

    layers: int  # Parameters that every token meets.
    head: int  # Those that only a scored or sampled token meets.
    bytes: int  # Read to decode one token.
    training_passes: int  # Forward, backward to the inputs, and without LoRA to the weights too.

    def forward_flops(self, prompt_tokens: int, reply_tokens: int) -> int:
        return 2 * (self.layers * (prompt_tokens + reply_tokens) + self.head * reply_tokens)


@functools.cache
def costs_of(policy: Policy) -> Costs:
    sizes = {name: math.prod(spec.shape) for name, spec in policy.tensors.items()}
    layers, head = sum(size for name, size in sizes.items() if ".layers." in name), sizes[EMBEDDING]
    settings = policy.settings
    return Costs(layers, head, (layers + head) * settings.dtype.itemsize, 2 if settings.lora else 3)


def in_compute_type(policy: Policy, weights: Weights) -> Weights:
    """Narrows float32 master weights once, where the decode loop would do it for every token."""
    dtype = policy.settings.dtype
    return {
        name: each if each.dtype == dtype else each.astype(dtype) for name, each in weights.items()
    }
