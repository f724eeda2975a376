"""What the routes share: the service, a request's headers and body, and the wording of errors."""

import asyncio
import json
import logging
import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

import pydantic
from fastapi import Depends
from ml_collections import ConfigDict
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from reef_jax.core import errors
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import Faults, UserError
from reef_jax.core.http_endpoint import RELEASE_HEADER
from reef_jax.core.releases import DEFAULT_SCENARIO
from reef_jax.store.records import Records
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.scenarios import Scenario, Scenarios

RELEASE_HEADERS = (RELEASE_HEADER, "x-reef-artifact-version")


class Learning(Protocol):
    """The learner's thread. Its stage has `learns_from`, and `describe` for a scenario's status."""

    stage: Any
    last_drain_at: float | None

    def notify(self) -> None: ...


@dataclass
class Service:
    config: ConfigDict
    run: RunDirectory
    scenarios: Scenarios
    records: Records
    faults: Faults
    learner: Learning | None
    context: int | None  # None for a URL.
    takes_requests: bool
    in_flight: int = 0  # Changed only by the event loop.

    def takes(self, kind: str) -> bool:
        return self.learner is not None and self.learner.stage.learns_from == kind

    def scenario_to_write(self, request: Request, name: str) -> Scenario:
        if not self.config.server.create_scenarios:
            self.scenarios.get(name)
        start = next(filter(None, (header(request, key) for key in RELEASE_HEADERS)), None)
        return self.scenarios.ensure(name, start)[0]


def service_of(request: Request) -> Service:
    return request.app.state.service


def header(request: Request, name: str) -> str:
    """Trimmed. Clients send text in UTF-8 or in Latin-1, and the server has assumed Latin-1."""
    value = request.headers.get(name, "")
    try:
        return value.encode("latin-1").decode().strip()
    except UnicodeDecodeError:
        return value.strip()


def scenario_name(request: Request, *, is_required: bool) -> str:
    name = request.path_params.get("scenario", "").strip() or header(request, "x-reef-scenario")
    if is_required and not name:
        raise UserError(
            f"The x-reef-scenario header is missing. Chats sent without one are in "
            f"{DEFAULT_SCENARIO!r}."
        )
    return name or DEFAULT_SCENARIO


logger = logging.getLogger(__name__)

STATUSES = (
    (errors.NotFoundError, 404),
    (errors.ConflictError, 409),
    (errors.LimitError, 429),
    (errors.UserError, 400),
    (errors.RunError, 503),
    (OSError, 503),
)
PASSED_ON = (400, 401, 403, 404, 408, 409, 422, 429)
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Failure(NamedTuple):
    status: int
    message: str
    code: str | None = None

    def envelope(self, path: str) -> Json:
        kind = TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        if path.endswith(("/v1/messages", "/v1/messages/count_tokens")):
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def response(self, path: str) -> Response:
        headers = {"retry-after": "1"} if self.status in (429, 503) else {}
        if "/v1/" in path:
            return JSONResponse(self.envelope(path), self.status, headers)
        return PlainTextResponse(self.message, self.status, headers)


def failure_of(error: BaseException) -> Failure:
    message = str(error).encode(errors="replace").decode()
    if isinstance(error, HTTPException):
        return Failure(error.status_code, error.detail)
    if isinstance(error, errors.EndpointError):
        is_refusal = error.status is not None and 400 <= error.status < 500
        status = error.status if error.status in PASSED_ON else 400 if is_refusal else 502
        return Failure(status or 502, message)
    for kind, status in STATUSES:
        if isinstance(error, kind):
            is_context = isinstance(error, errors.ContextError)
            return Failure(status, message, "context_length_exceeded" if is_context else None)
    logger.error("A request failed.", exc_info=error)
    return Failure(500, f"The server failed with {type(error).__name__}. Its log has more.")


MAX_DEPTH = 64
MAX_VALUES = 1_000_000  # Parsing blocks every thread, and tiny values cost the most for their size.
MAX_MESSAGES = 10_000
STALL_SECONDS = 60.0


class Body(pydantic.BaseModel):
    """Types are strict, and unknown fields are ignored."""

    model_config = pydantic.ConfigDict(strict=True)


class ProviderBody(Body):
    """To the providers, null means absent."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        is_object = isinstance(fields, dict)
        return {k: v for k, v in fields.items() if v is not None} if is_object else fields


Model = TypeVar("Model", bound=Body)


async def read_json(request: Request) -> Json:
    limit, raw = service_of(request).config.server.max_body_bytes, bytearray()
    too_large = HTTPException(413, f"The body is over server.max_body_bytes={limit}.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async with asyncio.timeout(STALL_SECONDS) as stall:
            async for piece in request.stream():
                raw += piece
                if len(raw) > limit:
                    raise too_large
                stall.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
    except TimeoutError as error:
        raise HTTPException(408, "The rest of the body did not come.") from error
    except ClientDisconnect as error:
        raise UserError("The body ended early.") from error
    return await run_in_threadpool(parse_json, raw)


JsonBody = Annotated[Json, Depends(read_json)]


def parse_json(raw: bytes | bytearray) -> Json:
    too_deep = UserError(f"The JSON is nested more than {MAX_DEPTH} levels deep.")
    if len(raw) > MAX_VALUES and _count_values(bytes(raw)) > MAX_VALUES:
        raise HTTPException(413, f"The JSON holds more than {MAX_VALUES} values.")
    try:
        body = json.loads(raw, parse_constant=_finite, parse_float=_finite)
        json.dumps(body, ensure_ascii=False).encode()  # Half a surrogate pair is not text.
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        raise UserError(f"The body is not valid JSON: {str(error)[:200]}") from error
    if not isinstance(body, dict):
        raise UserError("The body must be a JSON object.")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        inside = (x for each in level for x in (each.values() if isinstance(each, dict) else each))
        level = [value for value in inside if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return body


def _count_values(raw: bytes) -> int:
    """Commas and openings outside strings, found without parsing."""
    pieces = raw.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * MAX_VALUES + 1)
    outside = b"".join(pieces[::2])
    return max(len(pieces) // 4 + 1, sum(map(outside.count, (b",", b"[", b"{"))))


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


def checked(model: type[Model], body: Json) -> Model:
    try:
        return model.model_validate(body)
    except pydantic.ValidationError as error:
        # Of a union's complaints, the deepest is about the branch that the client meant.
        problem = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
        raise UserError(f"{place:.200}: {problem['msg']:.300}.") from error
