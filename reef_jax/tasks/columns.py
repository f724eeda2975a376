"""Finds the question and the answer in a row of named values, wherever the row came from."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reef_jax.core.errors import UserError
from reef_jax.core.records import Task
from reef_jax.tasks.cells import plain_name
from reef_jax.tasks.code.suites import with_signature

Row = tuple[str, Mapping[str, Any]]  # Where it was read, and its values.

QUESTION_NAMES = ("question", "problem", "prompt")
ANSWER_NAMES = ("answer", "gold", "target", "final_answer")
WORKED_SOLUTION = "solution"


@dataclass(frozen=True)
class Columns:
    """The names that the user chose. Empty ones are found among the usual names."""

    question: str = ""
    answer: str = ""

    @property
    def question_names(self) -> tuple[str, ...]:
        return (plain_name(self.question),) if self.question else QUESTION_NAMES

    @property
    def answer_names(self) -> tuple[str, ...]:
        return (plain_name(self.answer),) if self.answer else ANSWER_NAMES

    def task(self, origin: str, row: Mapping[str, Any]) -> Task | None:
        """None for an empty row."""
        if all(_is_empty(value) for value in row.values()):
            return None
        question = _one_value(origin, row, self.question_names, "question")
        if "test_list" in row:  # MBPP.
            question = with_signature(
                question or _one_value(origin, row, ("text",), "question"), row
            )
        if not question:
            raise UserError(
                f"{origin}: no question. It is read from {' or '.join(self.question_names)}, or "
                f"from data.question_column; the row has {', '.join(map(str, row))}."
            )
        answer = _one_value(origin, row, self.answer_names, "answer")
        if not answer and not self.answer:
            answer = _one_value(origin, row, (WORKED_SOLUTION,), "answer")
        used = self.question_names + self.answer_names
        others = {name: value for name, value in row.items() if plain_name(name) not in used}
        if "####" in answer:  # GSM8K's layout: the working, then the result.
            others.setdefault(WORKED_SOLUTION, answer)
            answer = answer.rpartition("####")[2].strip()
        return Task(question, answer, others, origin)


def _one_value(origin: str, row: Mapping[str, Any], names: tuple[str, ...], role: str) -> str:
    found = {
        name: cell_text(origin, name, value)
        for name, value in row.items()
        if plain_name(name) in names and not _is_empty(value)
    }
    if len(set(found.values())) > 1:
        raise UserError(
            f"{origin}: {' and '.join(found)} could each be the {role}, and they differ. Remove "
            f"one, or name the right one in data.{role}_column."
        )
    return next(iter(found.values()), "")


def _is_empty(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def cell_text(origin: str, name: str, value: Any) -> str:
    match value:
        case [{"role": "user", "content": str(content)}]:
            return content.strip()
        case list() | dict() | bytes():
            raise UserError(f"{origin}: {name} must be text or a number, not {value!r:.60}.")
        case float() if value.is_integer() and abs(value) < 2**53:
            return str(int(value))  # Spreadsheets and data frames turn 18 into 18.0.
    text = str(value).replace("\r\n", "\n").strip()
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{origin}: {name} holds half of a Unicode surrogate pair.")
    return text
