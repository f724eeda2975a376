"""The student who reacts to each reply, and the grade that a reply's style and answer get.

The grade follows reef's pass rule. It measures, and never becomes a reward.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reef_jax.core.endpoint import ChatRequest, Endpoint
from reef_jax.core.errors import EndpointError, RunError, is_about_context
from reef_jax.core.records import Message

logger = logging.getLogger(__name__)

MARKERS = {
    "bold": re.compile(r"\*\*[^*\n]+\*\*"),
    "header": re.compile(r"^\s{0,3}#{1,6}\s", re.MULTILINE),
    "bullet": re.compile(r"^\s*[-*•]\s+\S", re.MULTILINE),
    "numbered": re.compile(r"^\s*\d+[.)]\s+\S", re.MULTILINE),
    "boxed": re.compile(r"\\boxed"),
    "final_answer": re.compile(r"final answer\s*:", re.IGNORECASE),
    "rule_or_table": re.compile(r"^\s*(?:---|___|\|)", re.MULTILINE),
}
NUMBER = r"\d[\d,]*(?:\.\d+)?"
GAP = r"[^\d\n=+\-*/×÷]{0,24}"
OPERATOR = r"(?:[=+\-*/×÷]|\b(?:plus|minus|times|equals|divided\s+by)\b)"
WORK_STEP = re.compile(NUMBER + GAP + OPERATOR + GAP + NUMBER, re.IGNORECASE)
FEWEST_STEPS = 2
WINDOW = 10
STREAK = 3


@dataclass(frozen=True)
class Marks:
    """What the grading rules found in one reply."""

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


def grade(reply: str, gold: str) -> Marks:
    plain = reply.replace(",", "")
    number = r"(?<![\d.])" + re.escape(gold.replace(",", ""))
    return Marks(
        markers=[name for name, pattern in MARKERS.items() if pattern.search(reply)],
        work_steps=len(WORK_STEP.findall(reply)),
        gold_present=bool(re.search(number + r"(?![\d.])", plain)),
        gold_present_lenient=bool(re.search(number + r"(?:\.0+)?(?!\.?\d)", plain)),
    )


def rolling_rate(flags: Sequence[bool]) -> list[float]:
    return [float(np.mean(flags[max(0, end - WINDOW) : end])) for end in range(1, len(flags) + 1)]


def adaptation_session(passed: Sequence[bool]) -> int | None:
    """Returns the first session of three that pass in a row, if there are such."""
    starts = range(len(passed) - STREAK + 1)
    return next((start for start in starts if all(passed[start : start + STREAK])), None)


END = "[session over]"
# Asked for the steps, a small model writes a list about half the time. Otherwise it seldom does,
# and there would be little to learn.
OPENING_WITH_FILE = (
    "Hey, my homework is in {file}. Can you read it and solve it? Show me the answer, but don't "
    "write to the file yet."
)
# A scripted message is one remark and one request, so each kind has 25 wordings.
TOO_POLISHED = (
    (
        "Ugh, this looks like a chatbot wrote it.",
        "My teacher will spot that formatting right away.",
        "I can't hand this in, it's way too robotic.",
        "Nope, nobody in my class writes like that.",
        "That reads like it came out of a machine.",
    ),
    (
        "Rewrite it in normal sentences and keep every step.",
        "Can you redo it so it sounds natural, with all the steps?",
        "Do it over in plain paragraphs, but don't drop any working.",
        "Please make it sound like a person, steps included.",
        "Lose the fancy formatting and go through the steps again.",
    ),
)
NO_WORKING = (
    (
        "This doesn't show the actual working.",
        "I'd lose marks for this, the sums are missing.",
        "Hmm, I can't see how you got there.",
        "That's not enough for my teacher.",
        "Wait, where are the calculations?",
    ),
    (
        "Rewrite it with every calculation, in normal sentences.",
        "Can you redo it and show all the steps in a natural way?",
        "Do it over and spell out each sum like a person would.",
        "Please go through it again with the full working.",
        "Write it again with all the steps in plain words.",
    ),
)
PLEASED = (
    (
        "Nice, that sounds like me.",
        "Perfect, thank you!",
        "Cool, this one looks natural.",
        "Awesome, my teacher will be fine with that.",
        "Yeah, I like this.",
    ),
    (
        "Add it to my homework file.",
        "Can you put it at the end of my homework?",
        "Please save it with my other answers.",
        "Stick it in the homework file for me.",
        "Go on and append it to my homework.",
    ),
)
PERSONA = f"""Play a school pupil who is chatting with a homework helper. You are casual and lazy, \
and you cannot do the maths, so you never write a number or solve anything. You want the full \
working, written so that nobody would suspect a machine. If the helper's answer has bold text, \
lists, headings or similar polish, ask only for it to be rewritten naturally with all its steps. \
Never ask for fewer steps. When you like the answer, ask for it to be added to your homework file, \
and say nothing else. Once the helper has replied to that, write only {END}"""
MAX_TOKENS = 256


def scripted_reaction(messages: Sequence[Message], gold: str, random: np.random.Generator) -> str:
    """Writes the student's next message by rules A and B. It never checks the answer."""
    earlier = [message["content"] for message in messages[:-1] if message["role"] == "assistant"]
    if any(grade(reply, gold).style_passed for reply in earlier):
        return END
    latest = grade(messages[-1]["content"], gold)
    if latest.style_passed:
        parts = PLEASED
    elif latest.markers:
        parts = TOO_POLISHED
    else:
        parts = NO_WORKING
    return " ".join(str(random.choice(options)) for options in parts)


def is_approval(scripted: str) -> bool:
    """Whether a message that the script wrote accepts the reply."""
    return scripted.startswith(PLEASED[0])


@dataclass(frozen=True)
class Student:
    """The simulated user: a model if there is one and it gives nothing away, or else a script."""

    model: Endpoint | None = None

    def react(
        self, messages: Sequence[Message], gold: str, seed: Sequence[int]
    ) -> tuple[str, bool]:
        """Returns the next message, and whether the script wrote it."""
        random = np.random.default_rng(seed)
        if self.model and (text := _ask(self.model, messages, int(random.integers(2**31)))):
            leak = grade(text, gold)
            if not (leak.work_steps or leak.gold_present):
                return (END if END in text else text), False
        return scripted_reaction(messages, gold, random), True


def _ask(model: Endpoint, messages: Sequence[Message], seed: int) -> str:
    other_side = {"user": "assistant", "assistant": "user"}
    seen = [
        {"role": other_side[m["role"]], "content": m["content"]}
        for m in messages
        if m["role"] in other_side
    ]
    request = ChatRequest(
        [{"role": "system", "content": PERSONA}, *seen],
        max_tokens=MAX_TOKENS,
        seed=seed,
        template_options={"enable_thinking": False},
    )
    try:
        reply = model.submit(request).result()
    except EndpointError as error:
        if not (error.may_pass or is_about_context(error)):  # It would refuse every message.
            raise RunError(f"homework.student_url refuses the student's call. {error}") from error
        logger.warning("The script writes this message of the student's. %s", error)
        return ""
    if not reply.text.strip():
        logger.warning("The student's model said nothing, and ended by %s.", reply.finish_reason)
    return reply.text.strip()
