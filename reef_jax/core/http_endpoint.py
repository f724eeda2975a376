"""The endpoint for any OpenAI-compatible URL. The `openai` client retries, and reads streams."""

import dataclasses
import functools
import ipaddress
import itertools
import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import httpx
from ml_collections import ConfigDict

from reef_jax.core.endpoint import ChatReply, ChatRequest, Delta, Json, settle
from reef_jax.core.errors import EndpointError, UserError

RECEIPT_HEADER, RELEASE_HEADER = "x-reef-agent-record-id", "x-reef-release-id"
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
        import openai  # Late, since it takes most of a second.

        self._url, self._model, self._key = _root_url(url), model, key
        # The client would otherwise send the environment's OpenAI account to any URL.
        custom = re.findall(r"(?m)^\s*([^:\s]+)", os.environ.get("OPENAI_CUSTOM_HEADERS", ""))
        unsent = (*custom, "OpenAI-Organization", "OpenAI-Project", "Authorization")
        self._headers: Any = dict.fromkeys(unsent, openai.omit)
        self._headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self._client = openai.OpenAI(
            base_url=str(self._url.copy_with(query=None)),
            default_query=dict(self._url.params),
            api_key="unsent",
            timeout=timeout,
            max_retries=attempts - 1,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=not is_loopback(self._url.host),  # A proxy's loopback is not ours.
            ),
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
        call = functools.partial(self._call, body, on_delta, future.cancelled)
        threading.Thread(target=settle, args=(future, call), daemon=True).start()
        return future

    def count_tokens(self, request: ChatRequest) -> int:
        """The protocol has no call for it, so this costs a completion of one token."""
        return self.submit(dataclasses.replace(request, max_tokens=1)).result().prompt_tokens

    def _call(
        self, body: Json, on_delta: Callable[[Delta], None] | None, is_cancelled: Callable[[], bool]
    ) -> ChatReply:
        import openai

        host = self._url.netloc.decode()
        post: Any = self._client.chat.completions.with_raw_response
        try:
            response = post.create(
                messages=[],
                model=openai.omit,
                stream=bool(on_delta) or openai.omit,
                extra_body=body,
                extra_headers=self._headers,
            )
            if on_delta is None:
                return _reply(json.loads(response.content), response.headers)
            with response.parse(to=openai.Stream[object]) as events:
                wanted = itertools.takewhile(lambda _: not is_cancelled(), events)
                return _reply(_assemble(wanted, on_delta), response.headers)
        except openai.APIStatusError as error:
            said = error.body.get("message") if isinstance(error.body, dict) else None
            message = self._without_key(str(said or error.response.text[:500]))
            status, wait = error.status_code, error.response.headers.get("retry-after", "")
            raise EndpointError(f"{host} answered {status}: {message}", status, wait) from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise EndpointError(f"{host} did not send a chat completion: {error!r}") from error
        except EndpointError:
            raise
        except Exception as error:  # Within a stream, the transport's own types come through.
            cause = self._without_key(repr(error.__cause__ or error))
            raise EndpointError(f"No answer from {host}: {cause}") from None

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _root_url(url: str) -> httpx.URL:
    """Takes a server's root, its /v1, or the whole path."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise UserError(f"{url!r} is not a URL: {error}") from error
    if parsed.userinfo:
        raise UserError("A URL is stored with the run, so it may not hold a key. Use key_variable.")
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise UserError(f"{url!r} is not a URL such as http://127.0.0.1:8000/v1.")
    return parsed.copy_with(path=parsed.path.rstrip("/").removesuffix(PATH) or "/v1")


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
    if finish_reason is None:
        raise EndpointError("The stream ended before its last event.")
    message = {
        "content": "".join(delta.text for delta in deltas),
        "reasoning_content": "".join(delta.reasoning for delta in deltas),
        "tool_calls": list(calls.values()),
    }
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


def _reasoning(message: Any) -> str:
    return message.get("reasoning_content") or message.get("reasoning") or ""


def _reply(body: Json, headers: Mapping[str, str]) -> ChatReply:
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
