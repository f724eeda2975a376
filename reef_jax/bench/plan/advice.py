"""By arithmetic alone: a floor on a plan's time, and what to change if it is too big."""

import math
from collections.abc import Mapping, Sequence

from reef_jax.bench.plan.slices import SLICES, Slice
from reef_jax.bench.plan.workload import Workload

SAMPLING = ("prefill", "cache", "decode")


def roofline(work: Workload, target: Slice, held: Mapping[str, int]) -> dict[str, float]:
    """Lower bounds, which leave out collectives, attention's arithmetic and every inefficiency."""
    policy, config, chip = work.policy, work.config, target.chip
    size, peak = (
        sum(math.prod(spec.shape) for spec in policy.tensors.values()),
        chip.flops * target.chips,
    )
    copies = policy.settings.mesh.shape["data"]
    read = size * policy.settings.dtype.itemsize * copies / target.chips + held["cache"] / 2
    token = max(read / chip.bandwidth, 2 * size * work.slots / peak)
    estimate = {"decode_seconds_per_token": token, "sampled_tokens_per_s": work.slots / token}
    if work.trains:
        passes = 2 + (not policy.settings.lora) + config.model.remat + ("reference" in work.phases)
        estimate["update_seconds"] = 2 * passes * size * work.trained_tokens / peak
    return estimate


def advice(
    work: Workload, target: Slice, held: Mapping[str, int], over: Sequence[str]
) -> list[str]:
    """Flags to try, the cheapest first. None of them has been compiled."""
    config, shape, mesh = (
        work.config,
        work.policy.settings.architecture,
        work.policy.settings.mesh.shape,
    )
    state, train = sum(size for name, size in held.items() if name != "cache"), config.train
    tensor = 2 * mesh["tensor"]
    slots_key = "server.slots" if work.uses_engine else "sampling.slots"
    is_update = state <= target.capacity and any(name not in SAMPLING for name in over)
    is_cache = state <= target.capacity and (work.uses_engine or not is_update)
    can_split = shape.kv_heads % tensor == 0 and target.chips % tensor == 0
    needed = target.chips * max(2, 1.5 * state / mesh["data"] / target.capacity)
    larger = (s.name for s in SLICES.values() if s.chip == target.chip and s.chips >= needed)
    options = {
        "--config.mesh.data=1 --config.mesh.fsdp=-1": mesh["data"] > 1,
        f"--config.train.microbatch_rows={train.microbatch_rows // 2}": is_update
        and train.microbatch_rows > 1,
        "--config.model.remat=true": is_update and not config.model.remat,
        f"--config.train.logit_chunk={train.logit_chunk // 2}": is_update
        and train.logit_chunk > 256,
        f"--config.mesh.fsdp=-1 --config.mesh.tensor={tensor}": is_update and can_split,
        f"--config.{slots_key}={work.slots // 2}": is_cache and work.slots > 1,
        "--config.model.lora_rank=32": work.trains and not config.model.lora_rank,
    }
    return [flags for flags, helps in options.items() if helps] + [
        f"--topology={name}" for name in list(larger)[:1]
    ]
