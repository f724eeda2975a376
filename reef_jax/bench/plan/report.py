"""The child process of `plan`: compiles each program, and adds up the memory of one chip."""

import json
import math
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies
from ml_collections import ConfigDict

from reef_jax.assembly.models import configured_lora, make_policy
from reef_jax.bench.plan.advice import advice, roofline
from reef_jax.bench.plan.collectives import collectives
from reef_jax.bench.plan.slices import SLICES, Slice
from reef_jax.bench.plan.workload import Workload
from reef_jax.core.config import with_defaults
from reef_jax.core.errors import UserError
from reef_jax.model.architecture import read_architecture
from reef_jax.model.known_shapes import known_shape

UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def report(config: ConfigDict, target: Slice, only: Sequence[str]) -> dict[str, Any]:
    folder = Path(config.model.name).expanduser()
    shape = read_architecture(folder) if folder.is_dir() else known_shape(config.model.name)
    devices = topologies.get_topology_desc(target.topology, "tpu").devices
    policy = make_policy(config, shape, shape.vocabulary, configured_lora(config), devices)
    work = Workload(config, policy)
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
