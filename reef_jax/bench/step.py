"""Times the training loop's own step, on replies of a fixed length with random rewards."""

import resource
import statistics
import sys
import time
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from reef_jax.assembly import models
from reef_jax.core.config import with_overrides
from reef_jax.core.config_checks import check_training_config
from reef_jax.core.records import Prompt, Task
from reef_jax.model.known_shapes import known_shape
from reef_jax.model.runtime import prepare_runtime
from reef_jax.model.weights import random_base
from reef_jax.sampling.sampler import Sampler
from reef_jax.tasks.rewards import load_reward
from reef_jax.tasks.sources import Source, read_tasks
from reef_jax.weight_loop.grpo import Grpo
from reef_jax.weight_loop.loop import take_step
from reef_jax.weight_loop.rollouts import Rollouts


def measure(
    config: ConfigDict, *, steps: int, tasks: str | None, prompt_tokens: int, random_weights: bool
) -> dict[str, Any]:
    """Medians over `steps` steps on the same prompts, after one step that compiles."""
    prepare_runtime()
    full_length = {
        "sampling.min_new_tokens": config.sampling.max_new_tokens,
        "sampling.stop": (),
        "rollout.mask_truncated": False,
    }
    config = with_overrides(config, full_length)
    check_training_config(config)
    started = time.perf_counter()
    lora = models.configured_lora(config)
    if random_weights:
        architecture = known_shape(config.model.name)
        policy = models.make_policy(config, architecture, architecture.vocabulary, lora)
        sampler = Sampler(policy, (0,), str, config.sampling.slots)
        base = random_base(policy, config.seed, models.base_dtype(policy))
    else:
        model = models.open_model(config, lora)
        policy, sampler = model.policy, model.sampler
        base = model.load_base(models.base_dtype(policy))
    if tasks:
        prompts = model.prompts(read_tasks(Source(tasks), config.rollout.prompts))
    else:
        prompts = _random_prompts(config.rollout.prompts, prompt_tokens, policy.usable_ids)
    recipe = Grpo(config, prompts, Rollouts(sampler, load_reward("random")))
    learner, params = models.make_learner(config, policy, base)
    state, cursor, history = learner.init(params), 0, []
    del base, params
    loaded = time.perf_counter()
    for _ in range(1 + steps):
        state, gathered, metrics = take_step(recipe, learner, state, cursor)
        cursor = gathered.cursor
        history.append(metrics)

    def median(name: str) -> float:
        return statistics.median(metrics[name] for metrics in history[1:])

    return {
        "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "model": config.model.name,
        "random_weights": random_weights,
        "dtype": policy.settings.dtype.name,
        "lora_rank": config.model.lora_rank,
        "replies": config.rollout.prompts * config.rollout.group_size,
        "prompt_tokens": statistics.fmean(len(prompt.ids) for prompt in prompts),
        "new_tokens": median("length/mean"),
        "load_seconds": loaded - started,
        "first_step_seconds": history[0]["time/step"],
        "step_seconds": median("time/step"),
        "sample_seconds": median("time/sample"),
        "update_seconds": median("time/update"),
        "sampled_tokens_per_s": median("speed/sampled_tokens_per_s"),
        "tokens_per_s": median("speed/tokens_per_s"),
        "logp_gap": median("logp_gap/mean"),
        "peak_memory_gb": _peak_memory() / 1e9,
        "each_step_seconds": [round(metrics["time/step"], 3) for metrics in history[1:]],
    }


def _random_prompts(count: int, length: int, vocabulary: int) -> list[Prompt]:
    rows = np.random.default_rng(0).integers(vocabulary, size=(count, length)).tolist()
    return [Prompt(Task(str(row), origin="A random prompt"), tuple(row)) for row in rows]


def _peak_memory() -> int:
    """Of the first accelerator, or of this process on a CPU."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
