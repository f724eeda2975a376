"""What became of a record. The names are stored, so they never change."""

import enum


class Fate(enum.StrEnum):
    NEW = "new"
    AWAITING_NEXT = "awaiting_next"
    AWAITING_JUDGE = "awaiting_judge"
    QUEUED = "queued"
    TRAINED = "trained"
    HELD_BACK = "held_back"
    RECORDED = "recorded"
    INCOMPLETE = "incomplete"
    SIDE_TURN = "side_turn"
    RETRY = "retry"
    EDITED = "edited"
    NO_NEXT_TURN = "no_next_turn"
    TOO_LONG = "too_long"
    NEUTRAL = "neutral"
    UNSCORED = "unscored"
    STALE = "stale"
    UPDATE_FAILED = "update_failed"
    DELETED = "deleted"
    REPORTED = "reported"
    SEARCHED = "searched"


OPEN = (Fate.NEW, Fate.AWAITING_NEXT, Fate.AWAITING_JUDGE, Fate.QUEUED, Fate.REPORTED)
REASONS = {
    Fate.NEW: "The learner has not looked at it yet.",
    Fate.AWAITING_NEXT: "It waits for the next message of its conversation.",
    Fate.AWAITING_JUDGE: "It waits for the judge.",
    Fate.QUEUED: "It is judged, and waits for its batch to fill.",
    Fate.TRAINED: "It trained a release.",
    Fate.HELD_BACK: "The release that it trained is held back, by the gate or for review.",
    Fate.RECORDED: "The recipe does not learn from records of its kind.",
    Fate.INCOMPLETE: "The reply was cut short before the client had it.",
    Fate.SIDE_TURN: "It was declared a side turn.",
    Fate.RETRY: "Another record answers the same request.",
    Fate.EDITED: "The conversation went back and continued without it.",
    Fate.NO_NEXT_TURN: "No message followed it in time.",
    Fate.TOO_LONG: "Its prompt and reply have more than online.max_tokens tokens.",
    Fate.NEUTRAL: "The judge found no clear evidence, and no hint.",
    Fate.UNSCORED: "The judge gave no verdict, or the report has no score.",
    Fate.STALE: "More releases came after it than max_staleness allows.",
    Fate.UPDATE_FAILED: "The update on its batch failed.",
    Fate.DELETED: "It was deleted before it could train.",
    Fate.REPORTED: "It waits for the chats that it names, or for the next step.",
    Fate.SEARCHED: "A harness step read it, and released nothing.",
}
