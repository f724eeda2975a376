"""The `Endpoint` that is our own engine, holding one set of weights."""

import dataclasses
import functools
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from reef_jax.core.chat import Chat
from reef_jax.core.endpoint import ChatReply, ChatRequest, Delta, Json, then
from reef_jax.core.errors import ContextError, UserError
from reef_jax.core.records import Completion, Request, SamplingSettings, Stream
from reef_jax.core.reply_format import ReplyFormat, as_reply
from reef_jax.model.policy import Policy, Weights
from reef_jax.sampling.engine import Engine
from reef_jax.sampling.scheduler import Generation, HeldWeights
from reef_jax.sampling.slots import GrowingText, Reply

COLDEST = 1e-5  # Below this, a temperature is greedy: dividing by it could overflow.


@dataclass(frozen=True)
class LocalEndpoint:
    engine: Engine
    policy: Policy
    chat: Chat
    defaults: SamplingSettings
    context: int
    held: HeldWeights

    def submit(
        self, request: ChatRequest, on_delta: Callable[[Delta], None] | None = None
    ) -> Future[ChatReply]:
        prompt = self._encode(request, self.context - 1)
        settings = self._settings(request, len(prompt))
        seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
        sampling = Request(prompt, settings, (Stream.SERVED, seed))
        writer = _Writer(self.chat, request, sampling, on_delta)
        job = Generation(self.held, Reply(sampling), writer.progress if on_delta else None)
        reply = then(job.future, writer.finish)
        self.engine.submit(job)
        return reply

    def holding(self, weights: Weights) -> "LocalEndpoint":
        """The same engine, with other weights."""
        return dataclasses.replace(self, held=self.engine.hold(self.policy, weights))

    def count_tokens(self, request: ChatRequest) -> int:
        # Clients count in order to learn that a conversation has outgrown the context.
        return len(self._encode(request, 16 * self.context))

    def _encode(self, request: ChatRequest, max_tokens: int) -> tuple[int, ...]:
        if request.extras:
            raise UserError(f"This server does not support {request.extras[0]}.")
        prompt = self.chat.encode(
            request.messages, request.tools, request.template_options, max_tokens=max_tokens
        )
        if not prompt:
            raise UserError("The messages make an empty prompt.")
        return prompt

    def _settings(self, request: ChatRequest, prompt_tokens: int) -> SamplingSettings:
        room = self.context - prompt_tokens
        limit = request.max_tokens or min(self.defaults.max_new_tokens, room)
        if limit > room:
            raise ContextError(
                f"The prompt's {prompt_tokens} tokens and max_tokens={limit} exceed the context of "
                f"{self.context} tokens. Shorten the prompt, or ask for at most {room}."
            )
        given: dict[str, Any] = {
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k,
            "min_new_tokens": request.min_tokens,
            "stop": None if request.stop is None else tuple(request.stop),
            "alternatives": request.top_logprobs,
        }
        chosen = dataclasses.replace(
            self.defaults, **{k: v for k, v in given.items() if v is not None}
        )
        return dataclasses.replace(
            chosen,
            max_new_tokens=limit,
            min_new_tokens=min(chosen.min_new_tokens, limit),
            temperature=chosen.temperature if chosen.temperature >= COLDEST else 0.0,
        )


class _Writer:
    """Turns one request's tokens into deltas and a reply."""

    def __init__(
        self,
        chat: Chat,
        request: ChatRequest,
        sampling: Request,
        on_delta: Callable[[Delta], None] | None,
    ) -> None:
        self._chat, self._sampling, self._on_delta = chat, sampling, on_delta
        self._wants_logprobs = request.top_logprobs is not None
        opens_reasoning = chat.opens_reasoning(sampling.prompt_ids)
        self._format = ReplyFormat(opens_reasoning, request.tools, sampling.settings.stop)
        self._text = GrowingText()
        self._sent_reasoning = self._sent_text = self._sent_tokens = 0

    def progress(self, reply: Reply) -> None:
        decode = functools.partial(self._chat.decode, stop=self._sampling.settings.stop)
        self._send(*self._format.so_far(self._text.of(reply.token_ids, decode)), reply)

    def finish(self, completion: Completion) -> ChatReply:
        reply = as_reply(self._sampling, completion, self._format)
        self._send(reply.reasoning, reply.text, completion)
        return dataclasses.replace(reply, logprobs=self._logprobs(completion, 0))

    def _send(self, reasoning: str, text: str, drawn: Reply | Completion) -> None:
        if self._on_delta is None:
            return
        logprobs = self._logprobs(drawn, self._sent_tokens)
        delta = Delta(text[self._sent_text :], reasoning[self._sent_reasoning :], logprobs)
        self._sent_text += len(delta.text)
        self._sent_reasoning += len(delta.reasoning)
        self._sent_tokens = len(drawn.token_ids)
        if delta.text or delta.reasoning or delta.logprobs:
            self._on_delta(delta)

    def _logprobs(self, drawn: Reply | Completion, start: int) -> list[Json]:
        if not self._wants_logprobs:
            return []
        others = drawn.alternatives or [()] * len(drawn.token_ids)
        return [
            self._entry(drawn.token_ids[at], drawn.logprobs[at])
            | {"top_logprobs": [self._entry(*other) for other in others[at]]}
            for at in range(start, len(drawn.token_ids))
        ]

    def _entry(self, token_id: int, logprob: float) -> Json:
        raw = self._chat.token_bytes(token_id)
        return {"token": raw.decode(errors="replace"), "bytes": list(raw), "logprob": logprob}
