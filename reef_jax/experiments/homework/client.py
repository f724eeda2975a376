"""The experiment's side of the wire. It chats as a stock client does, with no reef header."""

import time
from collections.abc import Sequence

import httpx

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import RunError
from reef_jax.core.http_endpoint import RECEIPT_HEADER
from reef_jax.core.records import Message
from reef_jax.core.releases import DEFAULT_SCENARIO
from reef_jax.serving.app import configured_tokens

POLL_SECONDS = 0.1


class Client:
    def __init__(self, url: str) -> None:
        tokens = configured_tokens()
        headers = {"authorization": f"Bearer {tokens[0]}"} if tokens else {}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False)

    def chat(self, messages: Sequence[Message], seed: int, max_tokens: int | None = None) -> Json:
        body = {"messages": messages, "seed": seed, "max_tokens": max_tokens}
        response = _checked(self._http.post("/v1/chat/completions", json=body))
        if RECEIPT_HEADER not in response.headers:
            raise RunError(f"The server could not record a turn. {self._status()['error']}")
        return {
            "text": response.json()["choices"][0]["message"]["content"],
            "tokens": response.json()["usage"]["completion_tokens"],
            "finish_reason": response.json()["choices"][0]["finish_reason"],
            "receipt": response.headers[RECEIPT_HEADER],
            "release": response.headers["x-reef-release-id"],
        }

    def fate(self, receipt: str) -> Json:
        return _checked(self._http.get(f"/reef/receipts/{receipt}")).json()

    def wait_for_learner(self) -> None:
        """So that which weights answer a session does not depend on the machine's speed."""
        while True:
            status = self._status()
            if status["error"]:
                raise RunError(status["error"])
            if status["scenarios"][DEFAULT_SCENARIO]["processor"]["idle"]:
                return
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        self._http.close()

    def _status(self) -> Json:
        return _checked(self._http.get("/reef/status")).json()


def _checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        raise RunError(f"The server answered {response.status_code}: {response.text}")
    return response
