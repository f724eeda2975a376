"""What an agent is to its callers, and the log of its episodes: one JSON event a line."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from reef_jax.core.endpoint import ChatReply, Json
from reef_jax.core.errors import UserError
from reef_jax.core.records import Checked, Message, with_system_prompt
from reef_jax.core.text_files import read_json_objects
from reef_jax.rollouts.harness import Harness

EndReason = Literal["answer", "length", "step_limit", "context", "timeout", "crash"]
ANSWERED = ("answer", "length")
Verifier = Callable[[str], Checked]
Log = Callable[[Json], None]


@dataclass
class Ending(Exception):
    """Returned by a loop that is done, or raised from within one that may not go on."""

    reason: EndReason
    answer: str = ""
    errors: str = ""


@dataclass(frozen=True)
class Episode:
    """Every ending here is the agent's own doing. A fault of the infrastructure is an exception."""

    answer: str
    end_reason: EndReason
    messages: Sequence[Message] = ()  # Those that it added to the conversation.
    replies: Sequence[ChatReply] = ()  # One for each call of the model.
    skills_read: Sequence[str] = ()
    errors: str = ""  # The last words of code that crashed.
    opening: Sequence[Message] = ()  # What the model was shown first, if that is known.
    is_starved: bool = False  # Most of its time went on waiting for the model.

    @property
    def response(self) -> str:
        """The answer, after the reasoning that led to it."""
        is_last_reply = self.replies and self.replies[-1].text == self.answer
        return self.replies[-1].response if is_last_reply else self.answer

    def summary(self) -> Json:
        return {
            "answer": self.answer,
            "end_reason": self.end_reason,
            "skills_read": list(self.skills_read),
            "calls": len(self.replies),
            "prompt_tokens": sum(reply.prompt_tokens for reply in self.replies),
            "completion_tokens": sum(reply.completion_tokens for reply in self.replies),
        }


class Agent(Protocol):
    @property
    def harness(self) -> Harness: ...

    def run(
        self,
        messages: Sequence[Message],
        workspace: Path,
        *,
        seed: int,
        log: Log,
        verifier: Verifier | None = None,
    ) -> Episode: ...


FORMAT_VERSION = 1


class Logged(NamedTuple):
    messages: list[Message]  # From the user's first on.
    end_reason: str
    reward: float | None  # None unless a verifier scored it.
    has_own_loop: bool

    @property
    def question(self) -> str:
        return self.messages[0]["content"]


def ignore(event: Json) -> None:
    """The log of an episode that needs none."""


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


@dataclass(frozen=True)
class Replied:
    """An agent whose one reply was sampled beforehand, in a batch with those of others."""

    reply: ChatReply
    system_prompt: str
    harness = Harness()

    def run(
        self,
        messages: Sequence[Message],
        workspace: Path,
        *,
        seed: int,
        log: Log,
        verifier: Verifier | None = None,
    ) -> Episode:
        reply, opening = self.reply, with_system_prompt(messages, self.system_prompt)
        reason: Any = "length" if reply.finish_reason == "length" else "answer"
        return Episode(reply.text, reason, [reply.message()], [reply], opening=opening)
