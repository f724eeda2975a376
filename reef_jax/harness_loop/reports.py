"""Turns the reports that a server has stored into the traces and the request of the next step."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from reef_jax.agent.skills import Skill
from reef_jax.core.fates import Fate
from reef_jax.core.tool_format import arguments_of
from reef_jax.harness_loop.traces import Trace
from reef_jax.store.records import Record, Records

PAGE = 256
TAKEN = (Fate.REPORTED, Fate.SEARCHED, Fate.TRAINED, Fate.HELD_BACK)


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
    for report in _waiting(records, scenario):
        if "request" in report.content:
            batch.request = batch.request or report
        elif len(batch.graded) < size and (chats := _chats(records, report)):
            batch.graded.append((report, chats))
    return batch


def _waiting(records: Records, scenario: str) -> Iterator[Record]:
    after = 0
    while page := records.with_fate(scenario, Fate.REPORTED, limit=PAGE, after=after):
        yield from page
        after = page[-1].number


def _chats(records: Records, report: Record) -> list[Record]:
    """Oldest first. Empty if the report must wait, or is of no use."""
    found = [records.find(each, report.scenario) for each in set(report.content["references"])]
    chats = sorted(filter(None, found), key=lambda chat: chat.number)
    if len(chats) < len(found):
        return []
    others = (records.find(i, report.scenario) for i in records.explain(chats[-1])["reports"])
    flaws = {
        Fate.RECORDED: any(chat.kind != "inference" for chat in chats),
        Fate.DELETED: not all(chat.content for chat in chats),
        Fate.RETRY: any(o and o.number < report.number and o.fate in TAKEN for o in others),
    }
    if fate := next((fate for fate, holds in flaws.items() if holds), None):
        records.advance(report.scenario, {report.id: (fate, {})})
        return []
    return chats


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
