"""OpenAI's chat completions: bodies in, and bodies and stream events out."""

import json
import time
from typing import Annotated, Any, Literal

from pydantic import Field

from reef_jax.core.endpoint import ChatReply, ChatRequest, Delta, Json
from reef_jax.serving.service import MAX_MESSAGES, ProviderBody, checked

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[list[Stop], Field(max_length=16)]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopP = Annotated[float, Field(ge=0, le=1)]
# Fields that would change the sampling, and the values at which they do not.
HARMLESS: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "min_p": [0],
    "typical_p": [1],
    "best_of": [1],
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "tool_choice": ["auto", "none"],
    "modalities": [["text"]],
    "functions": [[]],
    "stop_token_ids": [[]],
    "ignore_eos": [False],
    "continue_final_message": [False],
    **{name: [] for name in ("guided_json", "guided_regex", "guided_choice", "guided_grammar")},
    "structured_outputs": [],
}


class ContentPart(ProviderBody):
    type: str
    text: str = ""


class Call(ProviderBody):
    class Function(ProviderBody):
        name: str
        arguments: str | dict[str, Any] = ""

    id: str = ""
    function: Function


class OpenAiMessage(ProviderBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] = ""
    reasoning_content: str = ""
    reasoning: Any = ""  # The name that vLLM and OpenRouter give it.
    tool_calls: list[Call] = []
    tool_call_id: str = ""
    name: str = ""


class OpenAiTool(ProviderBody):
    class Function(ProviderBody):
        name: str

    function: Function


class ChatBody(ProviderBody):
    class StreamOptions(ProviderBody):
        include_usage: bool = False

    model: str = ""
    messages: Annotated[list[OpenAiMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[OpenAiTool] = []
    n: Literal[1] = 1  # A receipt grades one sample.
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    stop: Stop | Stops | None = None
    seed: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    chat_template_kwargs: dict[str, Any] = {}
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


def _message(message: OpenAiMessage) -> Json:
    content = message.content
    calls = [
        {"id": call.id, "type": "function", "function": _function(call.function)}
        for call in message.tool_calls
    ]
    rest = message.model_dump(exclude={"role", "content", "reasoning"}) | {"tool_calls": calls}
    if isinstance(message.reasoning, str):
        rest["reasoning_content"] = message.reasoning_content or message.reasoning
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
        **{name: value for name, value in rest.items() if value},
    }


def _function(function: Call.Function) -> Json:
    arguments = function.arguments
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"name": function.name, "arguments": text}


def event(data: Any, name: str = "") -> bytes:
    return (f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n").encode()


class OpenAiChat:
    """One call. What a proxied provider sent goes to the client as it came."""

    def __init__(self, raw: Json, call_id: str, default_model: str) -> None:
        body = self._body = checked(ChatBody, raw)
        self._identity = {
            "id": f"chatcmpl-{call_id}",
            "created": int(time.time()),
            "model": body.model or default_model,
        }
        self._has_begun = self._is_proxied = False
        parts = (p for m in body.messages if isinstance(m.content, list) for p in m.content)
        extras = [f"content of type {part.type!r:.40}" for part in parts if part.type != "text"]
        extras += [
            f"{name}={raw[name]!r:.60}"
            for name, harmless in HARMLESS.items()
            if raw.get(name) not in [None, *harmless]
        ]
        self.request = ChatRequest(
            messages=list(map(_message, body.messages)),
            tools=() if raw.get("tool_choice") == "none" else raw.get("tools") or (),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            min_tokens=body.min_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=None if body.top_k is None else max(0, body.top_k),
            stop=[body.stop] if isinstance(body.stop, str) else body.stop,
            seed=body.seed,
            top_logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
            template_options=body.chat_template_kwargs,
            original=raw
            | ({"stream": False} if raw.get("stream") and raw["stream"] is not True else {}),
            extras=extras,
        )

    def whole(self, reply: ChatReply) -> Json:
        if reply.original:
            return {name: value for name, value in reply.original.items() if name != "training"}
        message = reply.message() | ({"content": reply.text or None} if reply.tool_calls else {})
        choice = self._choice(reply.logprobs, reply.finish_reason, message=message)
        body = {**self._identity, "object": "chat.completion", "choices": [choice]}
        return self._with_token_ids(body, reply) | {"usage": _usage(reply)}

    def piece(self, delta: Delta) -> list[bytes]:
        if delta.original is not None:
            self._is_proxied = True
            self._identity |= {k: v for k, v in delta.original.items() if k in self._identity}
            # A reef server upstream has a receipt of its own, which means nothing here.
            return [] if "reef" in delta.original else [event(delta.original)]
        change = {"reasoning_content": delta.reasoning, "content": delta.text}
        change = {name: text for name, text in change.items() if text}
        return [*self._begin(), event(self._chunk(self._choice(delta.logprobs, delta=change)))]

    def end(self, reply: ChatReply, receipt: str | None) -> list[bytes]:
        events = []
        if not self._is_proxied:
            events += self._begin()
            if calls := [{"index": at, **call} for at, call in enumerate(reply.tool_calls)]:
                events.append(event(self._chunk(self._choice((), delta={"tool_calls": calls}))))
            last = self._chunk(self._choice((), reply.finish_reason, delta={}))
            events.append(event(self._with_token_ids(last, reply)))
            if self._body.stream_options.include_usage:
                events.append(event(self._chunk() | {"usage": _usage(reply)}))
        if receipt:
            events.append(event(self._chunk() | {"reef": {"agent_record_id": receipt}}))
        return [*events, b"data: [DONE]\n\n"]

    def failure(self, envelope: Json) -> bytes:
        return event(envelope)

    def _begin(self) -> list[bytes]:
        had_begun, self._has_begun = self._has_begun, True
        opening = self._choice((), delta={"role": "assistant", "content": ""})
        return [] if had_begun else [event(self._chunk(opening))]

    def _chunk(self, *choices: Json) -> Json:
        return {**self._identity, "object": "chat.completion.chunk", "choices": list(choices)}

    def _choice(self, logprobs: Any, finish_reason: str | None = None, **content: Json) -> Json:
        listed = {"content": list(logprobs)} if logprobs else None
        return {"index": 0, **content, "logprobs": listed, "finish_reason": finish_reason}

    def _with_token_ids(self, body: Json, reply: ChatReply) -> Json:
        if self._body.return_token_ids and reply.sampled:
            body["prompt_token_ids"] = reply.sampled.prompt_ids
            body["choices"][0]["token_ids"] = reply.sampled.token_ids
        return body


def _usage(reply: ChatReply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }
