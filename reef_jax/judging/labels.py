"""A judge that writes nothing: after a few examples, it compares the logits of Yes and No.

Small models are at chance when asked for a verdict, but rank messages well this way. Their bias
towards one label is large, so the threshold is fitted on further labelled examples. The judge
reads only what followed a turn, which leaves the policy no way to steer it.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from reef_jax.core.endpoint import Query, Scorer
from reef_jax.core.errors import UserError
from reef_jax.core.text_files import read_json_objects
from reef_jax.judging.votes import Exchange, Verdict


class Example(NamedTuple):
    text: str
    is_good: bool


# Labels do not alternate, or a model would go on with the pattern.
BUILT_IN = (
    Example("Great, that is exactly what I needed.", True),
    Example("No, that is wrong. Try it again.", False),
    Example("Could you write that differently? I do not like the layout.", False),
    Example("Thanks! Now please send it to my colleague.", True),
    Example("You left out half of what I asked for.", False),
    Example("ok that works for me", True),
    # From here on they calibrate the threshold.
    Example("Lovely, I will use this version.", True),
    Example("That is far too long. Make it shorter.", False),
    Example("Right, makes sense. Go ahead and book the table.", True),
    Example("hmm not quite, can you change the tone", False),
    Example("yep the tests pass now, cheers", True),
    Example("I still get the same error when I run it.", False),
    Example("Good. Next, translate it into French.", True),
    Example("Please redo the summary and explain it properly this time.", False),
    Example("Very clear, I understand it now.", True),
    Example("That does not answer my question.", False),
    Example("alright, keep it like that and commit it", True),
    Example("i wanted a recipe without nuts, give me another one", False),
    Example("Command finished successfully. 3 files written.", True),
    Example("Error: no such file or directory", False),
)


def load_examples(path: str, shown: int) -> tuple[Example, ...]:
    """Lines of {"text": ..., "reward": 1 or -1}. An empty path gives the built-in examples."""
    examples = [] if path else list(BUILT_IN)
    for origin, row in read_json_objects(path) if path else ():
        match {key.strip().lower(): value for key, value in row.items()}:
            case {"text": str(text), "reward": 1 | -1 | "1" | "+1" | "-1" as reward} if (
                text.strip()
            ):
                examples.append(Example(text, int(reward) > 0))
            case _:
                raise UserError(f'{origin}: expected {{"text": "...", "reward": 1 or -1}}.')
    if len({example.is_good for example in examples[shown:]}) < 2:
        raise UserError(
            f"judge.examples needs both rewards after its first judge.shown={shown} lines, to fit "
            "the threshold on."
        )
    return tuple(examples)


logger = logging.getLogger(__name__)

YES, NO = " Yes", " No"
LONGEST_MESSAGE = 600  # In characters. Of a longer one the judge reads the start and the end.


class Wording(NamedTuple):
    heading: str
    case: str  # With {} for the text.

    def of(self, text: str) -> str:
        """On one line, so that a text cannot add an example of its own."""
        line, half = " ".join(text.split()), LONGEST_MESSAGE // 2
        return self.case.format(
            line if len(line) <= LONGEST_MESSAGE else f"{line[:half]} … {line[-half:]}"
        )


REACTIONS = Wording(
    "Each message below was sent in reply to an assistant's answer.", "Message: {}\nSatisfied:"
)


class LabelJudge:
    def __init__(
        self,
        scorer: Scorer,
        encode: Callable[[str], tuple[int, ...]],
        examples: Sequence[Example],
        shown: int,
        margin: float,
        wording: Wording = REACTIONS,
    ) -> None:
        """The first `shown` examples go in the prompt, and the others calibrate.

        Scores are scaled to put the two labels' means at 1 and -1; within `margin` of 0 is neutral.
        """
        self._scorer, self._encode, self._margin = scorer, encode, margin
        self._wording, held = wording, examples[shown:]
        is_good = np.array([example.is_good for example in held])
        cases = (wording.of(e.text) + (YES if e.is_good else NO) for e in examples[:shown])
        self._preamble = "".join(f"{part}\n\n" for part in (wording.heading, *cases))
        # The last token may merge with the text that follows it.
        self._prefix = encode(self._preamble.rstrip())[:-1]
        asked = len(encode(wording.of("")))
        self._lead, self._labels = _first_difference(
            *(encode(wording.of("") + x)[asked:] for x in (YES, NO))
        )
        logits = self._log_odds([example.text for example in held])
        good, bad = logits[is_good].mean(), logits[~is_good].mean()
        self._centre, self._scale = (good + bad) / 2, (good - bad) / 2
        right = np.sum((logits > self._centre) == is_good)
        logger.info("The judge gets %d of its %d calibration examples right.", right, len(held))
        if not self._scale > 0:
            logger.warning("It ranks them wrongly, so nothing will be learned. See judge.examples.")

    def __call__(self, exchanges: Sequence[Exchange]) -> list[Verdict]:
        return self.verdicts([exchange.next_state["content"] for exchange in exchanges])

    def verdicts(self, texts: Sequence[str]) -> list[Verdict]:
        if not self._scale > 0:
            return [Verdict(None, note="it ranks its own examples wrongly")] * len(texts)
        logits = self._log_odds(texts)
        return [
            Verdict(float(np.sign(score) * (abs(score) > self._margin)), note=f"score {score:.2f}")
            if np.isfinite(score)
            else Verdict(None, note="its logits are not finite")
            for score in (logits - self._centre) / self._scale
        ]

    def _log_odds(self, texts: Sequence[str]) -> np.ndarray:
        queries = []
        for text in texts:
            case = self._encode(self._preamble + self._wording.of(text))[len(self._prefix) :]
            tokens = (*case, *self._lead, self._labels[0])
            queries.append(Query(self._prefix, tokens, ids=np.array(self._labels), last_only=True))
        return np.array([np.subtract(*scores.at_ids[0]) for scores in self._scorer(queries)])


def _first_difference(
    yes: tuple[int, ...], no: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, int]]:
    """The tokens that both labels begin with, such as a lone space, and the two that differ."""
    at = next(at for at, pair in enumerate(zip(yes, no, strict=False)) if pair[0] != pair[1])
    return yes[:at], (yes[at], no[at])
