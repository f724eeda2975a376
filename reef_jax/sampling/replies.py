"""Collects a request's tokens between chunks, and decides on the host when and why it is over."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from reef_jax.core.records import Completion, Request

Decode = Callable[[Sequence[int]], str]


@dataclass
class Reply:
    request: Request
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def completion(self, end_ids: Sequence[int], decode: Decode) -> Completion | None:
        """None while the reply goes on."""
        ended = self.token_ids[-1] in end_ids
        is_over = ended or len(self.token_ids) >= self.request.settings.max_new_tokens
        body = self.token_ids[:-1] if ended else self.token_ids
        if self.request.settings.stop and (stopped := self._cut_at_stop_string(body, decode)):
            return stopped
        if not is_over:
            return None
        return Completion(
            tuple(self.token_ids), tuple(self.logprobs), decode(body), "stop" if ended else "length"
        )

    def _cut_at_stop_string(self, body: list[int], decode: Decode) -> Completion | None:
        """Keeps the tokens up to the one that completes the first stop string."""
        settings = self.request.settings
        # A stop string counts only if it ends after `min_new_tokens`.
        protected = len(decode(body[: settings.min_new_tokens]))

        def stop_in(count: int) -> int | None:
            text = decode(body[:count])
            found = (text.find(stop, max(0, protected - len(stop) + 1)) for stop in settings.stop)
            return min((at for at in found if at >= 0), default=None)

        if stop_in(len(body)) is None:
            return None
        count = bisect.bisect_left(range(len(body)), True, key=lambda n: stop_in(n) is not None)
        text = decode(body[:count])[: stop_in(count)]
        return Completion(tuple(body[:count]), tuple(self.logprobs[:count]), text, "stop")
