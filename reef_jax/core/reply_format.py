"""Splits sampled text into reasoning, the answer and tool calls, whole or while it grows.

Whatever `so_far` gives for the start of a text begins what `whole` gives for all of it, so a
stream never has to take anything back.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from reef_jax.core.chat import REASONING_END, REASONING_START
from reef_jax.core.endpoint import Json
from reef_jax.core.tool_format import OPENING, OPENINGS, read_calls


@dataclass(frozen=True)
class ReplyFormat:
    opens_reasoning: bool = False  # The prompt ended inside a reasoning block.
    tools: Sequence[Json] = ()
    stop: Sequence[str] = ()

    def whole(self, text: str) -> tuple[str, str, list[Json]]:
        """Reasoning that was cut off stays reasoning, and leaves the answer empty."""
        reasoning, answer = self._split(text)
        answer, calls = read_calls(answer, self.tools) if self.tools else (answer, [])
        return reasoning.strip(), answer, calls

    def so_far(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer that no later token can change."""
        # A character whose bytes are still coming decodes as U+FFFD.
        text = _without_start_of(self.stop, text.rstrip("\ufffd"))
        if REASONING_START.startswith(text.lstrip()):
            return "", ""
        reasoning, answer = self._split(text)
        if self.tools:
            may_be_bare_call = answer.lstrip().startswith(("{", "<"))
            before_calls = "" if may_be_bare_call else OPENING.split(answer, 1)[0]
            answer = _without_start_of(OPENINGS, before_calls).rstrip()
        return _without_start_of([REASONING_END], reasoning).strip(), answer

    def _split(self, text: str) -> tuple[str, str]:
        if not (self.opens_reasoning or text.lstrip().startswith(REASONING_START)):
            return "", text
        reasoning, _, answer = text.lstrip().removeprefix(REASONING_START).partition(REASONING_END)
        return reasoning, answer.lstrip()


def _without_start_of(markers: Sequence[str], text: str) -> str:
    """Drops the longest ending that may grow into one of the markers."""
    sizes = (n for marker in markers for n in range(len(marker)) if text.endswith(marker[:n]))
    return text[: len(text) - max(sizes, default=0)]
