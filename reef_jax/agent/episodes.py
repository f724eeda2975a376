"""What an agent is to its callers, be it ours or an outside one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from reef_jax.agent.harness import Harness
from reef_jax.core.endpoint import ChatReply, Json
from reef_jax.core.records import Checked, Message

EndReason = Literal["answer", "length", "step_limit", "context", "timeout", "crash"]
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
