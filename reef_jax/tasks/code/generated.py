"""Seeded one-line programming tasks. No function is shared between the splits."""

import hashlib
import itertools
import random
from collections.abc import Callable
from typing import Any

from reef_jax.core.records import Task

NAME = "code_problems"
HELD_OUT_SHARE, TESTS = 0.25, 6

# Each is the argument's name, the wording, and the function of the argument and two constants.
FAMILIES: tuple[tuple[str, str, Callable[[Any, int, int], Any]], ...] = (
    ("n", "n times {a}, plus {b}", lambda n, a, b: n * a + b),
    ("n", "the remainder when n plus {b} is divided by {a}", lambda n, a, b: (n + b) % a),
    ("n", "the larger of n times {a} and {b}", lambda n, a, b: max(n * a, b)),
    ("n", "the square of n, minus {b}", lambda n, a, b: n * n - b),
    ("n", "whether n is a multiple of {a}", lambda n, a, b: n % a == 0),
    ("xs", "the sum of the list xs, plus {b}", lambda xs, a, b: sum(xs) + b),
    ("xs", "the largest number in the list xs, times {a}", lambda xs, a, b: max(xs) * a),
    ("xs", "the numbers in the list xs that exceed {b}", lambda xs, a, b: [x for x in xs if x > b]),
    ("xs", "the list xs with {b} added to each number", lambda xs, a, b: [x + b for x in xs]),
    ("xs", "the length of the list xs, times {b}", lambda xs, a, b: len(xs) * b),
    ("s", "the first {a} characters of the string s", lambda s, a, b: s[:a]),
    ("s", "the last {a} characters of the string s", lambda s, a, b: s[-a:]),
    ("s", "the length of the string s, plus {b}", lambda s, a, b: len(s) + b),
    ("s", "the string s in upper case, repeated {a} times", lambda s, a, b: s.upper() * a),
)


def generate(split: str, count: int) -> list[Task]:
    """A split's first `count` tasks, taking the families in turn."""
    by_family = []
    for argument, wording, function in FAMILIES:
        pairs = itertools.product(range(2, 14), range(2, 50))
        distinct = {wording.format(a=a, b=b): (a, b) for a, b in pairs}
        texts = [text for text in distinct if _is_held_out(text) == (split == "eval")]
        random.Random(wording).shuffle(texts)
        by_family.append([(argument, text, function, *distinct[text]) for text in texts[:36]])
    mixed = [each for turn in itertools.zip_longest(*by_family) for each in turn if each]
    return [_task(f"{NAME}, {split} problem {n}", *each) for n, each in enumerate(mixed[:count], 1)]


def _is_held_out(text: str) -> bool:
    return hashlib.sha256(text.encode()).digest()[0] < 256 * HELD_OUT_SHARE


def _task(origin: str, argument: str, text: str, function: Callable, a: int, b: int) -> Task:
    draws = random.Random(text)
    inputs: Any = {
        # These make a constant, or an off-by-one, fail some test.
        "n": [0, 1, a * b, a * b + 1, *draws.sample(range(2, 99), TESTS - 4)],
        "xs": [[b, b + 1, *draws.sample(range(99), size)] for size in range(TESTS)],
        "s": ["".join(draws.choices("abcdefghij", k=3 * size + 1)) for size in range(TESTS)],
    }[argument]
    tests = [f"assert f({given!r}) == {function(given, a, b)!r}" for given in inputs]
    question = f"Write a Python function `f({argument})` that returns {text}."
    return Task(question, "", {"entry_point": "f", "tests": tests}, origin)
