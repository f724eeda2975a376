"""Samples batches of requests on the caller's thread, and decides how large a cache they get."""

import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import cast

from reef_jax.core import hosts
from reef_jax.core.errors import UserError
from reef_jax.core.records import Completion, Metrics, Request
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.sharding import bucket, round_up, shards
from reef_jax.sampling.cache import TABLE_MULTIPLE, CacheShape, page_bytes
from reef_jax.sampling.held_weights import HeldWeights
from reef_jax.sampling.pages import PAGE, pages_for
from reef_jax.sampling.scheduler import Capacity, Generation, Scheduler
from reef_jax.sampling.slots import Decode, Reply
from reef_jax.sampling.steering import MatcherFor

MOST_ALTERNATIVES = 20
MEMORY_SHARE = 0.4  # Of a device, for the cache, unless sampling.cache_tokens says otherwise.
ROUNDS_BETWEEN_STOPS = 16
SPARE_PAGES = 64  # So that longer prompts in a later batch need no new compile.
USUAL_CONTEXT = 4096
NO_WEIGHTS = HeldWeights({})


def default_cache_tokens(policy: Policy, device_bytes: int) -> int:
    pages = int(MEMORY_SHARE * device_bytes) // page_bytes(policy.settings)
    return pages * PAGE * shards(policy.settings.mesh, "batch")


@dataclass(frozen=True)
class Sampler:
    """A model's sampler. It holds no weights and no cache: each batch makes a scheduler."""

    policy: Policy
    end_ids: tuple[int, ...]
    decode: Decode
    max_slots: int
    cache_tokens: int = 1 << 40  # The most. One reply always fits on each shard.
    unrolls: bool = False  # It decodes from a copy of the layers. See `held_weights`.
    overlaps: bool = False  # A chunk is queued before the last one is read.
    usage: Counter[str] = field(default_factory=Counter, compare=False)
    largest: Counter[int] = field(default_factory=Counter, compare=False)  # Pool, by table.

    def generate(self, weights: Weights, requests: Sequence[Request]) -> list[Completion]:
        """Completions in the order of `requests`. Equal prompts are computed and stored once."""
        pipeline = self.pipeline()
        return pipeline.finish(weights, pipeline.submit(requests))

    def pipeline(self) -> "Pipeline":
        return Pipeline(self)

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

    def scheduler(self, capacity: Capacity, matcher_for: MatcherFor = NotImplemented) -> Scheduler:
        parts = self.policy, self.end_ids, self.decode, capacity, self.usage, matcher_for
        return Scheduler(*parts, unrolls=self.unrolls, overlaps=self.overlaps)

    def for_batch(self, requests: Sequence[Request]) -> Capacity:
        """Room for every slot's longest reply, if the memory allows it.

        The pages that are used depend on this batch alone, so that a resumed run rounds exactly as
        an unbroken one. The array that holds them never shrinks, which would need new compiles.
        """
        slots = -(-min(bucket(len(requests)), self.max_slots) // self._shards)
        reply = max(request.settings.max_new_tokens for request in requests)
        lengths = heapq.nlargest(slots, map(len, {request.prompt_ids for request in requests}))
        prompts, longest = sum(map(pages_for, lengths)), pages_for(lengths[0] + reply)
        pages = slots * (pages_for(reply) + 2) + prompts + 1
        table = bucket(longest, smallest=TABLE_MULTIPLE, per_doubling=1)
        most = max(self._most_pages, longest + 1)
        roomy = min(bucket(pages + prompts // 4 + SPARE_PAGES, per_doubling=4), most)
        if min(pages, most) > self.largest[table]:
            self.largest[table] = roomy
        # Beside the arithmetic, a call costs a CPU far less than an accelerator.
        prefill, chunk = (512, 4) if self.policy.settings.platform == "cpu" else (4096, 8)
        shape = CacheShape(self.largest[table], table)
        return Capacity(slots, min(pages, most), shape, prefill, chunk)

    def served_context(self, wanted: int) -> int:
        """0 wants as much as the model and one shard's cache can hold."""
        most = max(1, self._most_pages - 2) * PAGE
        return min(wanted or most, self.policy.settings.architecture.context)

    def for_conversations(self, *, context: int, prefill_tokens: int) -> Capacity:
        """A CPU's memory has other uses. So it holds one conversation of any length, not many."""
        slots, each = (
            -(-self.max_slots // self._shards),
            pages_for(context or self.served_context(0)),
        )
        is_sparing = not context and self.policy.settings.platform == "cpu"
        usual = min(each, pages_for(USUAL_CONTEXT)) if is_sparing else each
        pages = min(max(slots * (usual + 1) + 1, each + 2), max(self._most_pages, each + 1))
        alternatives = min(MOST_ALTERNATIVES, self.policy.usable_ids)
        shape = CacheShape(pages, round_up(each, TABLE_MULTIPLE), alternatives)
        return Capacity(slots, pages, shape, prefill_tokens, is_interactive=True)

    @property
    def _shards(self) -> int:
        return shards(self.policy.settings.mesh, "batch")

    @property
    def _most_pages(self) -> int:
        return self.cache_tokens // PAGE // self._shards

    def take_metrics(self) -> Metrics:
        """Of the sampling since the last time that this was asked."""
        used = self.usage.copy()
        self.usage.clear()
        stale: Metrics = {}
        if used["ahead"]:
            stale = {
                "staleness/max": used["oldest"],
                "staleness/mean": used["age"] / used["replies"],
            }
        if not all(used[name] for name in ("steps", "slots", "rows")):
            return stale
        return stale | {
            "sampler/decode_steps": used["steps"],
            "sampler/slot_use": used["tokens"] / used["slots"],
            "sampler/row_use": used["tokens"] / used["rows"],
            "sampler/cache_tokens": used["in_use"] / used["steps"],
            "sampler/held_tokens": used["held"] / used["steps"],
            "sampler/prefill_calls": used["prefill_calls"],
            "sampler/preempted": used["preempted"],
        }


class Pipeline:
    """Batches in order. While one is awaited, later ones take the slots that it leaves.

    An unfinished reply keeps its cache, and goes on under the weights of the next `finish`.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._version = sampler, 0
        self._scheduler: Scheduler | None = None
        self._new: list[Generation] = []

    def submit(
        self,
        requests: Sequence[Request],
        on_done: Callable[[int, Completion], None] = lambda at, completion: None,
    ) -> list[Generation]:
        def report(at: int, future: Future[Completion]) -> None:
            if not (future.cancelled() or future.exception()):
                on_done(at, future.result())

        for request in requests:
            self._sampler.check_fit(request.prompt_ids, request.settings.max_new_tokens)
        jobs = [Generation(NO_WEIGHTS, Reply(request)) for request in requests]
        for at, job in enumerate(jobs):
            job.future.add_done_callback(functools.partial(report, at))
        self._new += sorted(jobs, key=lambda job: job.reply.request.prompt_ids)
        return jobs

    def finish(self, weights: Weights, jobs: Sequence[Generation]) -> list[Completion]:
        self._version += 1
        held = HeldWeights(weights, self._version)
        unfinished, completions = self._take_on(), []
        for job in unfinished:
            job.held = held
        # Several hosts agree to stop through a collective, which waits for the queued chunk.
        period = ROUNDS_BETWEEN_STOPS if self._sampler.overlaps and hosts.cluster else 1
        rounds = itertools.count()
        try:
            for job in jobs:
                while self._scheduler and not job.future.done():
                    if next(rounds) % period == 0:
                        hosts.check_stop()
                    self._scheduler.advance()
                completions.append(job.future.result())
        finally:
            for job in unfinished:  # Or these weights would stay in memory during the update.
                job.held = NO_WEIGHTS
        ages = list(map(self.age_of, jobs))
        usage = self._sampler.usage
        usage.update(
            age=sum(ages), replies=len(ages), ahead=self._version > 1 or len(unfinished) > len(jobs)
        )
        usage["oldest"] = max([usage["oldest"], *ages])
        if self._scheduler and self._scheduler.is_idle:
            self._scheduler = None
        return completions

    def age_of(self, job: Generation) -> int:
        """How many later sets of weights have come since the reply began."""
        return self._version - cast(int, job.first_label)

    def _take_on(self) -> list[Generation]:
        """If the new requests need a larger cache, those under way are computed again in it."""
        new, self._new = self._new, []
        jobs = [*(self._scheduler.unfinished() if self._scheduler else ()), *new]
        if not new:
            return jobs
        needed = self._sampler.for_batch([job.reply.request for job in jobs])
        if not (self._scheduler and self._scheduler.make_room_for(needed)):
            self._scheduler = None  # The old cache goes before the new one comes.
            self._scheduler, new = self._sampler.scheduler(needed), jobs
        for job in new:
            self._scheduler.submit(job)
        return jobs
