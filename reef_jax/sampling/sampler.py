"""Samples a batch of requests with any weights, in a cache sized for that batch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from reef_jax.core import preemption
from reef_jax.core.buckets import bucket, round_up
from reef_jax.core.errors import UserError
from reef_jax.core.records import Completion, Request
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.sharding import shards
from reef_jax.sampling.cache import CacheShape
from reef_jax.sampling.replies import Decode
from reef_jax.sampling.scheduler import Scheduler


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
            preemption.check()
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
        seats = min(bucket(max(readers.values())), slots)
        # With a queue, spare entries let new groups start while old ones wait for a straggler.
        busy_entries = 2 * -(-slots * len(readers) // len(requests))
        return CacheShape(
            slots=slots,
            prefixes=round_up(min(bucket(min(len(readers), busy_entries)), slots), row_shards),
            seats=seats,
            prefix_tokens=bucket(max(map(len, readers)), smallest=64, per_doubling=1),
            new_tokens=bucket(max(r.settings.max_new_tokens for r in requests), smallest=32),
        )
