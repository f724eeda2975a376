"""The host's side of the decode loop: each slot's settings, and the reply that grows in it."""

import functools
from typing import Any

import jax
import numpy as np

from reef_jax.core.errors import RunError
from reef_jax.core.records import Completion
from reef_jax.sampling.decode import Chunk, Slots
from reef_jax.sampling.replies import Decode, Reply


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
