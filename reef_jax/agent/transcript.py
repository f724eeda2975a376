"""One episode's calls of the model and of tools, within its limits, whichever loop makes them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ml_collections import ConfigDict

from reef_jax.agent.episodes import Ending, Log
from reef_jax.agent.harness import Preferences
from reef_jax.agent.tools import Tool, run_call
from reef_jax.core.endpoint import ChatReply, ChatRequest, Endpoint, Json
from reef_jax.core.errors import RunError, is_about_context
from reef_jax.core.records import Message


@dataclass
class Transcript:
    config: ConfigDict
    preferences: Preferences
    endpoint: Endpoint
    tools: Mapping[str, Tool]
    seed: int
    deadline: float
    log: Log
    messages: list[Message] = field(default_factory=list)
    replies: list[ChatReply] = field(default_factory=list)

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self.log({"event": "message", **message})

    def ask(
        self,
        messages: Sequence[Message],
        schemas: Sequence[Json] = (),
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> ChatReply:
        sampling, preferences = self.config.sampling, self.preferences
        if len(self.replies) >= _least(self.config.agent.max_steps, preferences.max_steps):
            raise Ending("step_limit")
        temperatures = (temperature, preferences.temperature, sampling.temperature)
        request = ChatRequest(
            list(messages),
            schemas,
            max_tokens=_least(sampling.max_new_tokens, preferences.max_tokens, max_tokens),
            temperature=next(each for each in temperatures if each is not None),
            seed=self.seed + len(self.replies),
        )
        try:
            future = self.endpoint.submit(request)
            self.replies.append(future.result(max(0.0, self.deadline - time.monotonic())))
        except TimeoutError as error:
            future.cancel()
            # An endpoint that never answered says nothing about the harness.
            if not self.replies:
                raise RunError("The model did not answer within agent.timeout.") from error
            raise Ending("timeout") from error
        except Exception as error:
            if is_about_context(error):
                raise Ending("context") from error
            raise
        return self.replies[-1]

    def call(self, call: Json, note: str = "") -> str:
        result = run_call(self.tools, call) + note
        self.add({"role": "tool", "tool_call_id": call.get("id", ""), "content": result})
        if time.monotonic() >= self.deadline:
            raise Ending("timeout")
        return result


def _least(*limits: int | None) -> int:
    return min(filter(None, limits))
