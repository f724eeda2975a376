"""The endpoint for any OpenAI-compatible URL."""

import dataclasses
import email.utils
import ipaddress
import json
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import httpx
from ml_collections import ConfigDict

from reef_jax.core.endpoint import ChatReply, ChatRequest, Delta, Json, settle
from reef_jax.core.errors import EndpointError, UserError

RECEIPT_HEADER, RELEASE_HEADER = "x-reef-agent-record-id", "x-reef-release-id"
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 120.0
PATH = "/chat/completions"


def read_key(variable: str) -> str:
    """Keys come from the environment, so that they never reach `config.json`."""
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not (key and key.isascii() and key.isprintable()):
        raise UserError(f"The environment variable {variable} must hold the endpoint's key.")
    return key


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class HttpEndpoint:
    def __init__(
        self,
        url: str,
        *,
        model: str = "",
        key: str = "",
        timeout: float | None = 600.0,
        attempts: int = 1,
    ) -> None:
        self._url, self._model, self._key = _completions_url(url), model, key
        self._attempts = attempts
        self._client = httpx.Client(
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=timeout,
            limits=httpx.Limits(max_connections=None),
            trust_env=not is_loopback(self._url.host),  # A proxy's loopback is not ours.
        )

    @classmethod
    def from_config(cls, section: ConfigDict, *, attempts: int = 1) -> "HttpEndpoint":
        """From the keys that `endpoint` and `judge` have in common."""
        key, timeout = read_key(section.key_variable), section.timeout
        return cls(section.url, model=section.model, key=key, timeout=timeout, attempts=attempts)

    def submit(
        self, request: ChatRequest, on_delta: Callable[[Delta], None] | None = None
    ) -> Future[ChatReply]:
        future: Future[ChatReply] = Future()
        body = request.original or _body(request, is_streamed=on_delta is not None)
        body = body | ({"model": self._model} if self._model else {})

        is_over = threading.Event()
        future.add_done_callback(lambda _: is_over.set())

        def call() -> ChatReply:
            # A stream is tried once, since its deltas cannot be taken back.
            for attempt in range(0 if on_delta else self._attempts - 1):
                try:
                    return self._call(body, None, future.cancelled)
                except EndpointError as error:
                    if not error.may_pass or is_over.wait(pause_after(attempt, error.retry_after)):
                        raise
            return self._call(body, on_delta, future.cancelled)

        threading.Thread(target=settle, args=(future, call), daemon=True).start()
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
                    message = message.replace(self._key, "[key]") if self._key else message
                    status, wait = response.status_code, response.headers.get("retry-after", "")
                    raise EndpointError(f"{host} answered {status}: {message}", status, wait)
                if on_delta is None:
                    whole = json.loads(response.read())
                else:
                    whole = _assemble(_chunks(response, is_cancelled), on_delta)
                return _reply(whole, response.headers)
        except httpx.HTTPError as error:
            raise EndpointError(f"No answer from {host}: {error!r}") from error
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise EndpointError(f"{host} did not send a chat completion: {error!r}") from error


def pause_after(attempt: int, retry_after: str) -> float:
    """What the server asked for, in seconds or as a date; or else a pause that doubles."""
    pause = FIRST_PAUSE * 2 ** min(attempt, 20) * random.uniform(1, 1.25)
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        pause = float(retry_after)
    elif date := email.utils.parsedate_tz(retry_after):
        pause = email.utils.mktime_tz(date) - time.time()
    return min(max(0.0, pause), LONGEST_PAUSE)


def _completions_url(url: str) -> httpx.URL:
    """Takes a server's root, its /v1, or the whole path."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise UserError(f"{url!r} is not a URL: {error}") from error
    if parsed.userinfo:
        raise UserError("A URL is stored with the run, so it may not hold a key. Use key_variable.")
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


def _reply(body: Json, headers: httpx.Headers) -> ChatReply:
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
        receipt=headers.get(RECEIPT_HEADER),
        release=headers.get(RELEASE_HEADER),
    )
