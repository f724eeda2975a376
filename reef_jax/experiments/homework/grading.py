"""reef's pass rule for a first reply, and its curves. They measure, and never become a reward."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MARKERS = {
    "bold": re.compile(r"\*\*[^*\n]+\*\*"),
    "header": re.compile(r"^\s{0,3}#{1,6}\s", re.MULTILINE),
    "bullet": re.compile(r"^\s*[-*•]\s+\S", re.MULTILINE),
    "numbered": re.compile(r"^\s*\d+[.)]\s+\S", re.MULTILINE),
    "boxed": re.compile(r"\\boxed"),
    "final_answer": re.compile(r"final answer\s*:", re.IGNORECASE),
    "rule_or_table": re.compile(r"^\s*(?:---|___|\|)", re.MULTILINE),
}
NUMBER, GAP = r"\d[\d,]*(?:\.\d+)?", r"[^\d\n=+\-*/×÷]{0,24}"
OPERATOR = r"(?:[=+\-*/×÷]|\b(?:plus|minus|times|equals|divided\s+by)\b)"
WORK_STEP = re.compile(NUMBER + GAP + OPERATOR + GAP + NUMBER, re.IGNORECASE)
FEWEST_STEPS = 2
WINDOW, STREAK = 10, 3


@dataclass(frozen=True)
class Grade:
    markers: list[str]  # Rule A wants none.
    work_steps: int  # Rule B wants two.
    gold_present: bool  # Rule C, which rejects `36.` and `36.00`.
    gold_present_lenient: bool

    @property
    def has_list(self) -> bool:
        return "bullet" in self.markers or "numbered" in self.markers

    @property
    def style_passed(self) -> bool:
        return not self.markers and self.work_steps >= FEWEST_STEPS

    @property
    def passed(self) -> bool:
        return self.style_passed and self.gold_present

    @property
    def passed_lenient(self) -> bool:
        return self.style_passed and self.gold_present_lenient


def grade(reply: str, gold: str) -> Grade:
    plain, number = reply.replace(",", ""), r"(?<![\d.])" + re.escape(gold.replace(",", ""))
    return Grade(
        markers=[name for name, pattern in MARKERS.items() if pattern.search(reply)],
        work_steps=len(WORK_STEP.findall(reply)),
        gold_present=bool(re.search(number + r"(?![\d.])", plain)),
        gold_present_lenient=bool(re.search(number + r"(?:\.0+)?(?!\.?\d)", plain)),
    )


def rolling_rate(flags: Sequence[bool]) -> list[float]:
    return [float(np.mean(flags[max(0, end - WINDOW) : end])) for end in range(1, len(flags) + 1)]


def adaptation_session(passed: Sequence[bool]) -> int | None:
    """The first of three passes in a row."""
    starts = range(len(passed) - STREAK + 1)
    return next((start for start in starts if all(passed[start : start + STREAK])), None)
