"""Turns the reports that a server has stored into the traces and the request of the next step."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reef_jax.agent.skills import Skill
from reef_jax.core.reply_format import arguments_of
from reef_jax.harness_loop.traces import Trace
from reef_jax.store.records import Record, Records, chats_of, waiting


@dataclass
class Batch:
    request: Record | None = None
    graded: list[tuple[Record, list[Record]]] = field(default_factory=list)  # With their chats.

    @property
    def ids(self) -> list[str]:
        """A request reads the reports that wait, but leaves them for a step of their own."""
        return [self.request.id] if self.request else [report.id for report, _ in self.graded]

    @property
    def read(self) -> list[Record]:
        graded = [record for report, chats in self.graded for record in (report, *chats)]
        return [*graded, *filter(None, [self.request])]


def next_batch(records: Records, scenario: str, size: int) -> Batch:
    """The oldest request, and the oldest reports whose chats are all here."""
    batch = Batch()
    for report in waiting(records, scenario):
        if "request" in report.content:
            batch.request = batch.request or report
        elif len(batch.graded) < size and (chats := chats_of(records, report)):
            batch.graded.append((report, chats))
    return batch


def as_trace(report: Record, chats: Sequence[Record], skills: Mapping[str, Skill]) -> Trace:
    """The last chat of a trajectory holds those before it."""
    last, score, feedback = chats[-1].content, report.content["score"], report.content["feedback"]
    messages = [*last["request"]["messages"], last["response"]["message"]]
    start = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
    said = feedback if isinstance(feedback, str) else json.dumps(feedback) if feedback else ""
    return Trace(
        prompt=messages[start]["content"],
        answer=messages[-1]["content"],
        score=score,
        feedback=" ".join(filter(None, ["" if score is None else f"Score {score:g}.", said])),
        messages=messages[start + 1 :],
        skills_read=[name for name, skill in skills.items() if _was_read(skill, messages)],
        end_reason="length" if last["response"]["finish_reason"] == "length" else "answer",
    )


def _was_read(skill: Skill, messages: Sequence[Mapping]) -> bool:
    """Opened by any agent's tool, or put whole in the prompt. The catalog does not count."""
    for message in messages:
        if message["role"] == "system" and skill.body and skill.body in message["content"]:
            return True
        for call in message.get("tool_calls") or ():
            arguments = json.dumps(arguments_of(call))
            is_named = (
                "skill" in call["function"]["name"].lower() and f'"{skill.name}"' in arguments
            )
            if is_named or re.search(rf"\bskills/{skill.name}/SKILL\.md", arguments):
                return True
    return False
