"""Reads the cells that hold messages, and the replies that a row gives to be learned."""

import hashlib
import json
import os
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from reef_jax.core.errors import UserError
from reef_jax.core.records import Message, Task
from reef_jax.tasks.cells import named

ROLES = ("system", "user", "assistant", "tool")
REPLY_NAMES = ("completion", "response", "output", "solution")
SIDES = ("chosen", "rejected")


def read_messages(origin: str, name: str, cell: list[Any]) -> list[Message]:
    """Parquet gives each message the fields of all, with None for those that it lacks."""
    turns: list[Message] = []
    for message in cell:
        fields = message if isinstance(message, Mapping) else {}
        content = fields.get("content") or (
            "" if fields.get("tool_calls") else fields.get("content")
        )
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if fields.get("role") not in ROLES or not isinstance(content, str):
            raise UserError(
                f"{origin}: {name} must be text, or messages with a role ({', '.join(ROLES)}) "
                f"and text as their content, but it holds {message!r:.60}."
            )
        turn = {"role": fields["role"], "content": content}
        if fields.get("tool_calls"):
            turn["tool_calls"] = [_call(origin, name, call) for call in fields["tool_calls"]]
        turns.append(turn)
    return turns


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _call(origin: str, name: str, call: Any) -> Message:
    match call:
        case {"function": {"name": str(tool), "arguments": arguments}}:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            return {"type": "function", "function": {"name": tool, "arguments": text}}
    raise UserError(f"{origin}: a call in {name} needs function.name and function.arguments.")


def implied_prompt(origin: str, row: Mapping[str, Any]) -> list[Message]:
    """Of a row with no prompt: its conversation up to the last request, or what a pair shares."""
    row = named(row)
    chosen, rejected = (row.get(side) for side in SIDES)
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071  Of characters.
        shared = shared.removesuffix(" ")
        return [{"role": "user", "content": shared}] * bool(shared.strip())
    if isinstance(chosen, list) and isinstance(rejected, list):
        sides = [read_messages(origin, side, row[side]) for side in SIDES]
        turns = sides[0][: _shared_turns(*sides)]
    elif isinstance(row.get("messages"), list):
        turns = read_messages(origin, "messages", row["messages"])
    else:
        return []
    return turns[: max((at + 1 for at, t in enumerate(turns) if t["role"] == "user"), default=0)]


def _shared_turns(first: list[Message], second: list[Message]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class Target(NamedTuple):
    """A conversation, of which the assistant's turns after the first `given` are learned."""

    messages: list[Message]
    given: int

    def learned_turns(self) -> dict[bytes, int]:
        """The position of each turn that is learned, by a hash of it and of all before it."""
        digest = hashlib.sha256()
        turns = {}
        for at, message in enumerate(self.messages):
            digest.update(json.dumps(message, sort_keys=True).encode())
            if message["role"] == "assistant" and at >= self.given:
                turns[digest.digest()] = at
        return turns

    def after(self, known_turns: Set[bytes]) -> "Target":
        """The target with those of its earlier turns that are among `known_turns` as context."""
        *earlier, _ = self.learned_turns().items()
        known = (at + 1 for turn, at in earlier if turn in known_turns)
        return Target(self.messages, max(known, default=self.given))


def demonstration(task: Task) -> Target:
    row = named(task.columns)
    if isinstance(row.get("messages"), list):
        return _checked(
            task, "messages", read_messages(task.origin, "messages", row["messages"]), 0
        )
    name = next((name for name in REPLY_NAMES if row.get(name) not in (None, "")), "")
    if not (name or task.answer):
        raise UserError(
            f"{task.origin}: no reply to learn. It is read from messages, "
            f"{', '.join(REPLY_NAMES)} or the answer; the row has {', '.join(row):.500}."
        )
    return _after_prompt(task, name, row[name] if name else task.answer)


def preference(task: Task) -> tuple[Target, Target]:
    """The chosen reply and the rejected one."""
    row = named(task.columns)
    if missing := [side for side in SIDES if row.get(side) in (None, "", [])]:
        raise UserError(f"{task.origin}: no {missing[0]}. The row has {', '.join(row):.500}.")
    cells = [row[side] for side in SIDES]
    if not task.read_from and all(isinstance(cell, str) for cell in cells):
        cells = [cell.removeprefix(task.question) for cell in cells]
    chosen, rejected = (_after_prompt(task, *each) for each in zip(SIDES, cells, strict=True))
    return chosen, rejected


def _after_prompt(task: Task, name: str, cell: Any) -> Target:
    prompt = task.messages()
    if not isinstance(cell, list | dict):
        cell = {"role": "assistant", "content": str(cell)}
    turns = read_messages(task.origin, name, cell if isinstance(cell, list) else [cell])
    if not turns or turns[0]["role"] == "assistant":
        return _checked(task, name, [*prompt, *turns], len(prompt))
    # It repeats the prompt, as many sets of pairs do beside their prompt column.
    given = max((at + 1 for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    asked = (at + 1 for at, t in enumerate(turns) if t["content"].strip() == prompt[-1]["content"])
    return _checked(task, name, turns, next(asked, given))


def _checked(task: Task, name: str, turns: list[Message], given: int) -> Target:
    if not any(turn["role"] == "assistant" for turn in turns[given:]):
        raise UserError(f"{task.origin}: {name} has no reply of the assistant's to learn.")
    return Target(turns, given)
