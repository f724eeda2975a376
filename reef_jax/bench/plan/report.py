"""The child process of `plan`: compiles each program, and adds up the memory of one chip."""

import itertools
import json
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies
from ml_collections import ConfigDict

from reef_jax.bench.plan.isolated import SLICES, Slice
from reef_jax.bench.plan.workload import Workload
from reef_jax.core.config import with_defaults
from reef_jax.core.errors import UserError
from reef_jax.loop.models import configured_lora, make_policy
from reef_jax.model.architecture import known_shape, read_architecture
from reef_jax.model.policy import Policy, costs_of

SAMPLING = ("prefill", "cache", "decode")


def roofline(work: Workload, target: Slice, held: Mapping[str, int]) -> dict[str, float]:
    """Lower bounds, which leave out collectives, attention's arithmetic and every inefficiency."""
    policy, config, chip = work.policy, work.config, target.chip
    costs, peak = costs_of(policy), chip.flops * target.chips
    size = costs.layers + costs.head  # That a token meets.
    copies = policy.settings.mesh.shape["data"]
    read = costs.bytes * copies / target.chips + held["cache"] / 2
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
        f"--config.sampling.cache_tokens={work.cache_tokens // 2}": is_cache,
        "--config.model.lora_rank=32": work.trains and not config.model.lora_rank,
    }
    return [flags for flags, helps in options.items() if helps] + [
        f"--topology={name}" for name in list(larger)[:1]
    ]


KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
OPERATION = re.compile(rf"^[^=\n]+ = (.*?) ({KINDS})(?:-start)?\(", re.MULTILINE)
ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")


def collectives(text: str, policy: Policy, slots: int) -> dict[str, Any]:
    """Each is counted once, even inside a loop."""
    counts, largest, weight_gathers, matrices = Counter[str](), 0, 0, _matrices(policy, slots)
    for result, kind in OPERATION.findall(text):
        counts[kind] += 1
        arrays = [
            (int(bits or 8), [int(n) for n in dims.split(",") if n])
            for bits, dims in ARRAY.findall(result)
        ]
        largest = max([largest, *(bits * math.prod(dims) // 8 for bits, dims in arrays)])
        shapes = {tuple(sorted([n for n in dims if n > 1][-2:])) for _, dims in arrays}
        weight_gathers += bool(shapes & matrices.get(kind, set()))
    return {"counts": dict(counts), "largest_bytes": largest, "weight_gathers": weight_gathers}


def _matrices(policy: Policy, slots: int) -> dict[str, set[tuple[int, ...]]]:
    """Weights are gathered at once, or passed round a ring in shards or half shards.

    Shapes that an activation of `slots` rows could have too are left out.
    """
    mesh, width = policy.settings.mesh.shape, policy.settings.architecture.width
    others = {
        shape[-1] if axes[-2] == "width" else shape[-2]
        for shape, axes in policy.tensors.values()
        if "width" in axes
    }
    others |= {other // mesh["tensor"] for other in others}

    def with_widths(*widths: int) -> set[tuple[int, ...]]:
        return {
            tuple(sorted(pair)) for pair in itertools.product(widths, others) if slots not in pair
        }

    shard = width // mesh["fsdp"]
    return {"all-gather": with_widths(width), "collective-permute": with_widths(shard, shard // 2)}


UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def report(config: ConfigDict, target: Slice, only: Sequence[str]) -> dict[str, Any]:
    folder = Path(config.model.name).expanduser()
    shape = read_architecture(folder) if folder.is_dir() else known_shape(config.model.name)
    devices = topologies.get_topology_desc(target.topology, "tpu").devices
    policy = make_policy(config, shape, shape.vocabulary, configured_lora(config), devices)
    work = Workload(config, policy, target.capacity)
    if unknown := set(only) - set(work.phases):
        raise UserError(
            f"This config has no program {min(unknown)}, only {', '.join(work.phases)}."
        )
    held = {name: size for name, tree in work.held.items() if (size := _bytes_per_chip(tree))}
    programs = {
        name: {
            "bytes": sum(held.get(part, 0) for part in {*work.always, *phase.held}),
            "compiled": False,
        }
        for name, phase in work.phases.items()
        if name in only or not only
    }
    if all(entry["bytes"] <= target.capacity for entry in programs.values()):
        for name, entry in programs.items():
            print(f"Compiling {name} for {target.name}.", file=sys.stderr)
            entry |= _compile(work, name, entry["bytes"], target.capacity)
    over = [name for name, entry in programs.items() if entry["bytes"] > target.capacity]
    return {
        "topology": target.name,
        "chips": target.chips,
        "mesh": dict(policy.settings.mesh.shape),
        "fits": not over,
        "bytes_per_device": max(entry["bytes"] for entry in programs.values()),
        "capacity_bytes": target.capacity,
        "held_bytes": held,
        "programs": programs,
        "disk_bytes": work.disk_bytes(),
        "roofline_estimate": roofline(work, target, held),
        "suggestions": advice(work, target, held, over) if over else [],
    }


def _bytes_per_chip(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _compile(work: Workload, name: str, held: int, capacity: int) -> dict[str, Any]:
    started = time.perf_counter()
    try:
        compiled = work.phases[name].lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"([\d.]+)([KMGT])\b", str(error))
        needed = int(float(used[1]) * UNITS[used[2]]) if used else 0
        return {"bytes": max(needed, capacity + 1), "refused": str(error).partition("\n")[0][:300]}
    memory: Any = compiled.memory_analysis()
    new = memory.output_size_in_bytes - memory.alias_size_in_bytes
    working = memory.temp_size_in_bytes + new + memory.generated_code_size_in_bytes
    text = compiled.as_text() or ""
    return {
        "bytes": held + working,
        "compiled": True,
        "argument_bytes": memory.argument_size_in_bytes,
        "working_bytes": working,
        "collectives": collectives(text, work.policy, work.slots),
        "splash_attention": "splash_mha" in text,
        "compile_seconds": round(time.perf_counter() - started, 1),
    }


if __name__ == "__main__":
    asked = json.load(sys.stdin)
    try:
        answer = report(with_defaults(asked["config"]), SLICES[asked["topology"]], asked["only"])
    except UserError as error:
        answer = {"error": str(error)}
    print(json.dumps(answer))
