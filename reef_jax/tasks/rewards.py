"""The reward that `config.reward` names: a built-in verifier or the user's `module:function`."""

import functools
import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from reef_jax.core import plugins
from reef_jax.core.config import with_defaults
from reef_jax.core.errors import RunError, UserError, suggestion
from reef_jax.core.plugins import Caller, CallTimeoutError
from reef_jax.core.preemption import PreemptedError
from reef_jax.core.records import Checked, Prompt, Task
from reef_jax.core.reply_format import REASONING_START
from reef_jax.sandbox.processes import Sandbox
from reef_jax.tasks import math_answers
from reef_jax.tasks.code_tests import Tested, check_suites, run_tests, suite_of
from reef_jax.tasks.symbolic import SymbolicChecker

BUILT_IN = ("math", "math_verify", "code", "code_partial", "random")
STATED_EXPRESSION = re.compile(r"(?i:answer)(?: is:?|:)[\s*]{0,4}(.{1,300}?)\**\.?[ ]*$", re.M)
LARGEST_SCORE = 1e30  # Well within float32, in which the loss and the curves hold it.
PROSE = re.compile(r"(?<![\\{a-z])[a-z]{2,} [a-z]{2,} [a-z]{2,}", re.IGNORECASE)


@dataclass
class Reward:
    name: str
    function: Callable[[Task, str], Any]
    can_read_gold: Callable[[str], bool] = lambda gold: True
    check_tasks: Callable[[Sequence[Task]], object] = lambda tasks: None
    workers: int = 1  # A user's function need not be safe for threads.
    sandbox: ConfigDict | None = None
    timeout: float = 600.0  # Seconds for a call of a user's function. Ours have their own limits.
    timeout_key: str = "reward_timeout"

    def __post_init__(self) -> None:
        self._call = Caller(self.function)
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

    def __call__(self, prompt: Prompt, text: str) -> float | None:
        return self.check(prompt, text).score

    def __reduce__(self) -> tuple:
        sandbox = self.sandbox and FrozenConfigDict(self.sandbox)
        return _loaded_once, (self.name, sandbox, self.timeout)

    def of_all(self, replies: Sequence[tuple[Prompt, str]]) -> list[float | None]:
        if self.workers == 1:
            return [self(*reply) for reply in replies]
        with ThreadPoolExecutor(self.workers, "reward") as pool:
            return list(pool.map(lambda reply: self(*reply), replies))

    def check(self, prompt: Prompt, text: str) -> Checked:
        """A function that fails, hangs or returns NaN stops the run."""
        with self._turns:
            if self.name in BUILT_IN:
                value = self.function(prompt.task, as_scored(prompt, text))
            else:
                value = self._call_users_function(prompt, text)
        if isinstance(value, Checked):
            return value
        if value is not None and not is_score(value):
            raise UserError(
                f"reward={self.name} returned {value!r:.80} for {prompt.task.origin}. Return a "
                f"finite number within ±{LARGEST_SCORE:g}, or None to leave a reply unscored."
            )
        return Checked(None if value is None else float(value))

    def _call_users_function(self, prompt: Prompt, text: str) -> Any:
        case = f"{prompt.task.origin} with the reply {text!r:.80}"
        try:
            return self._call(prompt.task, as_scored(prompt, text), seconds=self.timeout)
        except PreemptedError:
            raise
        except CallTimeoutError as error:
            raise RunError(
                f"reward={self.name} passed {self.timeout_key}={self.timeout:g} seconds on {case}. "
                "Mend it or raise that limit, and the same command resumes."
            ) from error
        except (Exception, SystemExit) as error:
            cause = plugins.describe_failure(error)
            raise UserError(f"reward={self.name} failed on {case}: {cause}") from error


def is_score(value: Any) -> bool:
    try:
        return abs(float(value)) <= LARGEST_SCORE and not isinstance(value, str | bytes)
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
    return Reward(name, score, check_tasks=check, workers=sandbox.workers, sandbox=sandbox.settings)


def configured_reward(config: ConfigDict) -> Reward:
    return replace(load_reward(config.reward, config.sandbox), timeout=config.reward_timeout)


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
    return Reward(name, plugins.load_function("reward", name, ("task", "response_text")))


@functools.cache
def _loaded_once(name: str, sandbox: FrozenConfigDict | None, timeout: float) -> Reward:
    """On another host."""
    return replace(load_reward(name, sandbox), timeout=timeout)
