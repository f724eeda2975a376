"""The arithmetic of a model's weight matrices. That of attention itself is left out."""

import functools
import math
from typing import NamedTuple

from reef_jax.model.policy import EMBEDDING, Policy


class Costs(NamedTuple):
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
