"""What a request does to its next token's logits: penalties, biases and a grammar.

The host works it out for each token, so a batch with such a request decodes one token at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from reef_jax.core.errors import RunError
from reef_jax.core.records import Request

MatcherFor = Callable[[str], Any]


class Steering:
    def __init__(self, request: Request, matcher_for: MatcherFor) -> None:
        self._request, self._consumed = request, 0
        self._biased = np.array(request.settings.logit_bias).reshape(-1, 2)
        self._matcher = request.settings.grammar and matcher_for(request.settings.grammar)

    def fill(self, token_ids: Sequence[int], bias: np.ndarray, repetition: np.ndarray) -> None:
        """Writes the rows for the token after these. Only repetition counts the prompt too."""
        settings = self._request.settings
        counts = np.bincount(np.array(token_ids, int), minlength=len(bias))
        bias -= settings.frequency_penalty * counts + settings.presence_penalty * (counts > 0)
        bias[self._biased[:, 0].astype(int)] += self._biased[:, 1]
        if settings.repetition_penalty != 1:
            repetition[[*self._request.prompt_ids, *token_ids]] = settings.repetition_penalty
        if self._matcher:
            self._matcher.consume_tokens(list(token_ids[self._consumed :]))
            self._consumed = len(token_ids)
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            bias[np.unpackbits(bits, count=len(bias), bitorder="little") == 0] = -np.inf

    def check(self) -> None:
        """A matcher that has given up allows only the end, which would look like an answer."""
        if self._matcher and self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise RunError(f"The JSON schema could not be followed: {cause:.300}")
