"""Finds the question and the answer among the columns of a row, and reads their cells as text."""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reef_jax.core.errors import UserError, suggestion
from reef_jax.core.records import Message, Task
from reef_jax.tasks.cells import plain_name
from reef_jax.tasks.code_tests import with_signature
from reef_jax.tasks.conversations import implied_prompt, read_messages

logger = logging.getLogger(__name__)

Row = tuple[str, Mapping[str, Any]]  # Where it was read, and its values.

QUESTION_NAMES = ("question", "problem", "prompt")
ANSWER_NAMES = ("answer", "gold", "target", "final_answer")
NESTED_ANSWER = "reward_model.ground_truth"  # verl's.
WORKED_SOLUTION = "solution"
BODY = "body"  # SVAMP and ASDiv keep the story apart from its question.
CONTEXT_NAMES = ("context", "passage", "story", "input", "choices", "options")
MEDIA_NAMES = ("image", "images", "video", "videos", "audio", "audios")
# GSM8K's layout: the working, then the result. Any other `####` may be a Markdown heading.
MARKED_RESULT = re.compile(r"####\s*([-$]{0,2}\.?\d[\d,./]*%?)\s*")
LONGEST_CELL = 8_000_000  # Characters. A million tokens fit.


@dataclass(frozen=True)
class Columns:
    """The names that the user chose. Empty ones are found among the usual names."""

    question: str = ""  # Several, with commas between, are joined.
    answer: str = ""  # A dot leads into a nested object.

    @property
    def question_names(self) -> tuple[str, ...]:
        names = dict.fromkeys(map(plain_name, [self.question, *self.question.split(",")]))
        return tuple(names) if self.question else QUESTION_NAMES

    @property
    def answer_names(self) -> tuple[str, ...]:
        return (plain_name(self.answer),) if self.answer else ANSWER_NAMES

    def tasks(self, rows: Iterable[Row]) -> list[Task]:
        """Empty rows are passed over."""
        tasks = [self._task(*row) for row in rows if not all(map(_is_empty, row[1].values()))]
        names = list(dict.fromkeys(name for task in tasks for name in _flattened(task.columns)))
        if tasks and self.answer and plain_name(self.answer) not in map(plain_name, names):
            raise UserError(
                f"{tasks[0].origin}: data.answer_column={self.answer} is in no row. The columns "
                f"are {', '.join(names):.500}.{suggestion(self.answer, names)}"
            )
        unseen = [name for name in names if plain_name(name) in CONTEXT_NAMES]
        if unseen and not self.question:
            logger.warning(
                "%s: the model will not see the column %s. To show it, name both, as in "
                "data.question_column=%s,question",
                *(tasks[0].origin, unseen[0], unseen[0]),
            )
        return tasks

    def _task(self, origin: str, row: Mapping[str, Any]) -> Task:
        for name, value in row.items():
            if isinstance(value, str):
                check_length(origin, name, value)
            elif name in MEDIA_NAMES and value:
                raise UserError(f"{origin}: {name} holds media, and our models read only text.")
        cells = _flattened(row)
        history, question = self._question(origin, cells)
        read_from = [name for name in cells if plain_name(name) in self.question_names]
        read_from += [name for name in cells if plain_name(name) in self.answer_names]
        answer = _one_value(origin, cells, self.answer_names, "answer")
        if not answer and not self.answer:
            answer = _one_value(origin, cells, (WORKED_SOLUTION,), "answer")
        if not answer and not self.answer and _is_scalar(nested := cells.get(NESTED_ANSWER)):
            answer, read_from = (
                cell_text(origin, NESTED_ANSWER, nested),
                [*read_from, NESTED_ANSWER],
            )
        columns = dict(row)
        if "####" in answer:
            if WORKED_SOLUTION not in columns or WORKED_SOLUTION in read_from:
                columns[WORKED_SOLUTION] = answer.strip()
                read_from = [name for name in read_from if name != WORKED_SOLUTION]
            marked = MARKED_RESULT.fullmatch(answer, answer.rindex("####"))
            answer = marked[1] if marked else answer
        return Task(question, answer, columns, origin, history, tuple(read_from))

    def _question(self, origin: str, cells: Mapping[str, Any]) -> tuple[tuple[Message, ...], str]:
        """The messages before the question, if it ends a conversation, and its text."""
        whole, *parts = self.question_names if self.question else ("",)
        if parts and whole not in map(plain_name, cells):
            if missing := [part for part in parts if part not in map(plain_name, cells)]:
                raise self._no_question(origin, cells, missing)
            texts = (_one_value(origin, cells, (part,), "question").strip() for part in parts)
            question = "\n\n".join(filter(None, texts))
            if not question:
                raise self._no_question(origin, cells, parts)
            return (), question
        names = (whole,) if self.question else QUESTION_NAMES
        chats = {
            name: _conversation(origin, name, value)
            for name, value in cells.items()
            if plain_name(name) in names and isinstance(value, list) and value
        }
        if "prompt" in chats:  # TRL's and verl's rows keep the text that it was made from.
            return chats["prompt"][:-1], _one_question(origin, chats["prompt"])
        last = {name: chat[-1]["content"] for name, chat in chats.items()}
        question = _one_value(origin, {**cells, **last}, names, "question")
        if "test_list" in cells:  # MBPP.
            text = question or _one_value(origin, cells, ("text",), "question")
            question = with_signature(text.strip(), cells)
        if not question and not self.question and (implied := implied_prompt(origin, cells)):
            chat = _conversation(origin, "the prompt", implied)
            return chat[:-1], _one_question(origin, chat)
        if not question:
            raise self._no_question(origin, cells, names)
        bodies = (v for k, v in cells.items() if plain_name(k) == BODY and isinstance(v, str))
        if not self.question and (body := next(bodies, "").strip()) not in question:
            question = f"{body} {question.strip()}"
        return next(iter(chats.values()), ())[:-1], question

    def _no_question(self, origin: str, cells: Iterable[str], names: Iterable[str]) -> UserError:
        return UserError(
            f"{origin}: no question. It is read from {' or '.join(names)}, or from "
            f"data.question_column; the row has {', '.join(cells):.500}."
        )


def check_length(origin: str, name: str, text: str) -> None:
    if len(text) > LONGEST_CELL:
        raise UserError(
            f"{origin}: {name} has {len(text):,} characters, and a cell may have {LONGEST_CELL:,}."
        )


def _flattened(row: Mapping[str, Any], depth: int = 3) -> dict[str, Any]:
    """With each value of a nested object under its dotted name as well."""
    cells = {str(name): value for name, value in row.items()}
    for name, value in row.items():
        if depth and isinstance(value, Mapping):
            for inner, item in _flattened(value, depth - 1).items():
                cells.setdefault(f"{name}.{inner}", item)
    return cells


def _conversation(origin: str, name: str, messages: list[Any]) -> tuple[Message, ...]:
    turns = [
        {**turn, "content": cell_text(origin, name, turn["content"])}
        for turn in read_messages(origin, name, messages)
    ]
    if turns[-1]["role"] != "user":
        raise UserError(f"{origin}: the last message in {name} must be the user's.")
    return tuple(turns)


def _one_question(origin: str, chat: Sequence[Message]) -> str:
    if not chat[-1]["content"].strip():
        raise UserError(f"{origin}: no question. The user's last message is empty.")
    return chat[-1]["content"]


def _one_value(origin: str, row: Mapping[str, Any], names: tuple[str, ...], role: str) -> str:
    found = {
        name: cell_text(origin, name, value)
        for name, value in row.items()
        if plain_name(name) in names and not _is_empty(value)
    }
    if len({text.strip() for text in found.values()}) > 1:
        raise UserError(
            f"{origin}: {' and '.join(found)} could each be the {role}, and they differ. Remove "
            f"one, or name the right one in data.{role}_column."
        )
    return next(iter(found.values()), "")


def _is_empty(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float) and not _is_empty(value)


def cell_text(origin: str, name: str, value: Any) -> str:
    """Spaces stay, since in code they have a meaning."""
    match value:
        case [{"role": "user", "content": str(only)}] | [only] if _is_scalar(only):
            return cell_text(origin, name, only)
        case list() | dict() | bytes():
            raise UserError(f"{origin}: {name} must be text or a number, not {value!r:.60}.")
        case float() if value.is_integer() and abs(value) < 2**53:
            return str(int(value))  # Spreadsheets and data frames turn 18 into 18.0.
    check_length(origin, name, text := str(value).replace("\r\n", "\n"))
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{origin}: {name} holds half of a Unicode surrogate pair.")
    return text
