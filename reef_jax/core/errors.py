"""The two failures that are reported by message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in what the user gave us. The message names the cause and the way out."""


class RunError(RuntimeError):
    """A fault that stops a run, such as a broken verifier. It never becomes a reward."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
