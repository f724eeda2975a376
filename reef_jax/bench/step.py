"""Times the training loop's own step, on replies of a fixed length with random rewards."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import psutil
from ml_collections import ConfigDict

from reef_jax.assembly import models
from reef_jax.bench.limits import measure_limits, peak_memory
from reef_jax.bench.subject import Subject, open_subject
from reef_jax.model.costs import costs_of
from reef_jax.tasks.rewards import load_reward
from reef_jax.weight_loop.grpo import Grpo
from reef_jax.weight_loop.loop import take_step
from reef_jax.weight_loop.rollouts import Rollouts

# Tracing is left out, since its events nest. With a warm cache, compiling is reading from it.
COMPILE_EVENTS = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")


def measure(config: ConfigDict, *, steps: int, **choice: Any) -> dict[str, Any]:
    """Medians over `steps` steps on the same prompts, after one step that compiles."""
    subject, base = open_subject(config, **choice)
    config, policy = subject.config, subject.sampler.policy
    recipe = Grpo(config, subject.prompts, Rollouts(subject.sampler, load_reward("random")))
    learner, params = models.make_learner(config, policy, base)
    state, cursor, history = learner.init(params), 0, []
    del base, params
    waited = time.time() - psutil.Process().create_time()
    with _compile_times() as compiles:
        for _ in range(1 + steps):
            state, gathered, metrics = take_step(recipe, learner, state, cursor)
            cursor = gathered.cursor
            history.append(metrics)
    peak = peak_memory()
    del state

    def median(name: str) -> float:
        return statistics.median(metrics[name] for metrics in history[1:])

    return subject.described() | {
        "new_tokens": median("length/mean"),
        "seconds_before_first_step": waited,
        "seconds_through_first_step": waited + history[0]["time/step"],
        "compile_seconds": sum(compiles),
        "step_seconds": median("time/step"),
        "sample_seconds": median("time/sample"),
        "update_seconds": median("time/update"),
        "sampled_tokens_per_s": median("speed/sampled_tokens_per_s"),
        "tokens_per_s": median("speed/tokens_per_s"),
        "logp_gap": median("logp_gap/mean"),
        "peak_memory_gb": peak / 1e9,
        **_shares(subject, median("time/sample"), median("time/update")),
        "each_step_seconds": [round(metrics["time/step"], 3) for metrics in history[1:]],
    }


def _shares(subject: Subject, sample_seconds: float, update_seconds: float) -> dict[str, float]:
    """Only the needed work counts: no padding, no recomputing, and each prompt once."""
    config, policy = subject.config, subject.sampler.policy
    costs, limits = costs_of(policy), measure_limits(policy.settings.dtype)
    replies, length = (
        len(subject.prompts) * config.rollout.group_size,
        config.sampling.max_new_tokens,
    )
    forward = costs.forward_flops(sum(len(p.ids) - 1 for p in subject.prompts), replies * length)
    passes = costs.training_passes + bool(config.loss.kl_coef or config.loss.log_kl)
    reads = length * -(-replies // config.sampling.slots) * policy.settings.mesh.shape["data"]
    return limits.described() | {
        "sample_matmul_share": forward / sample_seconds / limits.flops,
        "sample_bandwidth_share": reads * costs.bytes / sample_seconds / limits.bytes_per_second,
        "update_matmul_share": passes * forward / update_seconds / limits.flops,
    }


@contextlib.contextmanager
def _compile_times() -> Iterator[list[float]]:
    durations = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith(COMPILE_EVENTS):
            durations.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
