"""Seeded questions whose answer stands in the text.

They read like the word problems but need no arithmetic, so they show what learning those has cost.
"""

import random

from reef_jax.core.records import Task
from reef_jax.tasks.word_problems import NAMES, THINGS

NAME = "lookups"
NUMBERS = tuple(map(str, range(2, 100)))


def generate(split: str, count: int) -> list[Task]:
    """Every fourth number is the answer only in the held-out split."""
    draws = random.Random(f"{NAME} {split}")
    tasks: dict[str, Task] = {}
    while len(tasks) < count:
        choices = (NAMES, NUMBERS, THINGS)
        owners = list(zip(*(draws.sample(each, 3) for each in choices), strict=True))
        name, number, things = draws.choice(owners)
        if (int(number) % 4 == 0) == (split == "eval"):
            story = " ".join("{} has {} {}.".format(*owner) for owner in owners)
            question = f"{story} How many {things} does {name} have?"
            origin = f"{NAME}, {split} problem {len(tasks) + 1}"
            tasks.setdefault(question, Task(question, number, origin=origin))
    return list(tasks.values())
