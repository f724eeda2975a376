"""What a request does to its next token's logits: penalties, biases and a grammar.

The host works it out for each token, so a batch with such a request decodes one token at a time.
A grammar's mask is computed on a thread of its own. A reply whose mask is late sits out a round,
so that one client's grammar takes none of the others' time.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from reef_jax.core.errors import UserError
from reef_jax.core.records import Request

MatcherFor = Callable[[str], Any]

PATIENCE_SECONDS = 0.005  # An ordinary mask takes a millisecond or two.
# Threads start only when they are needed, so a slow mask does not queue ahead of a quick one.
_MASK_THREADS = ThreadPoolExecutor(256, "grammar")


class Steering:
    """One reply's penalties, biases and place in its grammar."""

    def __init__(self, request: Request, matcher_for: MatcherFor) -> None:
        self._request = request
        self._matcher_for = matcher_for
        self._biased = np.array(request.settings.logit_bias).reshape(-1, 2)
        self._matcher: Any = None
        self._mask: Future[bytes] | None = None
        self._consumed = 0
        self._due = 0.0
        self._was_late = False

    def begin(self, token_ids: Sequence[int]) -> None:
        """Starts on the mask for the token after these, unless that is under way."""
        if not self._request.settings.grammar:
            return
        if self._mask and self._consumed == len(token_ids):
            return
        self._mask = _MASK_THREADS.submit(self._next_mask, list(token_ids[self._consumed :]))
        self._consumed = len(token_ids)
        self._due = time.monotonic() + (0 if self._was_late else PATIENCE_SECONDS)

    def is_ready(self) -> bool:
        """Whether the mask is there. It waits a moment, unless the last mask was slow."""
        return not self._mask or bool(wait([self._mask], self._due - time.monotonic()).done)

    def _next_mask(self, new_tokens: list[int]) -> bytes:
        started = time.thread_time()
        if self._matcher is None:
            self._matcher = self._matcher_for(self._request.settings.grammar)
        self._matcher.consume_tokens(new_tokens)
        mask = self._matcher.compute_bitmask()
        self._was_late = time.thread_time() - started > PATIENCE_SECONDS
        return mask

    def fill(self, token_ids: Sequence[int], bias: np.ndarray, repetition: np.ndarray) -> None:
        """Writes the rows for the token after these. Only repetition counts the prompt too."""
        settings = self._request.settings
        counts = np.bincount(np.array(token_ids, int), minlength=len(bias))
        bias -= settings.frequency_penalty * counts + settings.presence_penalty * (counts > 0)
        bias[self._biased[:, 0].astype(int)] += self._biased[:, 1]
        if settings.repetition_penalty != 1:
            repetition[[*self._request.prompt_ids, *token_ids]] = settings.repetition_penalty
        self.begin(token_ids)
        if self._mask:
            bits = np.frombuffer(self._mask.result(), np.uint8)
            bias[np.unpackbits(bits, count=len(bias), bitorder="little") == 0] = -np.inf

    def check(self) -> None:
        """Raises if the matcher gave up, since the end that it then forces is no answer."""
        if self._matcher and self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise UserError(f"The JSON schema could not be followed: {cause:.300}")
