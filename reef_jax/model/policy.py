"""The decoder as pure functions of a flat dictionary of weights.

Weights are always an argument, so new ones never recompile. An adapter is more entries in the same
dictionary, and the reference model is the same base weights read without it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Float, Int

from reef_jax.model.attention import MASKED, Attend
from reef_jax.model.decoder import ALL_LAYERS, Decoder, DecoderSettings, Hidden
from reef_jax.model.matmul import project_onto_rows
from reef_jax.model.sharding import Axes, constrain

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

    def __reduce__(self) -> tuple:
        return Policy, (self.settings, self.usable_ids)  # Without the cached `tensors`.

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
