"""The reward that `config.reward` names: a built-in verifier or the user's `module:function`."""

import hashlib
import importlib
import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reef_jax.core import user_code
from reef_jax.core.chat import REASONING_START
from reef_jax.core.errors import UserError, suggestion
from reef_jax.core.records import Prompt, Task
from reef_jax.tasks import math_answers
from reef_jax.tasks.symbolic import SymbolicChecker

BUILT_IN = ("math", "math_verify", "random")
STATED_EXPRESSION = re.compile(r"(?i:answer)(?: is:?|:)[\s*]{0,4}(.{1,300}?)\**\.?[ ]*$", re.M)
PROSE = re.compile(r"(?<![\\{a-z])[a-z]{2,} [a-z]{2,} [a-z]{2,}", re.IGNORECASE)


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[[Task, str], Any]
    can_read_gold: Callable[[str], bool] = lambda gold: True

    def check_golds(self, tasks: Sequence[Task]) -> None:
        """An unreadable gold answer would score 0 for ever, so it is refused as the data loads."""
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
        """None means unscored. A function that fails or returns NaN stops the run."""
        try:
            value = self.function(prompt.task, as_scored(prompt, text))
        except (Exception, SystemExit) as error:
            if self.name in BUILT_IN:
                raise
            raise UserError(
                f"reward={self.name} failed on {prompt.task.origin} with the reply {text!r:.80}: "
                f"{user_code.describe_failure(error)}"
            ) from error
        if value is not None and not _is_finite_number(value):
            raise UserError(
                f"reward={self.name} returned {value!r:.80} for {prompt.task.origin}. Return a "
                "finite number, or None to leave a reply unscored."
            )
        return None if value is None else float(value)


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


def load_reward(name: str) -> Reward:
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
    return Reward(name, _user_function(name))


def _user_function(name: str) -> Callable[[Task, str], Any]:
    source, _, attribute = name.rpartition(":")
    user_code.search_for_modules_in(Path.cwd())
    try:
        is_file = source.endswith(".py")
        module = user_code.import_file(Path(source)) if is_file else importlib.import_module(source)
    except Exception as error:
        raise UserError(
            f"Cannot import reward={name}: {user_code.describe_failure(error)}. Modules are sought "
            "on the Python path, beside the config file and in the working directory."
        ) from error
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(
            f"reward={name}: {source} has no function {attribute}."
            f"{suggestion(attribute, dir(module))}"
        )
    try:
        inspect.signature(function).bind("task", "response_text")
    except TypeError as error:
        raise UserError(f"reward={name} must take (task, response_text): {error}.") from error
    return function
