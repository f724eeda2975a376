"""The reward that `config.reward` names: built-in verifiers, the user's functions, or their sum."""

import functools
import hashlib
import inspect
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict

from reef_jax.core import plugins
from reef_jax.core.config import with_defaults
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.plugins import Caller
from reef_jax.core.records import Checked, Task
from reef_jax.sandbox import Sandbox
from reef_jax.tasks import math_answers
from reef_jax.tasks.code_tests import Tested, check_suites, run_tests, suite_of
from reef_jax.tasks.symbolic import SymbolicChecker

STATED_EXPRESSION = re.compile(r"(?i:answer)(?: is:?|:)[\s*]{0,4}(.{1,300}?)\**\.?[ ]*$", re.M)
ASYNC_CALLS = 32  # At a time, of a reward that is `async`.
LARGEST_SCORE = 1e30  # Well within float32, in which the loss and the curves hold it.
PROSE = re.compile(r"(?<![\\{a-z])[a-z]{2,} [a-z]{2,} [a-z]{2,}", re.IGNORECASE)


@dataclass
class Reward:
    name: str
    function: Callable[[Task, str], Any]
    can_read_gold: Callable[[str], bool] = lambda gold: True
    check_tasks: Callable[[Sequence[Task]], object] = lambda tasks: None
    workers: int = 1  # A user's function need not be safe for threads.
    timeout: float = 600.0  # Seconds for a call of a user's function. Ours have their own limits.
    timeout_key: str = "reward_timeout"

    def __post_init__(self) -> None:
        self._call = Caller(f"reward={self.name}", self.timeout, self.timeout_key)
        self._turns = threading.Semaphore(self.workers)

    def close(self) -> None:
        self._call.close()

    def check_golds(self, tasks: Sequence[Task]) -> None:
        """An unreadable gold answer would score 0 for ever, so it is refused as the data loads."""
        self.check_tasks(tasks)
        unreadable = [task for task in tasks if not self.can_read_gold(task.answer)]
        if unreadable:
            first, others = unreadable[0], len(unreadable) - 1
            cause = f"cannot read the gold answer {first.answer!r:.80}"
            raise UserError(
                f"{first.origin}: reward={self.name} {cause if first.answer else 'needs an answer'}"
                f"{f', nor those of {others} more tasks' if others else ''}. Give one number, or "
                "use reward=math_verify for expressions, or a reward of your own (module:function)."
            )

    def __call__(self, task: Task, response: str) -> float | None:
        return self.check(task, response).score

    def check(self, task: Task, response: str) -> Checked:
        """A function that fails, hangs or returns NaN stops the run."""
        with self._turns:
            if ":" in self.name:
                case = f"{task.origin} with the reply {response!r:.80}"
                value = self._call(self.function, task, response, case=case)
            else:
                value = self.function(task, response)
        score, note, _ = value if isinstance(value, Checked) else Checked(value)
        score = checked_score(f"reward={self.name}", self.function, score, task)
        return Checked(score, note, {self.name.rpartition(":")[2]: score})


class WeightedRewards(Reward):
    """The weighted sum of the parts that give a score. If none does, there is no score."""

    def __init__(self, parts: Sequence[Reward], weights: Sequence[float]) -> None:
        self.name, self.workers = ",".join(p.name for p in parts), max(p.workers for p in parts)
        self._parts, self._weights = parts, weights

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def check_golds(self, tasks: Sequence[Task]) -> None:
        for part in self._parts:
            part.check_golds(tasks)

    def check(self, task: Task, response: str) -> Checked:
        checked, named = [part.check(task, response) for part in self._parts], dict[str, Any]()
        for number, each in enumerate(checked, start=1):
            [name] = each.parts
            named[f"{name}_{number}" if name in named else name] = each.score
        terms = [
            w * c.score for w, c in zip(self._weights, checked, strict=True) if c.score is not None
        ]
        notes = " ".join(each.note for each in checked if each.note)
        return Checked(sum(terms) if terms else None, notes, named)


def checked_score(label: str, function: Any, value: Any, task: Task) -> float | None:
    if value is not None and not is_score(value):
        raise plugins.refusal(
            label,
            function,
            f"returned {value!r:.80} for {task.origin}. Return a finite number within "
            f"±{LARGEST_SCORE:g}, or None to leave a reply unscored",
        )
    return None if value is None else float(value)


def is_score(value: Any) -> bool:
    try:
        return abs(float(value)) <= LARGEST_SCORE and not isinstance(value, str | bytes)
    except (OverflowError, TypeError, ValueError):
        return False


def math_reward(task: Task, response: str) -> float:
    """1 if the response commits to the number in `task.answer`, else 0."""
    gold = math_answers.read_gold(task.answer)
    if gold is None:
        raise UserError(f"The gold answer {task.answer!r:.80} is not a number.")
    answer = math_answers.extract_answer(response)
    return float(answer is not None and answer.matches(gold))


def random_reward(task: Task, response: str) -> float:
    """Uniform in [0, 1) and repeatable, for benchmarks and controls."""
    text = f"{task.question.strip()}\0{response}"
    digest = hashlib.sha256(text.encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _symbolic_reward() -> Reward:
    checker = SymbolicChecker()

    def can_read(gold: str) -> bool:
        if math_answers.read_gold(gold):
            return True
        result = math_answers.marked_gold(gold)
        is_prose = len(result) > math_answers.LONGEST_GOLD or PROSE.search(result)
        return not is_prose and checker.can_read(result)

    def score(task: Task, response: str) -> float:
        gold = math_answers.read_gold(task.answer)
        if gold and math_answers.extract_answer(response):
            return math_reward(task, response)
        text = math_answers.visible_text(response)
        claims = {box.content for box in math_answers.boxes(text)}
        claims = claims or set(STATED_EXPRESSION.findall(text))
        wanted = str(gold) if gold else math_answers.marked_gold(task.answer)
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

    check = functools.partial(check_suites, sandbox)
    return Reward(name, score, check_tasks=check, workers=sandbox.workers)


BUILT_IN_REWARDS: dict[str, Callable[[ConfigDict], Reward]] = {
    "math": lambda _: Reward(
        "math", math_reward, lambda gold: math_answers.read_gold(gold) is not None
    ),
    "math_verify": lambda _: _symbolic_reward(),
    "code": lambda config: _code_reward("code", Sandbox(config.sandbox)),
    "code_partial": lambda config: _code_reward("code_partial", Sandbox(config.sandbox)),
    "random": lambda _: Reward("random", random_reward),
}


def load_reward(
    names: str, config: ConfigDict | None = None, timeout_key: str = "reward_timeout"
) -> Reward:
    config, parts = with_defaults({}) if config is None else config, []
    for name in plugins.members(names):
        found = plugins.find("reward", name, BUILT_IN_REWARDS)
        if ":" not in name:
            parts.append(found(config))
            continue
        plugins.check_takes(f"reward={name}", found, "task", "response_text")
        workers = ASYNC_CALLS if inspect.iscoroutinefunction(found) else 1
        limits = {"workers": workers, "timeout": config[timeout_key], "timeout_key": timeout_key}
        parts.append(Reward(name, plugins.with_config(found, config), **limits))
    weights = config.reward_weights or (1.0,) * len(parts)
    if not parts or len(weights) != len(parts) or not all(map(is_score, weights)):
        raise UserError(
            f"reward={names} lists {len(parts)} reward(s), so reward_weights={weights} must have "
            "as many finite numbers."
        )
    return parts[0] if weights == (1.0,) else WeightedRewards(parts, weights)
