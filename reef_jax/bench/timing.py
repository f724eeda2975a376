"""Times the training loop's own step, or the sampler alone, against this machine's limits."""

import contextlib
import dataclasses
import functools
import itertools
import math
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from ml_collections import ConfigDict

from reef_jax.bench.profiles import busiest_kernels
from reef_jax.core.config import with_overrides
from reef_jax.core.model_input import ModelInput
from reef_jax.core.records import Metrics, Prompt, Request, SamplingSettings, Task
from reef_jax.loop.weight_trainer import Position, WeightTrainer
from reef_jax.model.architecture import known_shape
from reef_jax.model.cpu import matmul_precision, project
from reef_jax.model.policy import Policy, Weights, costs_of, in_compute_type
from reef_jax.model.runtime import prepare_runtime
from reef_jax.model.weights import new_adapter, random_base
from reef_jax.recipes import checked_recipe
from reef_jax.recipes.weights.grpo import Grpo
from reef_jax.resources import models
from reef_jax.resources.kernels import REFERENCE
from reef_jax.resources.rollouts import Rollouts
from reef_jax.rollouts.environments import Environment
from reef_jax.sampling.cache import page_bytes
from reef_jax.sampling.pages import PAGE
from reef_jax.sampling.sampler import Sampler
from reef_jax.tasks.rewards import load_reward
from reef_jax.tasks.sources import Source, read_tasks

TRIES = 5


class Limits(NamedTuple):
    """The measured speed of all devices together."""

    flops: float
    bytes_per_second: float

    def described(self) -> dict[str, float]:
        return {
            "matmul_limit_gflops": self.flops / 1e9,
            "bandwidth_limit_gb_per_s": self.bytes_per_second / 1e9,
        }


def measure_limits(dtype: Any) -> Limits:
    """Times a large matrix product, and a product with a matrix that is too large to cache."""
    is_cpu = jax.devices()[0].platform == "cpu"
    side = 1024 if is_cpu else 8192
    product = jax.jit(project)
    square = jnp.ones((side, side), dtype)
    # A CPU multiplies a bfloat16 matrix by one vector more slowly than it can read the matrix.
    tall = jnp.ones((1 << 17, side), jnp.float32 if is_cpu else dtype)
    row = jnp.ones(side, tall.dtype)
    read = jax.jit(functools.partial(jnp.matmul, precision=matmul_precision(tall.dtype)))
    return Limits(
        jax.device_count() * 2 * side**3 / best_seconds(product, square, square),
        jax.device_count() * tall.nbytes / best_seconds(read, tall, row),
    )


def best_seconds(program: Callable[..., Any], *arguments: jax.Array) -> float:
    seconds = []
    for _ in range(1 + TRIES):
        started = time.perf_counter()
        jax.block_until_ready(program(*arguments))
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def peak_memory() -> int:
    """Returns the peak bytes of the first accelerator, or of this process on a CPU."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Subject(NamedTuple):
    """The model and the prompts that a benchmark runs."""

    config: ConfigDict  # Every reply has the full length, and is trained on.
    policy: Policy
    sampler: Sampler
    prompts: Sequence[Prompt]
    is_random: bool

    def described(self) -> dict[str, Any]:
        config = self.config
        return {
            "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
            "model": config.model.name,
            "random_weights": self.is_random,
            "dtype": self.policy.settings.dtype.name,
            "kernels": {key: getattr(self.policy.settings, key) for key in REFERENCE},
            "lora_rank": config.model.lora_rank,
            "replies": config.rollout.prompts * config.rollout.group_size,
            "prompt_tokens": float(np.mean([len(prompt.ids) for prompt in self.prompts])),
        }


def open_subject(
    config: ConfigDict,
    *,
    tasks: str | None,
    prompt_tokens: int,
    random_weights: bool,
    batches: int = 1,
) -> tuple[Subject, Weights]:
    """Opens the model. Its base weights are returned apart, so that training can free them."""
    prepare_runtime()
    full_length = {
        "sampling.min_new_tokens": config.sampling.max_new_tokens,
        "sampling.stop": (),
        "rollout.mask_truncated": False,
        "rollout.agent": False,
        "env": "",
        "agent.tools": (),
    }
    config = with_overrides(config, full_length)
    checked_recipe(config)
    lora = models.configured_lora(config)
    count = batches * config.rollout.prompts
    if random_weights:
        architecture = known_shape(config.model.name)
        policy = models.make_policy(config, architecture, architecture.vocabulary, lora)
        policy = models.with_proven_kernels(policy)
        sampler = models.make_sampler(config, models.sampling_policy(config, policy), (0,), str)
        base = random_base(policy, config.seed, models.base_dtype(policy))
    else:
        model = models.open_model(config, lora)
        policy = model.policy
        sampler = model.sampler
        base = model.load_base(models.base_dtype(policy))
    if tasks:
        prompts = model.prompts(read_tasks(Source(tasks), count))
    else:
        prompts = random_prompts(count, prompt_tokens, sampler.policy.usable_ids)
    return Subject(config, policy, sampler, prompts, random_weights), base


def random_prompts(count: int, length: int, vocabulary: int) -> list[Prompt]:
    rows = np.random.default_rng(0).integers(vocabulary, size=(count, length)).tolist()
    return [Prompt(Task(str(row), origin="A random prompt"), ModelInput(row)) for row in rows]


def take_steps(subject: Subject, base: Weights, count: int) -> list[Metrics]:
    steps = stepping(subject, base)
    del base
    return list(itertools.islice(steps, count))


def stepping(subject: Subject, base: Weights) -> Iterator[Metrics]:
    """Yields the metrics of one GRPO step after another. Nothing is saved or logged."""
    config = subject.config
    policy = subject.policy
    env = Environment(config, load_reward("random"))
    rollouts = Rollouts(config, env, subject.sampler)
    recipe = Grpo(config, subject.prompts, rollouts)
    learner, params = models.make_learner(config, policy, base)
    trainer = WeightTrainer(recipe, learner, learner.init(params))
    position = Position()
    del base, params
    with contextlib.closing(rollouts):
        while True:
            waited = time.time() - psutil.Process().create_time()
            update = trainer.update(position)
            position = update.next_position
            yield update.metrics | {"time/before": waited}


def time_steps(
    config: ConfigDict, *, steps: int, profile: bool = False, **choice: Any
) -> dict[str, Any]:
    """Returns medians over `steps` steps on the same prompts, after one step that compiles."""
    subject, base = open_subject(config, **choice)
    running = stepping(subject, base)
    del base  # Training replaces these weights, and they must not count in the peak memory.
    history = list(itertools.islice(running, 1 + steps))
    peak = peak_memory()
    busiest = {"busiest_kernels": busiest_kernels(lambda: next(running))} if profile else {}
    del running
    waited = history[0]["time/before"]

    def median(name: str) -> float:
        return statistics.median(metrics[name] for metrics in history[1:])

    return subject.described() | {
        "new_tokens": median("length/mean"),
        "seconds_before_first_step": waited,
        "seconds_through_first_step": waited + history[0]["time/step"],
        "compile_seconds": sum(metrics["compile/seconds"] for metrics in history),
        "step_seconds": median("time/step"),
        "sample_seconds": median("time/sample"),
        "update_seconds": median("time/update"),
        "sampled_tokens_per_s": median("speed/sampled_tokens_per_s"),
        "tokens_per_s": median("speed/tokens_per_s"),
        "logp_gap": median("logp_gap/mean"),
        "peak_memory_gb": peak / 1e9,
        **_shares(subject, median("time/sample"), median("time/update")),
        "each_step_seconds": [round(metrics["time/step"], 3) for metrics in history[1:]],
        **busiest,
    }


def _shares(subject: Subject, sample_seconds: float, update_seconds: float) -> dict[str, float]:
    """Returns the shares of the machine's limits that a step uses.

    Only the needed work counts: no padding, no recomputing, and each prompt once.
    """
    config = subject.config
    policy = subject.policy
    costs = costs_of(policy)
    limits = measure_limits(policy.settings.dtype)
    replies = len(subject.prompts) * config.rollout.group_size
    length = config.sampling.max_new_tokens
    forward = costs.forward_flops(sum(len(p.ids) - 1 for p in subject.prompts), replies * length)
    passes = costs.training_passes
    if config.loss.kl_coef or config.loss.log_kl:
        passes += 1  # For the reference model.
    batches = math.ceil(replies / config.sampling.slots)
    reads = length * batches * policy.settings.mesh.shape["data"]  # Of all the weights.
    # Each token reads its own prompt and reply from the cache.
    held = np.mean([len(prompt.ids) for prompt in subject.prompts]) + length / 2
    token_bytes = page_bytes(policy.settings) / PAGE * policy.settings.mesh.shape["tensor"]
    read = reads * costs.bytes + float(replies * length * held * token_bytes)
    return limits.described() | {
        "sample_matmul_share": forward / sample_seconds / limits.flops,
        "sample_bandwidth_share": read / sample_seconds / limits.bytes_per_second,
        "update_matmul_share": passes * forward / update_seconds / limits.flops,
    }


UNEVEN_BATCHES = 4
LONGEST_TO_SHORTEST = 24


def time_sampler(config: ConfigDict, *, steps: int, uneven: bool, **choice: Any) -> dict[str, Any]:
    """Returns medians over `steps` rounds, in each of which the cases take turns."""
    subject, base = open_subject(config, **choice)
    config = subject.config
    policy = subject.policy
    prompts = subject.prompts
    weights = in_compute_type(policy, base | new_adapter(policy, config.seed))
    size = config.rollout.group_size
    longest = config.sampling.max_new_tokens
    slots = min(len(prompts) * size, config.sampling.slots)
    sampler = dataclasses.replace(subject.sampler, max_slots=slots)
    cases = {
        "group": [_requests(prompts, [longest] * size)],
        "one_stream": [_requests(prompts[:1], [longest])],
    }
    if uneven:
        lengths = np.ceil(np.geomspace(longest / LONGEST_TO_SHORTEST, longest, size).round(6))
        count = UNEVEN_BATCHES * len(prompts)
        queued_prompts = random_prompts(count, len(prompts[0].ids), policy.usable_ids)
        queue = _requests(queued_prompts, lengths.astype(int).tolist())
        fixed = [queue[start : start + slots] for start in range(0, len(queue), slots)]
        cases = {"refilled": [queue], "fixed_batch": fixed}

    def rate(batches: list[list[Request]]) -> float:
        started = time.perf_counter()
        replies = [reply for batch in batches for reply in sampler.generate(weights, batch)]
        return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - started)

    for batches in cases.values():
        rate(batches[:1])  # It compiles.
    rounds = [{name: rate(batches) for name, batches in cases.items()} for _ in range(steps)]
    rates = {name: statistics.median(each[name] for each in rounds) for name in cases}
    report = subject.described() | {f"{name}_tokens_per_s": rates[name] for name in cases}
    if uneven:
        return report | {"replies": len(queue), "ratio": rates["refilled"] / rates["fixed_batch"]}
    limits = measure_limits(policy.settings.dtype)
    read = rates["one_stream"] * costs_of(policy).bytes
    return (
        report | limits.described() | {"one_stream_bandwidth_share": read / limits.bytes_per_second}
    )


def _requests(prompts: Sequence[Prompt], lengths: Sequence[int]) -> list[Request]:
    return [
        Request(prompt.ids, SamplingSettings(length, length), (place, member))
        for place, prompt in enumerate(prompts)
        for member, length in enumerate(lengths)
    ]
