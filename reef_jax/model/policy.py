"""The policy: the decoder as pure functions of a dictionary of weights.

Weights are always an argument, so new ones never recompile. An adapter is more entries in the same
dictionary, and the reference model is the same base weights read without it.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float, Int

from reef_jax.model.architecture import LayerKind
from reef_jax.model.attention import MASKED, Attend
from reef_jax.model.cpu import project_onto_rows
from reef_jax.model.decoder import Choices, Decoder, Forward, held_as
from reef_jax.model.delta_rule import Recur
from reef_jax.model.image_inputs import FeatureSource, Images, Stretch, images_for
from reef_jax.model.layers import DecoderSettings, Hidden, TensorSpec, narrowed
from reef_jax.model.sharding import constrain

Weights = dict[str, jax.Array]  # By Hugging Face name.

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Policy:
    """A language model without its weights. It keys compiled programs."""

    settings: DecoderSettings
    usable_ids: int  # Output rows past the tokenizer's last id are padding, and get no probability.
    images: FeatureSource | None = None  # None in a model that reads only text.

    def forward(
        self,
        weights: Weights,
        tokens: Int[Array, "batch time"],
        positions: Int[Array, "batch time"],
        attend: Attend,
        cache: Sequence[Any] | None = None,
        *,
        recur: Recur | None = None,
        images: Images | None = None,
        replayed: Choices | None = None,
    ) -> Forward:
        variables = {"params": traverse_util.unflatten_dict(weights, sep=".")["model"]}
        decoder = Decoder(self.settings)
        mixers = attend, recur
        outputs: Any = decoder.apply(variables, tokens, positions, mixers, cache, images, replayed)
        return outputs

    def images_in(self, positions: np.ndarray, stretches: Iterable[Stretch]) -> Images:
        """What `forward` needs for the pictures in these stretches. It runs on the host."""
        settings = self.settings
        return images_for(self.images, settings.architecture, settings.dtype, positions, stretches)

    @jax.named_scope("logits")
    def logits(self, weights: Weights, hidden: Hidden) -> Float[Array, "batch time vocabulary"]:
        """The logits in float32, whatever the compute type."""
        head = weights[EMBEDDING if self.settings.architecture.tied else HEAD]
        settings = self.settings
        logits = project_onto_rows(
            settings.lay_out(hidden, "width"), narrowed(head, hidden.dtype), settings.platform
        )
        logits = settings.lay_out(logits, "vocabulary")
        if cap := settings.architecture.logit_cap:
            logits = cap * jnp.tanh(logits / cap)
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
        specs = {}
        kinds = architecture.kinds
        held = kinds[: architecture.period] if self.settings.scan else kinds
        # A layer's tensors depend only on these two, so tracing one of each is enough.
        examples = {(kind.is_sparse, kind.is_recurrent): kind for kind in kinds}
        declared = {form: _declared(self.settings, kind) for form, kind in examples.items()}
        for layer, kind in enumerate(held):
            for name, box in declared[kind.is_sparse, kind.is_recurrent].items():
                spec = TensorSpec(box.value.shape, box.names)
                if self.settings.scan and ".0." in name:
                    spec = TensorSpec((len(kinds) // len(held), *spec.shape), (None, *spec.axes))
                specs[name.replace(".0.", f".{held_as(self.settings, layer)[0]}.")] = spec
        return specs if architecture.tied else {**specs, HEAD: specs[EMBEDDING]}


@functools.lru_cache(maxsize=64)
def _declared(settings: DecoderSettings, kind: LayerKind) -> dict[str, nn.Partitioned]:
    """The tensors of a model with one layer of this kind. Cached, since tracing is slow."""
    one_layer = replace(settings.architecture, layers=1, pattern=(kind,))
    decoder = Decoder(replace(settings, architecture=one_layer, stationary=False))

    def recur(own: Any, *_: Any) -> tuple[Array, None]:
        assert one_layer.recurrence
        return jnp.zeros((*own.beta.shape, one_layer.recurrence.value_size)), None

    def declare() -> Any:
        tokens = jnp.zeros((1, 1), jnp.int32)
        attend = jax.tree_util.Partial(lambda queries, *_: (queries, None))
        return decoder.init(jax.random.key(0), tokens, tokens, (attend, recur))["params"]

    return traverse_util.flatten_dict({"model": jax.eval_shape(declare)}, sep=".")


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
    layers = sum(size for name, size in sizes.items() if ".layers." in name)
    head = sizes[EMBEDDING]
    settings = policy.settings
    idle = 0
    if mixture := settings.architecture.experts:  # A batch may read all, but a token meets few.
        in_experts = sum(size for name, size in sizes.items() if ".experts." in name)
        idle = in_experts // mixture.count * (mixture.count - mixture.chosen)
    read = (layers + head) * settings.frozen_dtype.itemsize
    return Costs(layers - idle, head, read, 2 if settings.lora else 3)


def in_compute_type(policy: Policy, weights: Weights) -> Weights:
    """Narrows float32 master weights once, where the decode loop would do it for every token."""
    return {name: narrowed(each, policy.settings.dtype) for name, each in weights.items()}
