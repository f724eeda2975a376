"""What a judge is shown of a turn, and what it says about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from reef_jax.core.records import Message


@dataclass(frozen=True)
class Exchange:
    """An assistant's message, and the user's message or tool result that followed it."""

    reply: Message
    next_state: Message


@dataclass(frozen=True)
class Verdict:
    reward: float | None  # 1, -1, or 0 for no clear evidence. None if the judge gave no verdict.
    hints: tuple[str, ...] = ()
    note: str = ""  # The evidence, or why there is none.


class Judge(Protocol):
    def __call__(self, exchanges: Sequence[Exchange]) -> list[Verdict]: ...
