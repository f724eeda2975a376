"""The endpoint for any OpenAI-compatible URL."""

import dataclasses
import json
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import httpx

from reef_jax.core.endpoint import ChatReply, ChatRequest, Delta, Json
from reef_jax.core.errors import EndpointError, UserError
from reef_jax.core.futures import settle

RECEIPT_HEADER = "x-reef-agent-record-id"
PATH = "/chat/completions"


class HttpEndpoint:
    def __init__(
        self, url: str, *, model: str = "", key_variable: str = "", timeout: float = 600.0
    ) -> None:
        """The key is read from the environment, so that it never reaches `config.json`."""
        self._url, self._model = _completions_url(url), model
        if key_variable and not os.environ.get(key_variable):
            raise UserError(f"The key for {self._url.host} is to be in ${key_variable}: set it.")
        headers = {"authorization": f"Bearer {os.environ[key_variable]}"} if key_variable else {}
        self._client = httpx.Client(
            headers=headers, timeout=timeout, limits=httpx.Limits(max_connections=None)
        )

    def submit(
        self, request: ChatRequest, on_delta: Callable[[Delta], None] | None = None
    ) -> Future[ChatReply]:
        future: Future[ChatReply] = Future()
        body = request.original or _body(request, is_streamed=on_delta is not None)
        body = body | ({"model": self._model} if self._model else {})

        def call() -> None:
            settle(future, lambda: self._call(body, on_delta, future.cancelled))

        threading.Thread(target=call, daemon=True).start()
        return future

    def count_tokens(self, request: ChatRequest) -> int:
        """The protocol has no call for it, so this costs a completion of one token."""
        return self.submit(dataclasses.replace(request, max_tokens=1)).result().prompt_tokens

    def _call(
        self, body: Json, on_delta: Callable[[Delta], None] | None, is_cancelled: Callable[[], bool]
    ) -> ChatReply:
        host = self._url.netloc.decode()
        try:
            with self._client.stream("POST", self._url, json=body) as response:
                if not response.is_success:
                    message = _error_message(response.read().decode(errors="replace"))
                    status = response.status_code
                    raise EndpointError(f"{host} answered {status}: {message}", status)
                if on_delta is None:
                    whole = json.loads(response.read())
                else:
                    whole = _assemble(_chunks(response, is_cancelled), on_delta)
                return _reply(whole, response.headers.get(RECEIPT_HEADER))
        except httpx.HTTPError as error:
            raise EndpointError(f"No answer from {host}: {error!r}") from error
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise EndpointError(f"{host} did not send a chat completion: {error!r}") from error


def _completions_url(url: str) -> httpx.URL:
    """Takes a server's root, its /v1, or the whole path."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise UserError(f"{url!r} is not a URL: {error}") from error
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise UserError(f"{url!r} is not a URL such as http://127.0.0.1:8000/v1.")
    root = parsed.path.rstrip("/").removesuffix(PATH) or "/v1"
    return parsed.copy_with(path=root + PATH)


def _body(request: ChatRequest, *, is_streamed: bool) -> Json:
    names = ("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "seed", "top_logprobs")
    optional = {name: getattr(request, name) for name in names} | {
        "model": request.model or "default",
        "stop": list(request.stop or ()) or None,
        "tools": list(request.tools) or None,
        "logprobs": request.top_logprobs is not None or None,
        "chat_template_kwargs": dict(request.template_options) or None,
    }
    if is_streamed:
        optional |= {"stream": True, "stream_options": {"include_usage": True}}
    present = {name: value for name, value in optional.items() if value is not None}
    return {"messages": list(request.messages), **present}


def _error_message(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])
    except (LookupError, TypeError, ValueError):
        return text[:500]


def _chunks(response: httpx.Response, is_cancelled: Callable[[], bool]) -> Iterator[Json]:
    # Split as bytes: text would also break at U+2028, which JSON may hold unescaped.
    rest = b""
    for piece in response.iter_bytes():
        if is_cancelled():
            break
        *lines, rest = (rest + piece).split(b"\n")
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if data == b"[DONE]":
                return
            if "error" in (chunk := json.loads(data)):
                raise EndpointError(f"The stream failed: {_error_message(data.decode())}")
            yield chunk
    raise EndpointError("The stream ended before its last event.")


def _assemble(chunks: Iterator[Json], on_delta: Callable[[Delta], None]) -> Json:
    """The body that the same call would have had without streaming."""
    deltas: list[Delta] = []
    calls: dict[int, Json] = {}
    usage = finish_reason = None
    for chunk in chunks:
        choice = (chunk.get("choices") or [{}])[0]
        change = choice.get("delta") or {}
        for part in change.get("tool_calls") or ():
            empty = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
            call = calls.setdefault(part.get("index", len(calls)), empty)
            call["id"] = part.get("id") or call["id"]
            for name in ("name", "arguments"):
                call["function"][name] += (part.get("function") or {}).get(name) or ""
        usage = chunk.get("usage") or usage
        finish_reason = choice.get("finish_reason") or finish_reason
        deltas.append(Delta(change.get("content") or "", _reasoning(change), original=chunk))
        on_delta(deltas[-1])
    message = {
        "content": "".join(delta.text for delta in deltas),
        "reasoning_content": "".join(delta.reasoning for delta in deltas),
        "tool_calls": list(calls.values()),
    }
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


def _reasoning(message: Any) -> str:
    return message.get("reasoning_content") or message.get("reasoning") or ""


def _reply(body: Json, receipt: str | None) -> ChatReply:
    choice, usage = body["choices"][0], body.get("usage") or {}
    message = choice["message"]
    return ChatReply(
        text=message.get("content") or "",
        reasoning=_reasoning(message),
        tool_calls=message.get("tool_calls") or (),
        finish_reason=choice.get("finish_reason") or "stop",
        prompt_tokens=usage.get("prompt_tokens", 0),
        completion_tokens=usage.get("completion_tokens", 0),
        logprobs=(choice.get("logprobs") or {}).get("content") or (),
        original=body,
        receipt=receipt,
    )
