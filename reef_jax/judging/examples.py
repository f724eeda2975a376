"""Labelled messages for the label judge. The built-in ones are model-written and model-labelled."""

from typing import NamedTuple

from reef_jax.core.errors import UserError
from reef_jax.core.text_files import read_json_objects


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
