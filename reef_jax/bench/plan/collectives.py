"""Reads the collectives in a compiled program's text."""

import itertools
import math
import re
from collections import Counter
from typing import Any

from reef_jax.model.policy import Policy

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
