"""What is wrong with a running server now. Each part clears its own entry when it works again."""

import contextlib
import logging
from collections.abc import Iterator

from reef_jax.core.errors import ConflictError, RunError, UserError

logger = logging.getLogger(__name__)

EXPECTED = (OSError, RunError, UserError)  # Their messages say it all.


class Faults:
    def __init__(self) -> None:
        self._current: dict[str, str] = {}

    @contextlib.contextmanager
    def watching(self, what: str) -> Iterator[None]:
        """An exception in the block goes on its way, and stays in the status."""
        try:
            yield
        except ConflictError:  # The client's mistake, which says nothing about the server.
            raise
        except Exception as error:
            message = f"{what} failed: {str(error) or type(error).__name__}"
            if self._current.get(what) != message:
                logger.error("%s", message, exc_info=not isinstance(error, EXPECTED))
            self._current[what] = message
            raise
        self._current.pop(what, None)

    def summary(self) -> str | None:
        return "\n".join(list(self._current.values())) or None
