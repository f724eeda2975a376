"""The failures that are reported by message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in what the user gave us. The message names the cause and the way out."""


class RunError(RuntimeError):
    """A fault that stops a run, such as a broken verifier. It never becomes a reward."""


class NotFoundError(UserError):
    """No scenario, release or record has that name."""


class ConflictError(UserError):
    """What was asked contradicts what is stored."""


class LimitError(UserError):
    """A configured limit on the number of something has been reached."""


class ContextError(UserError):
    """A prompt and its reply do not fit in the context. Nothing is ever cut to make them."""


class EndpointError(RunError):
    """A URL did not answer, or answered with the HTTP error `status`."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
