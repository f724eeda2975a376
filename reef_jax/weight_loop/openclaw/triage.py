"""Takes stored turns from their arrival to a reward, or to the reason why they will have none."""

import logging
import time
from collections.abc import Iterator, Sequence

from ml_collections import ConfigDict

from reef_jax.core.endpoint import Json
from reef_jax.judging.votes import Exchange, Judge, Verdict
from reef_jax.store.records import Record, Records, Status
from reef_jax.weight_loop.openclaw.sessions import Link, Sessions, Turn

logger = logging.getLogger(__name__)

PAGE = 64  # Records in memory at a time.
Changes = dict[str, tuple[Status, Json]]


class Triage:
    def __init__(self, online: ConfigDict, records: Records, judge: Judge) -> None:
        self._online, self._records, self._judge = online, records, judge
        self._sessions: dict[str, Sessions] = {}

    def link(self, scenario: str) -> None:
        """Pairs each new turn with the turn that it follows."""
        now = time.time()
        # Out of the table meanwhile: if a commit fails, it is rebuilt from what was committed.
        sessions = self._sessions.pop(scenario, None) or self._reopen(scenario)
        for page in self._pages(scenario, Status.NEW):
            changes: Changes = {}
            for record in page:
                is_side = _tags(record).get("turn-type", "").lower() == "side"
                side = [Link(record.id, Status.SIDE_TURN)]
                changes |= _changes(side if is_side else sessions.add(_turn(record)))
            self._records.advance(scenario, changes)
        self._records.advance(scenario, _changes(sessions.expire(now)))
        self._sessions[scenario] = sessions

    def judge(self, scenario: str, turns: Sequence[Record]) -> None:
        changes: Changes = {turn.id: (Status.NO_NEXT_TURN, {}) for turn in turns}
        exchanges = {}
        for turn in turns:
            following = self._records.find(turn.notes["followed_by"], scenario)
            sampled = turn.content["training"]
            if len(sampled["prompt_ids"]) + len(sampled["token_ids"]) > self._online.max_tokens:
                changes[turn.id] = Status.TOO_LONG, {}
            elif following and following.content:  # Unless it has been deleted.
                next_state = following.content["request"]["messages"][-1]
                exchanges[turn.id] = Exchange(turn.content["response"]["message"], next_state)
        verdicts = self._judge(list(exchanges.values())) if exchanges else []
        for receipt, verdict in zip(exchanges, verdicts, strict=True):
            notes = {"reward": verdict.reward, "hints": verdict.hints, "judge": verdict.note}
            changes[receipt] = _status_after(verdict), notes
            if verdict.reward is None:
                logger.warning("The judge left %s unscored: %s", receipt, verdict.note)
        self._records.advance(scenario, changes)

    def _reopen(self, scenario: str) -> Sessions:
        sessions = Sessions(ttl=self._online.session_ttl, limit=self._online.max_sessions)
        for page in self._pages(scenario, Status.AWAITING_NEXT):
            for record in page:
                sessions.reopen(_turn(record))
        return sessions

    def _pages(self, scenario: str, status: Status) -> Iterator[list[Record]]:
        after = 0
        while page := self._records.with_status(scenario, status, limit=PAGE, after=after):
            yield page
            if len(page) < PAGE:  # Or steady traffic would keep this going for ever.
                return
            after = page[-1].number


def _tags(record: Record) -> dict[str, str]:
    return record.content["metadata"]["tags"]


def _turn(record: Record) -> Turn:
    messages, reply = record.content["request"]["messages"], record.content["response"]["message"]
    return Turn(record.id, record.created, _tags(record).get("session"), messages, reply)


def _changes(outcomes: Sequence[Link]) -> Changes:
    return {
        receipt: (status, {"followed_by": followed_by} if followed_by else {})
        for receipt, status, followed_by in outcomes
    }


def _status_after(verdict: Verdict) -> Status:
    if verdict.reward is None:
        return Status.UNSCORED
    return Status.QUEUED if verdict.reward or verdict.hints else Status.NEUTRAL
