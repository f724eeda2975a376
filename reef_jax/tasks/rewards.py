"""The reward that `config.reward` names: a built-in verifier or the user's `module:function`."""

import functools
import hashlib
import math
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from reef_jax.core import user_code
from reef_jax.core.chat import REASONING_START
from reef_jax.core.config import with_defaults
from reef_jax.core.errors import RunError, UserError, suggestion
from reef_jax.core.records import Checked, Prompt, Task
from reef_jax.sandbox.processes import Sandbox
from reef_jax.tasks import math_answers
from reef_jax.tasks.code.checker import Tested, run_tests
from reef_jax.tasks.code.suites import suite_of
from reef_jax.tasks.symbolic import SymbolicChecker

BUILT_IN = ("math", "math_verify", "code", "code_partial", "random")
STATED_EXPRESSION = re.compile(r"(?i:answer)(?: is:?|:)[\s*]{0,4}(.{1,300}?)\**\.?[ ]*$", re.M)
PROSE = re.compile(r"(?<![\\{a-z])[a-z]{2,} [a-z]{2,} [a-z]{2,}", re.IGNORECASE)


@dataclass
class Reward:
    name: str
    function: Callable[[Task, str], Any]
    can_read_gold: Callable[[str], bool] = lambda gold: True
    check_task: Callable[[Task], object] = lambda task: None
    workers: int = 1  # A user's function need not be safe for threads.
    sandbox: ConfigDict | None = None

    def __post_init__(self) -> None:
        self._turns = threading.Semaphore(self.workers)

    def check_golds(self, tasks: Sequence[Task]) -> None:
        """An unreadable gold answer would score 0 for ever, so it is refused as the data loads."""
        for task in tasks:
            self.check_task(task)
        unreadable = [task for task in tasks if not self.can_read_gold(task.answer)]
        if unreadable:
            first, others = unreadable[0], len(unreadable) - 1
            cause = f"cannot read the gold answer {first.answer!r:.80}"
            raise UserError(
                f"{first.origin}: reward={self.name} {cause if first.answer else 'needs an answer'}"
                f"{f', nor those of {others} more tasks' if others else ''}. Give one number, or "
                "use reward=math_verify for expressions, or a reward of your own (module:function)."
            )

    def __call__(self, prompt: Prompt, text: str) -> float | None:
        return self.check(prompt, text).score

    def __reduce__(self) -> tuple:
        return _loaded_once, (self.name, self.sandbox and FrozenConfigDict(self.sandbox))

    def of_all(self, replies: Sequence[tuple[Prompt, str]]) -> list[float | None]:
        if self.workers == 1:
            return [self(*reply) for reply in replies]
        with ThreadPoolExecutor(self.workers, "reward") as pool:
            return list(pool.map(lambda reply: self(*reply), replies))

    def check(self, prompt: Prompt, text: str) -> Checked:
        """A function that fails or returns NaN stops the run."""
        try:
            with self._turns:
                value = self.function(prompt.task, as_scored(prompt, text))
        except (Exception, SystemExit) as error:
            if self.name in BUILT_IN:
                raise
            raise UserError(
                f"reward={self.name} failed on {prompt.task.origin} with the reply {text!r:.80}: "
                f"{user_code.describe_failure(error)}"
            ) from error
        if isinstance(value, Checked):
            return value
        if value is not None and not _is_finite_number(value):
            raise UserError(
                f"reward={self.name} returned {value!r:.80} for {prompt.task.origin}. Return a "
                "finite number, or None to leave a reply unscored."
            )
        return Checked(None if value is None else float(value))


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (OverflowError, TypeError, ValueError):
        return False


def as_scored(prompt: Prompt, text: str) -> str:
    """A reward cannot see the prompt, so a reasoning block that it opened is opened again here."""
    return f"{REASONING_START}\n{text}" if prompt.opens_reasoning else text


def math_reward(task: Task, response: str) -> float:
    """1 if the response commits to the number in `task.answer`, else 0."""
    gold = math_answers.read_gold(task.answer)
    if gold is None:
        raise UserError(f"The gold answer {task.answer!r:.80} is not a number.")
    answer = math_answers.extract_answer(response)
    return float(answer is not None and answer.matches(gold))


def random_reward(task: Task, response: str) -> float:
    """Uniform in [0, 1) and repeatable, for benchmarks and controls."""
    digest = hashlib.sha256(f"{task.question}\0{response}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _symbolic_reward() -> Reward:
    checker = SymbolicChecker()

    def expression(gold: str) -> str:
        return [gold, *(box.content for box in math_answers.boxes(gold))][-1]

    def can_read(gold: str) -> bool:
        if math_answers.read_gold(gold):
            return True
        return not PROSE.search(expression(gold)) and checker.can_read(expression(gold))

    def score(task: Task, response: str) -> float:
        gold = math_answers.read_gold(task.answer)
        if gold and math_answers.extract_answer(response):
            return math_reward(task, response)
        text = math_answers.visible_text(response)
        claims = {box.content for box in math_answers.boxes(text)}
        claims = claims or set(STATED_EXPRESSION.findall(text))
        wanted = str(gold) if gold else expression(task.answer)
        return float(0 < len(claims) <= 4 and all(checker.equal(wanted, c) for c in claims))

    return Reward("math_verify", score, can_read)


def _code_reward(name: str, sandbox: Sandbox) -> Reward:
    sandbox.check()
    # A group often repeats a program, and an episode ends on the one that it has just tested.
    tested: Callable[..., Tested] = functools.lru_cache(4096)(functools.partial(run_tests, sandbox))

    def score(task: Task, response: str) -> Checked:
        suite = suite_of(task)
        try:
            passed, total, failure = tested(
                suite, suite.program(math_answers.visible_text(response))
            )
        except RunError as error:
            raise RunError(f"{task.origin}: {error}") from error
        share = passed / total if name == "code_partial" else float(passed == total)
        return Checked(share, f"{passed} of {total} tests passed. {failure}".strip())

    return Reward(
        name, score, check_task=suite_of, workers=sandbox.workers, sandbox=sandbox.settings
    )


def load_reward(name: str, sandbox: ConfigDict | None = None) -> Reward:
    if name in ("code", "code_partial"):
        return _code_reward(name, Sandbox(sandbox or with_defaults({}).sandbox))
    if name == "math":
        return Reward(name, math_reward, lambda gold: math_answers.read_gold(gold) is not None)
    if name == "math_verify":
        return _symbolic_reward()
    if name == "random":
        return Reward(name, random_reward)
    if ":" not in name:
        raise UserError(
            f"reward={name} is not one of {', '.join(BUILT_IN)}, nor module:function."
            f"{suggestion(name, BUILT_IN)}"
        )
    return Reward(name, user_code.load_function("reward", name, ("task", "response_text")))


@functools.cache
def _loaded_once(name: str, sandbox: FrozenConfigDict | None) -> Reward:
    """On another host."""
    return load_reward(name, sandbox)
