"""The agent's log: one JSON event a line, with each episode's messages, ending and reward."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import UserError
from reef_jax.core.records import Message
from reef_jax.core.text_files import read_json_objects

FORMAT_VERSION = 1


class Logged(NamedTuple):
    messages: list[Message]  # From the user's first on.
    end_reason: str
    reward: float | None  # None unless a verifier scored it.
    has_own_loop: bool

    @property
    def question(self) -> str:
        return self.messages[0]["content"]


def as_line(event: Json) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **event}) + "\n"


def read_log(path: str) -> Iterator[Logged]:
    """An episode that was cut short, and so has no end, is passed over."""
    messages: list[Message] = []
    ended, has_own_loop = None, False
    for origin, event in read_json_objects(path):
        version, kind = event.pop("format_version", None), event.pop("event", None)
        if not isinstance(version, int) or not kind:
            raise UserError(f"{origin}: this is not a line of `reef-jax agent --log`.")
        if version > FORMAT_VERSION:
            raise UserError(f"{origin}: it has format version {version}. Upgrade reef_jax.")
        if ended:
            yield ended._replace(reward=event.get("reward") if kind == "score" else None)
            ended = None
        if kind == "message" and event["role"] in ("system", "user"):
            messages, has_own_loop = [event] * (event["role"] == "user"), False
        elif kind == "message":
            messages.append(event)
        elif kind == "ask":
            has_own_loop = True
        elif kind == "end" and messages:
            if len(messages) == 1:  # An outside agent logs only its answer.
                messages.append({"role": "assistant", "content": event["answer"]})
            ended, messages = Logged(messages, event["end_reason"], None, has_own_loop), []
    if ended:
        yield ended
