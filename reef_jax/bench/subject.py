"""The model and the prompts that a benchmark times: a real model, or a shape with no download."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from reef_jax.assembly import models
from reef_jax.core.config import with_overrides
from reef_jax.core.config_checks import check_training_config
from reef_jax.core.records import Prompt, Task
from reef_jax.model.known_shapes import known_shape
from reef_jax.model.policy import Weights
from reef_jax.model.runtime import prepare_runtime
from reef_jax.model.weights import random_base
from reef_jax.sampling.sampler import Sampler
from reef_jax.tasks.sources import Source, read_tasks


class Subject(NamedTuple):
    config: ConfigDict  # Every reply has the full length, and is trained on.
    sampler: Sampler
    prompts: Sequence[Prompt]
    is_random: bool

    def described(self) -> dict[str, Any]:
        config = self.config
        return {
            "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
            "model": config.model.name,
            "random_weights": self.is_random,
            "dtype": self.sampler.policy.settings.dtype.name,
            "lora_rank": config.model.lora_rank,
            "replies": config.rollout.prompts * config.rollout.group_size,
            "prompt_tokens": float(np.mean([len(prompt.ids) for prompt in self.prompts])),
        }


def open_subject(
    config: ConfigDict, *, tasks: str | None, prompt_tokens: int, random_weights: bool
) -> tuple[Subject, Weights]:
    """The base weights come apart, so that training can let go of them."""
    prepare_runtime()
    full_length = {
        "sampling.min_new_tokens": config.sampling.max_new_tokens,
        "sampling.stop": (),
        "rollout.mask_truncated": False,
    }
    config = with_overrides(config, full_length)
    check_training_config(config)
    lora, count = models.configured_lora(config), config.rollout.prompts
    if random_weights:
        architecture = known_shape(config.model.name)
        policy = models.make_policy(config, architecture, architecture.vocabulary, lora)
        sampler = Sampler(policy, (0,), str, config.sampling.slots)
        base = random_base(policy, config.seed, models.base_dtype(policy))
    else:
        model = models.open_model(config, lora)
        sampler, base = model.sampler, model.load_base(models.base_dtype(model.policy))
    if tasks:
        prompts = model.prompts(read_tasks(Source(tasks), count))
    else:
        prompts = random_prompts(count, prompt_tokens, sampler.policy.usable_ids)
    return Subject(config, sampler, prompts, random_weights), base


def random_prompts(count: int, length: int, vocabulary: int) -> list[Prompt]:
    rows = np.random.default_rng(0).integers(vocabulary, size=(count, length)).tolist()
    return [Prompt(Task(str(row), origin="A random prompt"), tuple(row)) for row in rows]
