"""The host side of sampling a batch: requests join and leave the slots between chunks.

A scheduler holds one set of weights for life, so no cache entry can outlive the weights that made
it. `engine` does the same job for a server, whose weights and prompts keep changing.
"""

import bisect
import functools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np

from reef_jax.core import hosts
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.records import Alternatives, Completion, Request
from reef_jax.model.policy import Policy, Weights, in_compute_type
from reef_jax.model.sharding import bucket, round_up, shards
from reef_jax.sampling.cache import CacheShape, PrefixMap
from reef_jax.sampling.decode import CHUNK_TOKENS, Chunk, Slots, programs_for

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


class SlotTable:
    def __init__(self, count: int, end_ids: tuple[int, ...], decode: Decode) -> None:
        self._end_ids, self._decode = end_ids, decode
        types = {"active": bool, "temperature": np.float32, "top_p": np.float32}
        columns: dict[str, Any] = {
            name: np.zeros(count, types.get(name, np.int32)) for name in Slots._fields
        }
        columns["key"] = np.zeros((count, 2), np.uint32)
        self.state: Any = Slots(**columns)
        self.replies: dict[int, Reply] = {}

    def start(self, slot: int, reply: Reply, *, held: int = 0) -> None:
        request, settings = reply.request, reply.request.settings
        self.replies[slot] = reply
        start = {
            "active": True,
            "last_token": request.prompt_ids[-1],
            "held": held,
            "length": 0,
            "key": np.random.SeedSequence(request.seed).generate_state(2),
            "temperature": settings.temperature,
            "top_k": min(settings.top_k, np.iinfo(np.int32).max),
            "top_p": settings.top_p,
            "min_length": settings.min_new_tokens,
            "max_length": settings.max_new_tokens,
            "alternatives": settings.alternatives,
        }
        for name, value in start.items():
            getattr(self.state, name)[slot] = value

    def stop(self, slot: int) -> None:
        self.replies.pop(slot, None)
        self.state.active[slot] = False

    def only(self, slots: list[int], width: int) -> Slots:
        """The first `width` slots, with all but these idle."""
        first = Slots._make(column[:width] for column in self.state)
        return first._replace(active=first.active & np.isin(np.arange(width), slots))

    def take(self, chunk: Chunk) -> None:
        """Adds a chunk's tokens to the replies of the slots that it advanced."""
        after, tokens, logprobs, top_ids, top_logprobs = jax.device_get(chunk)
        counts = after.length - self.state.length[: len(after.length)]
        for slot in np.flatnonzero(counts):
            reply, new = self.replies[int(slot)], np.s_[: counts[slot], slot]
            for name in ("active", "last_token", "length"):
                getattr(self.state, name)[slot] = getattr(after, name)[slot]
            reply.token_ids += tokens[new].tolist()
            reply.logprobs += logprobs[new].tolist()
            if wanted := reply.request.settings.alternatives:
                pairs = zip(top_ids[new].tolist(), top_logprobs[new].tolist(), strict=True)
                reply.alternatives += [list(zip(*pair, strict=True))[:wanted] for pair in pairs]

    def completion(self, slot: int) -> Completion | None:
        """None while the slot's reply goes on."""
        reply = self.replies[slot]
        if not np.isfinite(reply.logprobs).all():
            raise RunError("The model gave a non-finite log-prob: its weights have diverged.")
        stop = reply.request.settings.stop
        decode = functools.partial(self._decode, stop=stop) if stop else self._decode
        return reply.completion(self._end_ids, decode)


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
        self._taken = np.zeros((shape.prefixes, shape.lanes), bool)
        self._slots = SlotTable(shape.slots, end_ids, decode)
        self._prefix_map: Any = empty_prefix_map(shape)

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
            self._weights, self._cache, self._slots.state, self._prefix_map, np.int32(limit)
        )
        self._slots.take(chunk)
        finished = {}
        for slot, ticket in list(self._running.items()):
            if completion := self._slots.completion(slot):
                finished[ticket] = completion
                self._release(slot)
        return finished

    def _admit(self) -> dict[int, tuple[int, ...]]:
        """Places requests in order of arrival. Returns the prefixes to compute, by pool entry."""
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
                self._prefix_map.prefix_lengths[entry] = len(prefix)
            if self._taken[self._entries[prefix]].all():
                break
            self._place(free_slots.pop(0), self._entries[prefix], *self._waiting.popleft())
        return to_compute

    def _place(self, slot: int, entry: int, ticket: int, request: Request) -> None:
        lane = np.argmin(self._taken[entry])
        self._taken[entry, lane] = True
        self._prefix_map.prefix[slot], self._prefix_map.lane[slot] = entry, lane
        self._prefix_map.readers[entry, lane] = slot
        self._running[slot] = ticket
        self._slots.start(slot, Reply(request))

    def _release(self, slot: int) -> None:
        del self._running[slot]
        self._slots.stop(slot)
        self._taken[self._prefix_map.prefix[slot], self._prefix_map.lane[slot]] = False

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


def empty_prefix_map(shape: CacheShape) -> PrefixMap:
    sizes = (shape.slots, shape.slots, (shape.prefixes, shape.lanes), shape.prefixes)
    return PrefixMap._make(np.zeros(size, np.int32) for size in sizes)


@dataclass(frozen=True)
class Sampler:
    policy: Policy
    end_ids: tuple[int, ...]
    decode: Decode
    max_slots: int

    def generate(self, weights: Weights, requests: Sequence[Request]) -> list[Completion]:
        """Completions in the order of `requests`. Equal prompts are computed and stored once."""
        if not requests:
            return []
        for request in requests:
            self.check_fit(request.prompt_ids, request.settings.max_new_tokens)
        shape = self.cache_shape(requests)
        scheduler = Scheduler(self.policy, weights, shape, self.end_ids, self.decode)
        for ticket in sorted(range(len(requests)), key=lambda at: requests[at].prompt_ids):
            scheduler.submit(ticket, requests[ticket])
        finished: dict[int, Completion] = {}
        while not scheduler.is_idle:
            hosts.check_stop()
            finished.update(scheduler.advance())
        return [finished[ticket] for ticket in range(len(requests))]

    def check_fit(self, prompt_ids: Sequence[int], max_new_tokens: int) -> None:
        architecture = self.policy.settings.architecture
        if not prompt_ids:
            raise UserError("The prompt is empty.")
        if len(prompt_ids) + max_new_tokens > architecture.context:
            raise UserError(
                f"A {len(prompt_ids)}-token prompt plus max_new_tokens={max_new_tokens} does not "
                f"fit in the model's context of {architecture.context} tokens. Shorten the prompt, "
                "or ask for fewer new tokens."
            )
        if max(prompt_ids) >= architecture.vocabulary:
            raise UserError(
                f"The prompt holds token {max(prompt_ids)}, but the model has only "
                f"{architecture.vocabulary} embeddings. The tokenizer belongs to another model."
            )

    def cache_shape(self, requests: Sequence[Request]) -> CacheShape:
        """Depends on this batch alone, so that a resumed run rounds exactly as an unbroken one."""
        row_shards = shards(self.policy.settings.mesh, "batch")
        readers = Counter(request.prompt_ids[:-1] for request in requests)
        slots = round_up(min(bucket(len(requests)), self.max_slots), row_shards)
        lanes = min(bucket(max(readers.values())), slots)
        # With a queue, spare entries let new groups start while old ones wait for a straggler.
        busy_entries = 2 * -(-slots * len(readers) // len(requests))
        return CacheShape(
            slots=slots,
            prefixes=round_up(min(bucket(min(len(readers), busy_entries)), slots), row_shards),
            lanes=lanes,
            prefix_tokens=bucket(max(map(len, readers)), smallest=64, per_doubling=1),
            new_tokens=bucket(max(r.settings.max_new_tokens for r in requests), smallest=32),
        )
