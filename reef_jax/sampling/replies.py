"""Collects a request's tokens between chunks, and decides on the host when and why it is over."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from reef_jax.core.records import Alternatives, Completion, Request

Decode = Callable[..., str]  # Of token ids. A request's stop strings, if any, come as `stop`.


@dataclass
class Reply:
    request: Request
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)
    cached_tokens: int = 0

    def completion(self, end_ids: Sequence[int], decode: Decode) -> Completion | None:
        """None while the reply goes on."""
        ended = self.token_ids[-1] in end_ids
        is_over = ended or len(self.token_ids) >= self.request.settings.max_new_tokens
        body = self.token_ids[:-1] if ended else self.token_ids
        if self.request.settings.stop and (stopped := self._cut_at_stop_string(body, decode)):
            return stopped
        if not is_over:
            return None
        return self._first(len(self.token_ids), decode(body), "stop" if ended else "length")

    def _first(
        self,
        count: int,
        text: str,
        finish_reason: Literal["stop", "length"],
        stop_string: str | None = None,
    ) -> Completion:
        tokens, logprobs = tuple(self.token_ids[:count]), tuple(self.logprobs[:count])
        alternatives = tuple(self.alternatives[:count])
        return Completion(
            tokens, logprobs, text, finish_reason, stop_string, alternatives, self.cached_tokens
        )

    def _cut_at_stop_string(self, body: list[int], decode: Decode) -> Completion | None:
        """Keeps the tokens up to the one that completes the first stop string."""
        settings = self.request.settings
        # A stop string counts only if it ends after `min_new_tokens`.
        protected = len(decode(body[: settings.min_new_tokens]))

        def stops_in(count: int) -> list[tuple[int, str]]:
            text = decode(body[:count])
            found = [(text.find(s, max(0, protected - len(s) + 1)), s) for s in settings.stop]
            return [(at, stop) for at, stop in found if at >= 0]

        if not stops_in(len(body)):
            return None
        count = bisect.bisect_left(range(len(body)), True, key=lambda n: bool(stops_in(n)))
        at, stop = min(stops_in(count))
        return self._first(count, decode(body[:count])[:at], "stop", stop)
