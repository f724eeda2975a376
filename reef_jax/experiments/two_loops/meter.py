"""Counts what an arm spends at its endpoints, so that no recipe reports on itself."""

import dataclasses
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from reef_jax.core.endpoint import ChatReply, ChatRequest, Delta, then
from reef_jax.model.decoder import Weights, costs_of
from reef_jax.sampling.local_endpoint import LocalEndpoint

# `uncounted_calls` went to a model at a URL, whose FLOPs are unknown.
COSTS = (
    *("rollouts", "policy_tokens", "proposer_tokens", "trained_tokens"),
    *("flops", "uncounted_calls", "seconds"),
)


class Meter:
    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()
        self._lock, self._since = threading.Lock(), time.monotonic()

    def add(self, **costs: int) -> None:
        with self._lock:
            self._spent.update(costs)

    def read(self) -> dict[str, float]:
        """All since the last reading."""
        with self._lock:
            spent, self._spent = self._spent, Counter()
            began, self._since = self._since, time.monotonic()
        return {**spent, "seconds": self._since - began}


@dataclass(frozen=True)
class MeteredEndpoint:
    endpoint: Any
    meter: Meter
    role: str  # policy or proposer.

    def submit(
        self, request: ChatRequest, on_delta: Callable[[Delta], None] | None = None
    ) -> Future[ChatReply]:
        return then(self.endpoint.submit(request, on_delta), self._count)

    def count_tokens(self, request: ChatRequest) -> int:
        return self.endpoint.count_tokens(request)

    def holding(self, weights: Weights) -> "MeteredEndpoint":
        return dataclasses.replace(self, endpoint=self.endpoint.holding(weights))

    def _count(self, reply: ChatReply) -> ChatReply:
        self.meter.add(**{f"{self.role}_tokens": reply.prompt_tokens + reply.completion_tokens})
        if isinstance(self.endpoint, LocalEndpoint):
            computed = reply.prompt_tokens - reply.cached_tokens, reply.completion_tokens
            self.meter.add(flops=costs_of(self.endpoint.policy).forward_flops(*computed))
        else:
            self.meter.add(uncounted_calls=1)
        return reply
