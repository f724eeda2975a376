"""The modules of one layer, and the settings that all of them are computed with.

Modules are named as in Hugging Face checkpoints, so a parameter's path is its stored name.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Array, Float

from reef_jax.core.releases import Lora
from reef_jax.model import experts
from reef_jax.model.architecture import Architecture
from reef_jax.model.attention import Attend, Window
from reef_jax.model.cpu import project, project_few, project_onto_rows
from reef_jax.model.delta_rule import Projected, Recur
from reef_jax.model.rotary import Rotation, rotate
from reef_jax.model.sharding import Axes, constrain

Hidden = Float[Array, "batch time width"]

STACKED = "all"  # In a stacked tensor's name, in place of the layer's or the expert's number.
KEPT = "kept"  # The name of the activations that rematerialisation keeps.
ATTENTION = "attention"  # In `model.remat_keeps`, it names what a kernel's backward pass reads.
# The projections that read one input, by the name of the one matrix that may stand for them.
JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# A DeltaNet's projections are adapted, or kept, along with those of attention that do their work.
NAMED_BY = {
    "in_proj_qkv": ("q_proj", "k_proj", "v_proj"),
    "in_proj_z": ("q_proj",),
    "out_proj": ("o_proj",),
}
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"silu": nn.silu, "gelu_pytorch_tanh": nn.gelu}


class TensorSpec(NamedTuple):
    """A weight's shape in memory, and the logical axes by which it is sharded."""

    shape: tuple[int, ...]
    axes: Axes


class Reach(NamedTuple):
    """How one layer sees positions. It is data, so all of a model's layers share one program."""

    rotation: Rotation
    window: Window


@dataclass(frozen=True)
class DecoderSettings:
    """An architecture and how it is computed. It keys compiled programs."""

    architecture: Architecture
    mesh: Mesh
    dtype: Any = jnp.float32  # Of the computation; weights may be held wider.
    lora: Lora | None = None
    remat: bool = False
    scan: bool = False  # The layers' weights and caches are stacked, and one layer is compiled.
    joins: bool = False  # The weights hold the matrices of `JOINED`, in place of their members.
    transposes: bool = False  # The weights hold each projection as [outputs, inputs].
    # The kernels. Each "xla" is the reference for its alternatives.
    attention: str = "xla"  # Over packed rows. Or splash, or cudnn.
    decode_attention: str = "xla"  # Over the cache. Or pallas, or cudnn.
    experts: str = "xla"  # Or ragged_dot, or mosaic.
    cuda_graphs: bool = False
    triton_gemm: bool = False
    # For a few tokens at a time: activations move to the weights' shards, which are never gathered.
    stationary: bool = False
    is_base_narrow: bool = False  # A frozen base stays in bfloat16, whatever `dtype` is.
    remat_keeps: tuple[str, ...] = ()  # Projections, or attention, whose outputs are kept.
    replays_experts: bool = True  # The sampler records its choice of experts, for the update.

    @property
    def frozen_dtype(self) -> Any:
        return jnp.dtype(jnp.bfloat16) if self.is_base_narrow else self.dtype

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    def keeps(self, projection: str | None) -> bool:
        names = NAMED_BY.get(projection or "", [projection])
        return not self.remat or any(name in self.remat_keeps for name in names)

    def lay_out(self, x: Array, features: str | None) -> Array:
        """Constrains an activation of shape [batch, time, features]."""
        if self.stationary:
            return constrain(x, self.mesh, "replicas", None, features)
        return constrain(x, self.mesh, "batch", None, None if features == "width" else features)


class Part(nn.Module):
    """A module of the decoder."""

    settings: DecoderSettings

    def tensor(self, name: str, shape: tuple[int, ...], axes: Axes) -> Array:
        """Declares a parameter. Its values always come from `model.weights`, never from `init`."""
        declare = nn.with_logical_partitioning(nn.initializers.zeros, axes)
        held = self.param(name, declare, shape)
        dtype = self.settings.dtype
        return narrowed(held, dtype) if len(shape) > 1 else jnp.asarray(held, dtype)


def narrowed(tensor: Any, dtype: Any) -> Array:
    """The tensor in `dtype` if that is narrower. Products take narrow matrices as they are."""
    return tensor.astype(dtype) if tensor.dtype.itemsize > jnp.dtype(dtype).itemsize else tensor


class Linear(Part):
    """A projection, with its LoRA adapter if it has one."""

    features: int
    axes: tuple[str | None, str | None]
    bias: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        pin = self.settings.lay_out if self.settings.stationary else lambda x, features: x
        if self.settings.transposes:
            weight = self.tensor("weight", (self.features, x.shape[-1]), self.axes[::-1])
            y = pin(project_few(pin(x, self.axes[0]), weight), self.axes[1])
        else:
            weight = self.tensor("weight", (x.shape[-1], self.features), self.axes)
            y = pin(project(pin(x, self.axes[0]), weight), self.axes[1])
        if self.bias:
            y += self.tensor("bias", (self.features,), self.axes[1:])
        lora = self.settings.lora
        members = JOINED.get(self.name or "", [self.name])
        names = [NAMED_BY.get(member or "", [member]) for member in members]
        if lora and (rank := lora.rank * sum(bool({*own} & {*lora.targets}) for own in names)):
            low_rank = Linear(self.settings, rank, (self.axes[0], None), name="lora_A")(x)
            up = Linear(self.settings, self.features, (None, self.axes[1]), name="lora_B")
            y += up(low_rank * (lora.alpha / lora.rank))
        return checkpoint_name(y, KEPT) if self.settings.keeps(self.name) else y


def projections(
    settings: DecoderSettings, joined: str, x: Hidden, sizes: Sequence[int], axis: str, bias: bool
) -> list[Array]:
    """The outputs of the members of `JOINED[joined]`, whether they are held joined or apart."""
    if not settings.joins:
        members = zip(JOINED[joined], sizes, strict=True)
        return [Linear(settings, size, ("width", axis), bias, name=n)(x) for n, size in members]
    y = Linear(settings, sum(sizes), ("width", axis), bias, name=joined)(x)
    count = settings.mesh.shape["tensor"]
    edges = [total // count for total in itertools.accumulate(sizes[:-1])]
    parts = jnp.split(y.reshape(*y.shape[:-1], count, -1), edges, axis=-1)
    return [part.reshape(*y.shape[:-1], -1) for part in parts]


def join_features(mesh: Mesh, parts: Sequence[Array]) -> Array:
    """Joins along the last axis shard by shard, so that each device keeps its own features."""
    leading = parts[0].shape[:-1]
    by_shard = [part.reshape(*leading, mesh.shape["tensor"], -1) for part in parts]
    return jnp.concatenate(by_shard, axis=-1).reshape(*leading, -1)


class RMSNorm(Part):
    """Root-mean-square normalisation, rounded as the family's reference rounds it."""

    is_plain: bool = False  # It is Llama's, whatever the family.

    @nn.compact
    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        shape = self.settings.architecture
        wide = x.astype(jnp.float32)
        power = jnp.mean(wide * wide, axis=-1, keepdims=True)
        normed = wide * jax.lax.rsqrt(power + shape.norm_epsilon)
        weight = self.tensor("weight", x.shape[-1:], (None,))
        if self.is_plain or not shape.family.scales_norms_in_float32:
            return normed.astype(x.dtype) * weight
        return (normed * (weight.astype(jnp.float32) + shape.family.norm_offset)).astype(x.dtype)


class SelfAttention(Part):
    """The projections, norms and rotation around the attention that it is given."""

    @nn.compact
    def __call__(self, x: Hidden, reach: Reach, attend: Attend, cache: Any) -> tuple[Hidden, Any]:
        settings = self.settings
        shape = settings.architecture

        def in_heads(name: str, y: Array, norm: str) -> Array:
            if norm == "all heads":
                y = RMSNorm(settings, name=f"{name}_norm")(y)
            y = y.reshape(*x.shape[:2], -1, shape.head_size)
            y = constrain(y, settings.mesh, "batch", None, "heads", None)
            return RMSNorm(settings, name=f"{name}_norm")(y) if norm == "each head" else y

        sizes = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        if shape.family.gates_attention:
            sizes[0] *= 2
        queries, keys, values = projections(settings, "qkv_proj", x, sizes, "heads", shape.qkv_bias)
        if shape.family.gates_attention:
            queries, gates = jnp.split(queries.reshape(*x.shape[:2], shape.heads, -1), 2, axis=-1)
        queries = in_heads("q", queries, shape.family.qk_norm)
        keys = in_heads("k", keys, shape.family.qk_norm)
        values = in_heads("v", values, "")
        queries = rotate(queries, reach.rotation)
        keys = rotate(keys, reach.rotation)
        if shape.query_scale != 1:
            queries *= shape.query_scale
        with jax.named_scope("attention"):
            mixed, cache = attend(queries, keys, values, cache, reach.window)
        if shape.family.gates_attention:
            mixed *= nn.sigmoid(gates)
        merge = Linear(settings, shape.width, ("heads", "width"), shape.output_bias, name="o_proj")
        return merge(mixed.reshape(*x.shape[:2], -1)), cache


class DeltaNet(Part):
    """The projections, gates and norm around the recurrence that it is given."""

    @nn.compact
    def __call__(self, x: Hidden, recur: Recur, cache: Any) -> tuple[Hidden, Any]:
        settings = self.settings
        sizes = settings.architecture.recurrence
        assert sizes
        keys = sizes.key_heads * sizes.key_size
        values = sizes.value_heads * sizes.value_size
        channels = 2 * keys + values

        def projected(name: str, features: int) -> Array:
            return Linear(settings, features, ("width", "heads"), name=f"in_proj_{name}")(x)

        def by_key_head(y: Array) -> Array:
            parts = jnp.split(y, [keys, 2 * keys], axis=-1)
            return jnp.concatenate(
                [p.reshape(*y.shape[:-1], sizes.key_heads, -1) for p in parts], -1
            )

        def for_each_head(name: str) -> Array:
            return self.tensor(name, (sizes.value_heads,), (None,)).astype(jnp.float32)

        step = projected("a", sizes.value_heads).astype(jnp.float32) + for_each_head("dt_bias")
        own = Projected(
            by_key_head(projected("qkv", channels)),
            log_alpha=-jnp.exp(for_each_head("A_log")) * nn.softplus(step),
            beta=nn.sigmoid(projected("b", sizes.value_heads).astype(jnp.float32)),
        )
        spec = TensorSpec((channels, 1, sizes.taps), (None, None, None))
        taps = Tensors(settings, {"weight": spec}, name="conv1d")()["weight"]
        with jax.named_scope("recurrence"):
            mixed, cache = recur(own, by_key_head(taps[:, 0].T), cache)
        normed = RMSNorm(settings, is_plain=True, name="norm")(mixed.astype(x.dtype))
        gated = normed.reshape(*x.shape[:2], -1) * nn.silu(
            projected("z", values).astype(jnp.float32)
        )
        merge = Linear(settings, settings.architecture.width, ("heads", "width"), name="out_proj")
        return merge(gated.astype(x.dtype)), cache


class MLP(Part):
    """A gated feed-forward network."""

    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        settings = self.settings
        shape = settings.architecture
        sizes = shape.mlp_width, shape.mlp_width
        gate, up = projections(settings, "gate_up_proj", x, sizes, "mlp", shape.mlp_bias)
        down = Linear(settings, shape.width, ("mlp", "width"), shape.mlp_bias, name="down_proj")
        return down(settings.lay_out(ACTIVATIONS[shape.family.activation](gate) * up, "mlp"))


class Tensors(Part):
    """Declares weights by their dotted paths, for a computation that takes them all at once."""

    specs: Mapping[str, TensorSpec]

    @nn.compact
    def __call__(self) -> dict[str, Array]:
        found = {n: self.tensor(n, *spec) for n, spec in self.specs.items() if "." not in n}
        for child in dict.fromkeys(n.partition(".")[0] for n in self.specs if "." in n):
            prefix = f"{child}."
            own = {n.removeprefix(prefix): s for n, s in self.specs.items() if n.startswith(prefix)}
            found |= {prefix + n: t for n, t in Tensors(self.settings, own, name=child)().items()}
        return found


class SparseMLP(Part):
    """A router and its experts, each of which is a gated feed-forward network."""

    @nn.compact
    def __call__(self, x: Hidden, replayed: experts.Chosen | None) -> tuple[Hidden, experts.Chosen]:
        settings = self.settings
        shape = settings.architecture
        lora = settings.lora
        mixture = shape.experts
        assert mixture
        inward = (shape.width, mixture.width)
        sizes = {"gate_proj": inward, "up_proj": inward, "down_proj": inward[::-1]}
        # PEFT cannot load adapters of the routed experts beside a shared one, so they have none.
        for name, (inputs, outputs) in [] if mixture.has_shared else list(sizes.items()):
            if lora and name in lora.targets:  # Each expert has an adapter of its own.
                sizes[f"{name}.lora_A"] = inputs, lora.rank
                sizes[f"{name}.lora_B"] = lora.rank, outputs
        specs = {
            f"{STACKED}.{name}.weight": TensorSpec((mixture.count, *size), ("experts", None, None))
            for name, size in sizes.items()
        }

        def network(ragged: experts.Ragged, tensors: dict[str, Array], rows: Array) -> Array:
            def linear(name: str, x: Array) -> Array:
                y = ragged(x, tensors[f"{STACKED}.{name}.weight"])
                if lora and f"{name}.lora_A" in sizes:
                    low_rank = linear(f"{name}.lora_A", x) * (lora.alpha / lora.rank)
                    y += linear(f"{name}.lora_B", low_rank)
                return y

            gate = ACTIVATIONS[shape.family.activation](linear("gate_proj", rows))
            return linear("down_proj", gate * linear("up_proj", rows))

        router = {"weight": TensorSpec((mixture.count, shape.width), (None, None))}
        table = Tensors(settings, router, name="gate")()["weight"]
        routing = experts.route(project_onto_rows(x, table, settings.platform), mixture, replayed)
        tensors = Tensors(settings, specs, name="experts")()
        with jax.named_scope("experts"):
            mixed = experts.mix(
                settings.mesh,
                network,
                tensors,
                x,
                routing,
                is_stationary=settings.stationary,
                kernel=settings.experts,
            )
        if mixture.has_shared:
            spec = {"weight": TensorSpec((1, shape.width), (None, None))}
            row = Tensors(settings, spec, name="shared_expert_gate")()["weight"]
            share = nn.sigmoid(jnp.sum(x.astype(jnp.float32) * row, axis=-1, keepdims=True))
            mixed += share.astype(x.dtype) * MLP(settings, name="shared_expert")(x)
        return settings.lay_out(mixed, "width"), routing[1]


class Layer(Part):
    """Attention or a DeltaNet, and then an MLP, each in a residual branch."""

    is_sparse: bool
    is_recurrent: bool

    @nn.compact
    def __call__(
        self, x: Hidden, reach: Reach, mixer: Any, cache: Any, replayed: experts.Chosen | None
    ) -> tuple[Hidden, Any, experts.Chosen | None]:
        settings = self.settings
        norms = settings.architecture.family.norms

        def normed(name: str, x: Hidden) -> Hidden:
            return RMSNorm(settings, name=name)(x) if name else x

        x = settings.lay_out(x, "width")
        inputs = normed(norms.before_attention, x)
        if self.is_recurrent:
            mixed, cache = DeltaNet(settings, name="linear_attn")(inputs, mixer, cache)
        else:
            mixed, cache = SelfAttention(settings, name="self_attn")(inputs, reach, mixer, cache)
        x += normed(norms.after_attention, mixed)
        chosen = None
        if self.is_sparse:
            output, chosen = SparseMLP(settings, name="mlp")(normed(norms.before_mlp, x), replayed)
        else:
            output = MLP(settings, name="mlp")(normed(norms.before_mlp, x))
        return x + normed(norms.after_mlp, output), cache, chosen
