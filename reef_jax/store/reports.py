"""The reports that wait for a recipe, and the chats that each of them grades."""

from collections.abc import Iterator

from reef_jax.core.fates import Fate
from reef_jax.store.records import Record, Records

PAGE = 256
TAKEN = (Fate.REPORTED, Fate.QUEUED, Fate.SEARCHED, Fate.TRAINED, Fate.HELD_BACK)


def waiting(records: Records, scenario: str) -> Iterator[Record]:
    after = 0
    while page := records.with_fate(scenario, Fate.REPORTED, limit=PAGE, after=after):
        yield from page
        after = page[-1].number


def chats_of(records: Records, report: Record) -> list[Record]:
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
