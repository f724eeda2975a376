"""Who writes a solution: the policy itself, or a frozen executor that follows its guidance."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ml_collections import ConfigDict

from reef_jax.core.endpoint import ChatRequest, Endpoint
from reef_jax.core.records import Completion, Stream, seed_for
from reef_jax.tasks.math_answers import visible_text
from reef_jax.weight_loop.discover.archive import State
from reef_jax.weight_loop.discover.problem import Problem

NO_SUMMARY = "No summary was given."
WHOLE = {
    True: "the whole program, in one ```python block",
    False: "the whole solution, and nothing else",
}
GUIDE = """{statement}

The present attempt is valid, and scores {score:.9g} ({direction}). In outline: {summary}

Propose one feasible change to its method. Give no code and no values of parameters."""
GUIDE_TAGS = " End with your advice between <guidance> and </guidance>."
EXECUTE = "Apply this advice, and keep the rest working: {guidance}\n\n"
EXECUTE_TAGS = """Put the whole solution between <solution> and </solution>. Then, between \
<summary> and </summary>, describe it in prose that stands alone and holds no code: its method, \
what changed, and which parts of the advice you left out."""


class Draft(NamedTuple):
    text: str | None  # None if there is nothing to verify.
    summary: str = ""


class Author(Protocol):
    def prompt(self, parent: State) -> str:
        """For the policy."""

    def drafts(self, replies: Sequence[tuple[State, Completion]], cursor: int) -> list[Draft]: ...


def _direction(problem: Problem) -> str:
    return f"{'higher' if problem.sign > 0 else 'lower'} is better"


def _situation(problem: Problem, parent: State) -> str:
    solution = (
        f"```python\n{parent.solution.strip()}\n```" if problem.is_program else parent.solution
    )
    printed = f"\nIts output ended with:\n{parent.output}" if parent.output.strip() else ""
    score = f"{problem.sign * parent.value:.9g} ({_direction(problem)})"
    is_bare = problem.is_program and not problem.sandbox.settings.packages
    statement = problem.module.STATEMENT + " Use only Python's standard library." * is_bare
    return f"{statement}\n\nThis attempt scores {score}:\n{solution}{printed}\n\n"


@dataclass(frozen=True)
class Direct:
    problem: Problem

    def prompt(self, parent: State) -> str:
        return (
            f"{_situation(self.problem, parent)}Do better. Write {WHOLE[self.problem.is_program]}."
        )

    def drafts(self, replies: Sequence[tuple[State, Completion]], cursor: int) -> list[Draft]:
        return [Draft(visible_text(reply.text)) for _, reply in replies]


def read_guidance(text: str) -> str | None:
    """Exactly one block, not blank, with nothing after it."""
    found = re.fullmatch(r".*<guidance>(.*)</guidance>\s*", text, re.DOTALL)
    is_single = text.count("<guidance>") == text.count("</guidance>") == 1
    return found[1].strip() or None if found and is_single else None


@dataclass(frozen=True)
class Guided:
    config: ConfigDict
    problem: Problem
    executor: Endpoint

    def prompt(self, parent: State) -> str:
        """Never the parent's solution."""
        problem = self.problem
        facts = {"score": problem.sign * parent.value, "summary": parent.summary or NO_SUMMARY}
        text = GUIDE.format(
            statement=problem.module.STATEMENT, direction=_direction(problem), **facts
        )
        return text + GUIDE_TAGS * self.config.executor.tags

    def drafts(self, replies: Sequence[tuple[State, Completion]], cursor: int) -> list[Draft]:
        advice = [self._guidance(reply) for _, reply in replies]
        asked = [
            guidance and self.executor.submit(self._request(parent, guidance, f"{cursor} {at}"))
            for at, ((parent, _), guidance) in enumerate(zip(replies, advice, strict=True))
        ]
        return [
            self._draft(future.result().text, guidance or "") if future else Draft(None)
            for future, guidance in zip(asked, advice, strict=True)
        ]

    def _guidance(self, reply: Completion) -> str | None:
        if self.config.executor.tags:
            return read_guidance(reply.text)
        return visible_text(reply.text).strip() or None

    def _request(self, parent: State, guidance: str, place: str) -> ChatRequest:
        settings, problem = self.config.executor, self.problem
        form = EXECUTE_TAGS if settings.tags else f"Write {WHOLE[problem.is_program]}."
        prompt = _situation(problem, parent) + EXECUTE.format(guidance=guidance) + form
        return ChatRequest(
            [{"role": "user", "content": prompt}],
            max_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            stop=(),
            seed=seed_for(self.config.seed, Stream.EXECUTOR, place),
        )

    def _draft(self, text: str, guidance: str) -> Draft:
        if not self.config.executor.tags:
            return Draft(text, f"It followed this advice: {guidance}")
        solutions, summaries = (
            re.findall(rf"<{tag}>\n?(.*?)</{tag}>", text, re.DOTALL)
            for tag in ("solution", "summary")
        )
        # The guide must never see code, whatever the executor puts in its summary.
        prose = re.sub(r"```.*?(```|\Z)", "", "".join(summaries[-1:]), flags=re.DOTALL).strip()
        return Draft(solutions[-1] if solutions else None, prose or NO_SUMMARY)
