"""Failures as HTTP answers: in the provider's envelope on its routes, and else as plain text."""

import logging
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, PlainTextResponse, Response

from reef_jax.core import errors
from reef_jax.core.endpoint import Json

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
