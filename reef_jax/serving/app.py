"""The ASGI application: who may call it, its routes, and its answers to failures."""

import hmac
import os
import urllib.parse
from collections.abc import Sequence

from fastapi import FastAPI, Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from reef_jax.core.errors import RunError, UserError
from reef_jax.core.http_endpoint import is_loopback
from reef_jax.serving import chats, record_routes, release_routes
from reef_jax.serving.errors import Failure, failure_of
from reef_jax.serving.service import Service

TOKEN_VARIABLE = "REEF_TOKEN"


def configured_tokens() -> list[str]:
    """Several may be valid at once, between commas."""
    return list(filter(None, map(str.strip, os.environ.get(TOKEN_VARIABLE, "").split(","))))


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.service = service
    app.include_router(chats.router)
    app.include_router(chats.router, prefix="/reef/scenarios/{scenario:path}")
    app.include_router(release_routes.router)
    app.include_router(record_routes.router)

    async def answer(request: Request, error: Exception) -> Response:
        return failure_of(error).response(request.scope["path"])

    for kind in (HTTPException, UserError, RunError, OSError, Exception):
        app.add_exception_handler(kind, answer)
    return app


class Door:
    """Checks every request, and answers for the application until there is one."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self._tokens = [token.encode() for token in tokens]
        self.app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_health = scope["path"] == "/healthz"
        failure = None if is_health else self._refusal(Headers(scope=scope))
        if failure or self.app is None:
            app: ASGIApp = (failure or Failure(503, "The server is starting.")).response(
                scope["path"]
            )
        else:
            app = JSONResponse({"ok": True}) if is_health else self.app
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> Failure | None:
        if self._tokens:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            given = (
                bearer
                if scheme.lower() == "bearer"
                else ""
                if scheme
                else headers.get("x-api-key", "")
            )
            offered = given.strip().encode("latin-1")
            if any(hmac.compare_digest(offered, token) for token in self._tokens):
                return None
            return Failure(401, "The token is missing or wrong.")
        # A web page can reach loopback through its visitor's browser, and would train the model.
        places = f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost")
        if all(map(_is_local, places)):
            return None
        return Failure(403, f"Without a token in ${TOKEN_VARIABLE}, only local callers are served.")


def _is_local(url: str) -> bool:
    try:
        return is_loopback(urllib.parse.urlsplit(url).hostname)
    except ValueError:
        return False
