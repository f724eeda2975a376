"""Seeded arithmetic word problems, with no calculation shared between the splits.

The split is decided by a hash of the calculation, so a held-out problem is never a training
problem under other names.
"""

import hashlib
import operator as arithmetic
import random
from typing import NamedTuple

from reef_jax.core.records import Task


class Difficulty(NamedTuple):
    operations: int
    largest_addend: int
    largest_factor: int


GENERATORS = {
    "word_problems_easy": Difficulty(1, 20, 9),
    "word_problems_medium": Difficulty(2, 50, 9),
    "word_problems_hard": Difficulty(4, 200, 12),
}
HELD_OUT_SHARE = 0.25

NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivo", "Jun", "Kofi", "Lena")
THINGS = ("apples", "beads", "books", "cards", "coins", "eggs", "marbles", "pencils", "shells")
CHANGES = {
    "+": (
        "{name} buys {n} more {things}.",
        "{name} finds {n} more {things}.",
        "A friend gives {name} {n} more {things}.",
    ),
    "-": (
        "{name} gives away {n} {things}.",
        "{name} loses {n} {things}.",
        "{name} sells {n} of the {things}.",
    ),
    "*": ("A year later {name} has {n} times as many {things}.",),
    "/": ("{name} splits the {things} into {n} equal piles and keeps one pile.",),
}

OPERATIONS = {
    "+": arithmetic.add,
    "-": arithmetic.sub,
    "*": arithmetic.mul,
    "/": arithmetic.floordiv,
}

Calculation = tuple[int, tuple[tuple[str, int], ...]]


def generate(name: str, split: str, count: int) -> list[Task]:
    """The first `count` distinct problems of a split, or as many as the generator can find."""
    return [task for task, _ in with_calculations(name, split, count)]


def with_calculations(name: str, split: str, count: int) -> list[tuple[Task, Calculation]]:
    draws = random.Random(f"{name} {split}")
    tasks: dict[str, tuple[Task, Calculation]] = {}
    for _ in range(200 * count):
        calculation, answer = _calculation(GENERATORS[name], draws)
        if _is_held_out(calculation) == (split == "eval"):
            question = _wording(calculation, draws)
            origin = f"{name}, {split} problem {len(tasks) + 1}"
            tasks.setdefault(question, (Task(question, str(answer), origin=origin), calculation))
        if len(tasks) == count:
            break
    return list(tasks.values())


def _calculation(difficulty: Difficulty, draws: random.Random) -> tuple[Calculation, int]:
    start = total = draws.randint(2, difficulty.largest_addend)
    changes = []
    for _ in range(difficulty.operations):
        factors = range(2, difficulty.largest_factor + 1)
        operands = {
            "+": range(2, difficulty.largest_addend + 1),
            "-": range(2, min(total - 1, difficulty.largest_addend + 1)),
            "*": factors if total <= difficulty.largest_addend // 2 else [],
            "/": [n for n in factors if total % n == 0 and total > n],
        }
        operator = draws.choice([operator for operator in "+++---*/" if operands[operator]])
        n = draws.choice(operands[operator])
        total = OPERATIONS[operator](total, n)
        changes.append((operator, n))
    return (start, tuple(changes)), total


def _is_held_out(calculation: Calculation) -> bool:
    start, changes = calculation
    # Sorted, so that 3 + 4 and 4 + 3 fall on the same side.
    key = sorted([start, *(n for _, n in changes)]), sorted(operator for operator, _ in changes)
    return hashlib.sha256(repr(key).encode()).digest()[0] < 256 * HELD_OUT_SHARE


def _wording(calculation: Calculation, draws: random.Random) -> str:
    start, changes = calculation
    name, things = draws.choice(NAMES), draws.choice(THINGS)
    story = [draws.choice(CHANGES[op]).format(name=name, n=n, things=things) for op, n in changes]
    ending = f"How many {things} does {name} have now?"
    return " ".join([f"{name} has {start} {things}.", *story, ending])
