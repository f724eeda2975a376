"""What an agent acts in, and how its episode is scored. Every use of a task comes through here.

An environment is a class with `reset(task)` and `step(reply)`, and one instance for each episode.
The simplest shows the task and takes one reply, which the reward or the task's checker then scores.
"""

import contextlib
import copy
import functools
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core import plugins, preemption
from reef_jax.core.code_versions import code_version
from reef_jax.core.config import with_overrides
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.plugins import Caller
from reef_jax.core.records import Checked, Message, Outcome, Task
from reef_jax.rollouts.episodes import ANSWERED, Episode, Verifier
from reef_jax.rollouts.openenv import OpenEnv
from reef_jax.rollouts.tools import Tool, function_tool
from reef_jax.sandbox import Sandbox
from reef_jax.tasks.checkers import run_checker
from reef_jax.tasks.conversations import ROLES
from reef_jax.tasks.rewards import Case, Reward, checked_score, load_reward
from reef_jax.tasks.rubric import OpenJudge

Grade = Callable[[Task, Episode, Path], tuple[float | None, str]]  # A score, and its feedback.
logger = logging.getLogger(__name__)

ENDINGS = {
    "length": "The reply was cut off, because it was too long.",
    "step_limit": "It reached its limit of steps without an answer.",
    "context": "It filled the context without an answer.",
    "timeout": "It ran out of time.",
    "crash": "It crashed.",
}


class SingleTurn:
    def reset(self, task: Task) -> list[Message]:
        return task.messages()

    def step(self, reply: str) -> Outcome:
        return Outcome(done=True)


class GuessNumber:
    """The task's answer is a whole number, and each wrong guess is told higher or lower."""

    def reset(self, task: Task) -> str:
        self._secret = int(task.answer)
        return task.question

    def step(self, reply: str) -> Outcome:
        if not (numbers := re.findall(r"-?\d{1,18}", reply)):
            return Outcome("Reply with a number.", feedback="A reply held no number.")
        if (guess := int(numbers[-1])) == self._secret:
            return Outcome("", 1.0, True, "Right.")
        return Outcome(f"{'Higher' if guess < self._secret else 'Lower'} than {guess}.")


ENVIRONMENTS = {"guess_number": GuessNumber, "openenv": OpenEnv}


class ScorerError(RunError):
    """A reward or an environment is broken. That stops the run, and is not tried again."""


@contextlib.contextmanager
def _scoring() -> Iterator[None]:
    try:
        yield
    except (OSError, RunError) as error:
        preemption.check()
        raise ScorerError(str(error)) from error


class Instance:
    """One episode's environment, with what it returns checked."""

    def __init__(self, kind: Any, config: ConfigDict, task: Task) -> None:
        self._kind = kind
        self._config = config
        # A user's environment may change its task, which other episodes must not see.
        self._task = task if kind is SingleTurn else copy.deepcopy(task)
        self.own: Any = None
        self.tools: list[Tool] = []
        self._label = f"env={config.env}" if kind is not SingleTurn else ""
        self._caller = Caller(self._label, config.reward_timeout) if self._label else None

    def reset(self) -> list[Message]:
        self.own = self._call(self._kind)
        opening = self._call(self.own.reset, self._task)
        if not (messages := self._messages(opening, self.own.reset)):
            raise plugins.refusal(self._label, self.own.reset, "gave no first message")
        return messages

    def step(self, reply: str) -> Outcome:
        step = self.own.step
        result = self._call(step, reply)
        if not (
            isinstance(result, tuple | list) and 3 <= len(result) <= 3 + isinstance(result, Outcome)
        ):
            cause = f"must return (observation, reward, done) or an Outcome, not {result!r:.80}"
            raise plugins.refusal(self._label, step, cause)
        observation, reward, done, feedback = Outcome(*result)
        reward = checked_score(self._label, step, reward, self._task)
        if np.size(done) != 1:
            raise plugins.refusal(self._label, step, f"must give one `done`, not {done!r:.80}")
        is_done = bool(np.all(done))
        messages = () if is_done else self._messages(observation, step)
        return Outcome(messages, reward, is_done, "" if feedback is None else _whole(str(feedback)))

    def give_up(self) -> list[Outcome]:
        """For an episode that ended with no reply to step on."""
        return []

    def close(self) -> None:
        own, self.own = self.own, None
        if self._caller:
            self._caller.close(getattr(own, "close", None))

    def _call(self, function: Any, *arguments: Any) -> Any:
        if not self._caller:
            return function(*arguments)
        with _scoring():
            given = plugins.with_config(function, self._config)
            return self._caller(given, *arguments, case=self._task.origin)

    def _messages(self, observation: Any, method: Any) -> list[Message]:
        if isinstance(observation, str):
            return [{"role": "user", "content": _whole(observation)}]
        if isinstance(observation, list | tuple) and all(map(_is_message, observation)):
            return [{**each, "content": _whole(each["content"])} for each in observation]
        cause = f"must give text, or messages with a role and text content, not {observation!r:.80}"
        raise plugins.refusal(self._label, method, cause)


class TrlInstance(Instance):
    """TRL's kind has `reset(**row)`, public methods as tools, and perhaps `get_reward()`."""

    NO_TOOLS = ("reset", "get_reward", "close")

    @staticmethod
    def fits(kind: Any) -> bool:
        if not (isinstance(kind, type) and hasattr(kind, "reset")):
            return False
        found = inspect.signature(kind.reset).parameters.values()
        takes_row = any(each.kind == each.VAR_KEYWORD for each in found)
        takes_task = hasattr(kind, "step") and any(each.name == "task" for each in found)
        return (takes_row or hasattr(kind, "get_reward")) and not takes_task

    def reset(self) -> list[Message]:
        self.own, messages = self._call(self._kind), self._task.messages()
        self.tools = [
            function_tool(name, self._label, getattr(self.own, name), self._config, self._caller)
            for name, _ in inspect.getmembers(self._kind, inspect.isroutine)
            if name[0] != "_" and name not in self.NO_TOOLS
        ]
        row = {"prompt": messages, **self._task.columns}
        more = self._call(functools.partial(self.own.reset, **row))
        opening = _whole(f"{messages[-1]['content']}{'' if more is None else more}")
        return [*messages[:-1], {"role": "user", "content": opening}]

    def step(self, reply: str) -> Outcome:
        if not (method := getattr(self.own, "get_reward", None)):
            return Outcome(done=True)
        return Outcome((), checked_score(self._label, method, self._call(method), self._task), True)

    def give_up(self) -> list[Outcome]:
        return [self.step("")]


def _whole(text: str) -> str:
    """The text with "?" for each lone surrogate, which no tokenizer or file can hold."""
    return text.encode(errors="replace").decode()


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and value.get("role") in ROLES
        and isinstance(value.get("content"), str)
    )


def starting_files(task: Task) -> dict[str, str]:
    files = task.columns.get("files") or {}
    if not isinstance(files, Mapping):
        raise UserError(f"{task.origin}: `files` must map relative paths to text.")
    # A data set gives each row the paths of all rows, with None for those that it lacks.
    files = {path: text for path, text in files.items() if text is not None}
    for path, text in files.items():
        parts = PurePosixPath(path).parts
        if not parts or {"/", "//", ".."} & set(parts) or "\0" in path or not isinstance(text, str):
            raise UserError(f"{task.origin}: {path!r:.80} must be a relative path to text.")
    return files


def _checked_kind(config: ConfigDict) -> Any:
    """The class that `env` names, once it is known to have the methods of an environment."""
    kind = plugins.find("env", config.env, ENVIRONMENTS)
    label = f"env={config.env}"
    plugins.check_takes(label, kind)
    is_trls = TrlInstance.fits(kind)
    if is_trls and config.agent.command:
        raise UserError(f"{label}'s methods are tools of our own agent. Unset agent.command.")
    if is_trls and not (config.reward or hasattr(kind, "get_reward")):
        raise plugins.refusal(label, kind, "has no get_reward(), so it needs a `reward`")
    for name, argument in () if is_trls else (("reset", "task"), ("step", "reply")):
        if not (isinstance(kind, type) and callable(method := getattr(kind, name, None))):
            raise plugins.refusal(label, kind, f"must be a class with {name}({argument})")
        takes_self = inspect.isfunction(inspect.getattr_static(kind, name))
        arguments = ["self", argument] if takes_self else [argument]
        plugins.check_takes(label, method, *arguments)
    if isinstance(kind, type) and issubclass(kind, OpenEnv):
        kind.check(config)
    return kind


@dataclass(frozen=True)
class Environment:
    """The config's `env` and `reward`, for all episodes of a run."""

    config: ConfigDict
    reward: Reward | None
    kind: Any = SingleTurn
    grade: Grade | None = None  # In place of the reward.
    is_forgiving: bool = False  # A broken reward leaves an episode unscored, for a judge to score.
    known: Checked | None = None  # The reward's word on one reply, if it was asked about a batch.
    is_trls: bool = False
    version: str = ""  # Of the user's code that scores its episodes.
    eval_reward: Reward | None = None
    eval_version: str = ""
    is_held_out: bool = False
    _open: set[Instance] = field(default_factory=set)

    @classmethod
    def from_config(
        cls, config: ConfigDict, timeout_key: str = "reward_timeout", judge: OpenJudge | None = None
    ) -> Self:
        kind = _checked_kind(config) if config.env else SingleTurn

        def load(names: str, own: ConfigDict) -> Reward | None:
            return load_reward(names, own, timeout_key, judge) if names else None

        def version(names: str) -> str:
            return code_version([*plugins.members(names), config.env], config)

        if not (config.reward or config.env or config.eval.reward):
            raise UserError("Nothing scores the replies. Set `reward` or `env`.")
        return cls(
            config,
            load(config.reward, config),
            kind,
            is_trls=TrlInstance.fits(kind),
            version=version(config.reward),
            eval_reward=load(config.eval.reward, with_overrides(config, {"reward_weights": ()})),
            eval_version=version(config.eval.reward or config.reward),
        )

    @property
    def held_out(self) -> Self:
        """The same for held-out tasks, which eval.reward scores and no tool may ask about."""
        reward = self.eval_reward or self.reward
        return replace(self, reward=reward, version=self.eval_version, is_held_out=True)

    def close(self) -> None:
        """Also the episodes that a run which has stopped leaves behind."""
        for instance in list(self._open):
            with contextlib.suppress(UserError):
                instance.close()
        for reward in filter(None, (self.reward, self.eval_reward)):
            reward.close()

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuses tasks that could never be scored."""
        with_checker = [task for task in tasks if task.columns.get("checker")]
        if self.reward:
            self.reward.check_golds([task for task in tasks if not task.columns.get("checker")])
        for task in tasks:
            starting_files(task)
        for task in with_checker:
            try:
                compile(task["checker"], "checker", "exec", dont_inherit=True)
            except (SyntaxError, TypeError, ValueError) as error:
                raise UserError(f"{task.origin}: its checker is not Python: {error}.") from error
        if with_checker:
            Sandbox(self.config.sandbox).check()

    @contextlib.contextmanager
    def start(self, task: Task) -> Iterator[Instance]:
        self._open.add(
            instance := (TrlInstance if self.is_trls else Instance)(self.kind, self.config, task)
        )
        try:
            yield instance
        finally:
            instance.close()
            self._open.discard(instance)

    def verifier(self, task: Task) -> Verifier | None:
        """For the agent's tools. A checker and a held-out task stay out of their reach."""
        is_offered = self.reward and not (self.is_held_out or task.columns.get("checker"))
        return (lambda text: self.check_all([Case(task, text)])[0]) if is_offered else None

    def score(
        self, case: Case, last: Episode, workspace: Path, outcomes: Sequence[Outcome]
    ) -> Checked:
        """The sum over the steps, plus the score of the last answer."""
        ending = f"{ENDINGS.get(last.end_reason, '')} {last.errors}".strip()
        if last.end_reason == "timeout" and last.is_starved:
            return Checked(None, ending)
        final = self._score_answer(case, last, workspace, ending)
        if self.kind is SingleTurn:
            return final
        steps = [outcome.reward for outcome in outcomes]
        total = None if None in steps else sum(each or 0.0 for each in steps)
        score = None if total is None or final.score is None else total + final.score
        told = " ".join(filter(None, [*(outcome.feedback for outcome in outcomes), final.note]))
        told = told or ("Unscored." if score is None else f"Score {score:g}.")
        return Checked(score, told, {"env": total, **final.parts})

    def _score_answer(self, case: Case, last: Episode, workspace: Path, ending: str) -> Checked:
        task, checker = case.task, case.task.columns.get("checker")
        try:
            if self.grade:
                with _scoring():
                    return Checked(*self.grade(task, last, workspace))
            if self.kind is SingleTurn and not (checker or self.reward):
                return Checked(None, ending)
            if last.end_reason not in ANSWERED or not (checker or self.reward):
                return Checked(0.0, ending)
            if checker:
                with _scoring():
                    sandbox = Sandbox(self.config.sandbox)
                    return Checked(*run_checker(sandbox, checker, last.answer, workspace))
            score, note, parts = self.known or self.check_all([case])[0]
        except (ScorerError, UserError) as error:
            if not self.is_forgiving:
                raise
            logger.warning("An episode is left unscored: %s", error)
            return Checked(None)
        if score is not None and score >= self.config.eval.pass_reward:
            is_own = self.reward and ":" in self.reward.name
            return Checked(score, f"Right. {note}".strip() if is_own else "Right.", parts)
        verdict = "Unscored." if score is None else f"Score {score:g}." if score else "Wrong."
        gold = f"The right answer is {task.answer}." if task.answer else ""
        return Checked(score, " ".join(filter(None, [verdict, ending, note, gold])), parts)

    def check_all(self, cases: Sequence[Case]) -> list[Checked]:
        assert self.reward
        with _scoring():
            return self.reward.check_all(cases)
