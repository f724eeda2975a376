"""TPU slices by name, with the figures that Google publishes for each chip."""

import re
from typing import NamedTuple

from reef_jax.core.errors import UserError

FLAT = ("2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
SOLID = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8")


class Chip(NamedTuple):
    memory_gib: float  # What a program may use.
    flops: float  # In bfloat16.
    bandwidth: float
    counted: int  # The number in a slice's name, for each chip: some count their cores.
    shapes: tuple[str, ...]  # From 4 chips, doubling.


CHIPS = {
    "v4": Chip(30.75, 275e12, 1200e9, 2, SOLID),
    "v5e": Chip(15.75, 197e12, 819e9, 1, FLAT),
    "v5p": Chip(95.0, 459e12, 2765e9, 2, SOLID),
    "v6e": Chip(31.25, 918e12, 1640e9, 1, FLAT),
}


class Slice(NamedTuple):
    name: str
    topology: str
    chips: int
    chip: Chip

    @property
    def capacity(self) -> int:
        return int(self.chip.memory_gib * 2**30)


SLICES = {
    (name := f"{kind}-{(4 << n) * chip.counted}"): Slice(name, f"{kind}:{shape}", 4 << n, chip)
    for kind, chip in CHIPS.items()
    for n, shape in enumerate(chip.shapes)
}


def find_slice(name: str) -> Slice:
    if found := SLICES.get(re.sub("^v5litepod", "v5e", name.lower())):
        return found
    raise UserError(f"--topology={name} is not one of {', '.join(SLICES)}.")
