"""Keeps the decode loop's slots full: requests join and leave between chunks.

A scheduler holds one set of weights for life, so no cache entry can outlive the weights that made
it. `conversations` does the same job for a server, whose weights and prompts keep changing.
"""

from collections import deque
from typing import Any

import numpy as np

from reef_jax.core.buckets import bucket
from reef_jax.core.errors import UserError
from reef_jax.core.records import Completion, Request
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.sharding import shards
from reef_jax.model.weights import in_compute_type
from reef_jax.sampling.cache import CacheShape, Seating
from reef_jax.sampling.decode import CHUNK_TOKENS
from reef_jax.sampling.programs import programs_for
from reef_jax.sampling.replies import Decode, Reply
from reef_jax.sampling.slots import SlotTable

SMALLEST_PREFILL = 32
REFILL_TOKENS = 8  # In a chunk, while requests wait for the slots that finish.


class Scheduler:
    def __init__(
        self,
        policy: Policy,
        weights: Weights,
        shape: CacheShape,
        end_ids: tuple[int, ...],
        decode: Decode,
    ) -> None:
        self._shape = shape
        self._prefill_rows = shards(policy.settings.mesh, "batch")
        self._programs = programs_for(policy, end_ids, shape)
        self._weights = in_compute_type(policy, weights)
        self._cache = self._programs.empty_cache()
        self._waiting: deque[tuple[int, Request]] = deque()
        self._running: dict[int, int] = {}  # Each slot's ticket.
        self._entries: dict[tuple[int, ...], int] = {}  # Each stored prompt's place in the pool.
        self._taken = np.zeros((shape.prefixes, shape.seats), bool)
        self._slots = SlotTable(shape.slots, end_ids, decode)
        self._seating: Any = empty_seating(shape)

    def submit(self, ticket: int, request: Request) -> None:
        # JAX clamps an index that is out of range, so an overrun would corrupt silently.
        prompt, new = len(request.prompt_ids), request.settings.max_new_tokens
        if not (0 < prompt <= self._shape.prefix_tokens + 1 and 0 < new <= self._shape.new_tokens):
            raise UserError(
                f"A {prompt}-token prompt with {new} new tokens does not fit a cache for 1 to "
                f"{self._shape.prefix_tokens + 1} prompt tokens and 1 to "
                f"{self._shape.new_tokens} new ones."
            )
        self._waiting.append((ticket, request))

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def advance(self) -> dict[int, Completion]:
        """Admits what fits, decodes one chunk, and returns what finished, by ticket."""
        self._prefill(self._admit())
        limit = REFILL_TOKENS if self._waiting else CHUNK_TOKENS
        self._cache, chunk = self._programs.decode_chunk(
            self._weights, self._cache, self._slots.state, self._seating, np.int32(limit)
        )
        self._slots.take(chunk)
        finished = {}
        for slot, ticket in list(self._running.items()):
            if completion := self._slots.completion(slot):
                finished[ticket] = completion
                self._release(slot)
        return finished

    def _admit(self) -> dict[int, tuple[int, ...]]:
        """Seats requests in order of arrival. Returns the prefixes to compute, by pool entry."""
        to_compute = {}
        free_slots = [slot for slot in range(self._shape.slots) if slot not in self._running]
        while self._waiting and free_slots:
            prefix = self._waiting[0][1].prompt_ids[:-1]
            if prefix not in self._entries:
                unread = np.flatnonzero(~self._taken.any(axis=1))
                if not len(unread):
                    break
                entry = int(unread[0])
                self._entries = {old: at for old, at in self._entries.items() if at != entry}
                self._entries[prefix], to_compute[entry] = entry, prefix
                self._seating.prefix_lengths[entry] = len(prefix)
            if self._taken[self._entries[prefix]].all():
                break
            self._seat(free_slots.pop(0), self._entries[prefix], *self._waiting.popleft())
        return to_compute

    def _seat(self, slot: int, entry: int, ticket: int, request: Request) -> None:
        seat = np.argmin(self._taken[entry])
        self._taken[entry, seat] = True
        self._seating.prefix[slot], self._seating.seat[slot] = entry, seat
        self._seating.readers[entry, seat] = slot
        self._running[slot] = ticket
        self._slots.start(slot, Reply(request))

    def _release(self, slot: int) -> None:
        del self._running[slot]
        self._slots.stop(slot)
        self._taken[self._seating.prefix[slot], self._seating.seat[slot]] = False

    def _prefill(self, prefixes: dict[int, tuple[int, ...]]) -> None:
        by_length = sorted(prefixes, key=lambda entry: len(prefixes[entry]))
        for start in range(0, len(by_length), self._prefill_rows):
            batch = by_length[start : start + self._prefill_rows]
            width = bucket(len(prefixes[batch[-1]]), smallest=SMALLEST_PREFILL)
            tokens = np.zeros((self._prefill_rows, min(width, self._shape.prefix_tokens)), np.int32)
            entries = np.full(self._prefill_rows, self._shape.prefixes, np.int32)
            for row, entry in enumerate(batch):
                tokens[row, : len(prefixes[entry])], entries[row] = prefixes[entry], entry
            computed = self._programs.prefill(self._weights, tokens)
            self._cache = self._programs.store_prefixes(self._cache, computed, entries)


def empty_seating(shape: CacheShape) -> Seating:
    sizes = (shape.slots, shape.slots, (shape.prefixes, shape.seats), shape.prefixes)
    return Seating._make(np.zeros(size, np.int32) for size in sizes)
