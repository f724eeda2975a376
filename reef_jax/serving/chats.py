"""One served chat, from admission to its record. The receipt goes out only once that is on disk."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import Iterator
from concurrent.futures import Future

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from reef_jax.core.endpoint import ChatReply, Delta, Json
from reef_jax.core.errors import LimitError, RunError
from reef_jax.core.http_endpoint import RECEIPT_HEADER, RELEASE_HEADER
from reef_jax.serving.anthropic_format import AnthropicChat
from reef_jax.serving.openai_format import OpenAiChat
from reef_jax.serving.service import (
    Service,
    failure_of,
    header,
    read_json,
    scenario_name,
    service_of,
)
from reef_jax.store.records import Status

KEEP_ALIVE_SECONDS = 10.0
TAG_PREFIX = "x-reef-tag-"
TAG_ALIASES = {"x-session-id": "session", "x-turn-type": "turn-type"}  # OpenClaw-RL's own headers.

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    return _Chat(request, OpenAiChat)


@router.post("/v1/messages")
async def messages(request: Request) -> Response:
    return _Chat(request, AnthropicChat)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Json:
    service = service_of(request)

    def count(body: Json) -> int:
        chat = AnthropicChat(body, "", "").request
        scenario = service.scenario_to_write(request, scenario_name(request, is_required=False))
        return scenario.head.endpoint.count_tokens(chat)

    with _admitted(service):
        return {"input_tokens": await run_in_threadpool(count, await read_json(request))}


@router.get("/v1/models")
def models(request: Request) -> Json:
    first = service_of(request).scenarios.all()[0].head.release
    model = {"id": first.weights.base.name, "created": int(first.recorded_at)}
    return {"object": "list", "data": [model | {"object": "model", "owned_by": "reef_jax"}]}


@contextlib.contextmanager
def _admitted(service: Service) -> Iterator[None]:
    if service.in_flight >= (limit := service.config.server.max_requests):
        raise LimitError(f"There are already server.max_requests={limit} requests. Try again.")
    service.in_flight += 1
    try:
        yield
    finally:
        service.in_flight -= 1


class _Chat(Response):
    """A response that does the work while it is sent, so that it sees the client leave."""

    def __init__(self, request: Request, dialect: type[OpenAiChat] | type[AnthropicChat]) -> None:
        super().__init__()
        self._request, self._service, self._dialect = request, service_of(request), dialect
        self._receipt = uuid.uuid4().hex
        self._deltas: asyncio.Queue[Delta | None] = asyncio.Queue()  # None ends it.
        self._is_open = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._loop = send, asyncio.get_running_loop()
        try:
            with _admitted(self._service):
                future = await run_in_threadpool(self._submit, await read_json(self._request))
                try:
                    response = await self._finish(future, receive)
                finally:
                    future.cancel()
        except Exception as error:
            failure = failure_of(error)
            if self._is_open:
                await self._write(
                    [self._format.failure(failure.envelope(scope["path"]))], last=True
                )
                return
            response = failure.response(scope["path"])
        if response is not None:
            await response(scope, receive, send)

    def _submit(self, body: Json) -> Future[ChatReply]:
        service, request = self._service, self._request
        self._is_streamed = body.get("stream") is True
        self._format = self._dialect(body, self._receipt, service.config.model.name)
        scenario = service.scenario_to_write(request, scenario_name(request, is_required=False))
        # Read once: the release in the record is the one whose weights draw every token.
        self._release, endpoint = scenario.head
        future = endpoint.submit(self._format.request, self._put if self._is_streamed else None)
        future.add_done_callback(lambda _: self._put(None))
        return future

    def _put(self, delta: Delta | None) -> None:
        with contextlib.suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._deltas.put_nowait, delta)

    async def _finish(self, future: Future[ChatReply], receive: Receive) -> Response | None:
        # The body has been read, so the only message left is that the client has gone.
        departure = asyncio.ensure_future(receive())
        departure.add_done_callback(lambda _: future.cancel())
        try:
            sent = await self._relay()
            has_left = departure.done()
        finally:
            departure.cancel()
        if has_left or future.exception():
            if has_left or self._is_open:
                await run_in_threadpool(self._record, sent, Status.INCOMPLETE)
            if has_left:
                return None
        reply = future.result()
        is_trainable = self._service.takes("inference") and reply.sampled is not None
        status = Status.NEW if is_trainable else Status.RECORDED
        receipt = await run_in_threadpool(self._record, reply, status)
        if self._is_streamed:
            await self._write(self._format.end(reply, receipt), last=True)
            return None
        headers = {RELEASE_HEADER: self._release.id}
        headers |= {RECEIPT_HEADER: receipt} if receipt else {}
        # Not JSONResponse, which would refuse a provider's -Infinity after the record was stored.
        return Response(json.dumps(self._format.whole(reply)), 200, headers, "application/json")

    async def _relay(self) -> ChatReply:
        """Waits for the end, and returns what was streamed on the way."""
        deltas: list[Delta] = []
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS if self._is_streamed else None):
                    delta = await self._deltas.get()
            except TimeoutError:
                await self._write([b": waiting\n\n"])
                continue
            if delta is None:
                text, reasoning = (
                    "".join(d.text for d in deltas),
                    "".join(d.reasoning for d in deltas),
                )
                return ChatReply(text, reasoning, finish_reason="incomplete")
            deltas.append(delta)
            await self._write(self._format.piece(delta))

    async def _write(self, events: list[bytes], *, last: bool = False) -> None:
        """The status goes out with the first event, so an early failure still gets its own."""
        with contextlib.suppress(OSError):  # The client has gone, which `receive` reports.
            if not self._is_open:
                self._is_open = True
                headers = [
                    (b"content-type", b"text/event-stream"),
                    (b"cache-control", b"no-cache"),
                    (RELEASE_HEADER.encode(), self._release.id.encode()),
                ]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            body = b"".join(events)
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    def _record(self, reply: ChatReply, status: Status) -> str | None:
        """The receipt. With a full disk there is none, but the client still gets its reply."""
        service, chat = self._service, self._format.request
        content = {
            "request": {
                "messages": chat.messages,
                "tools": chat.tools,
                "options": chat.template_options,
                "original": chat.original if chat.extras else None,
            },
            "response": {"message": reply.message(), "finish_reason": reply.finish_reason},
            "metadata": {"tags": _tags(self._request)},
            "training": reply.sampled and vars(reply.sampled),
        }
        with contextlib.suppress(RunError), service.faults.watching("Storing a record"):
            service.records.add_inference(self._receipt, self._release, content, status)
            if service.learner:
                service.learner.notify()
            return self._receipt
        return None


def _tags(request: Request) -> dict[str, str]:
    own = {
        name: name.removeprefix(TAG_PREFIX)
        for name in request.headers
        if name.startswith(TAG_PREFIX)
    }
    names = TAG_ALIASES | own
    return {tag: value for name, tag in names.items() if tag and (value := header(request, name))}
