"""Times the sampler alone, prefill included: on groups, on one stream, and on uneven replies."""

import dataclasses
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from reef_jax.bench.limits import measure_limits
from reef_jax.bench.subject import open_subject, random_prompts
from reef_jax.core.records import Prompt, Request, SamplingSettings
from reef_jax.model.costs import costs_of
from reef_jax.model.weights import in_compute_type, new_adapter

UNEVEN_BATCHES = 4
LONGEST_TO_SHORTEST = 24


def measure(config: ConfigDict, *, steps: int, uneven: bool, **choice: Any) -> dict[str, Any]:
    """Medians over `steps` rounds, in each of which the cases take turns."""
    subject, base = open_subject(config, **choice)
    config, policy, prompts = subject.config, subject.sampler.policy, subject.prompts
    weights = in_compute_type(policy, base | new_adapter(policy, config.seed))
    size, longest = config.rollout.group_size, config.sampling.max_new_tokens
    slots = min(len(prompts) * size, config.sampling.slots)
    sampler = dataclasses.replace(subject.sampler, max_slots=slots)
    cases = {
        "group": [_requests(prompts, [longest] * size)],
        "one_stream": [_requests(prompts[:1], [longest])],
    }
    if uneven:
        lengths = np.ceil(np.geomspace(longest / LONGEST_TO_SHORTEST, longest, size).round(6))
        count, width = UNEVEN_BATCHES * len(prompts), len(prompts[0].ids)
        queue = _requests(
            random_prompts(count, width, policy.usable_ids), lengths.astype(int).tolist()
        )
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
