"""What the experiment asks the server about its learning. The agent chats as a stock client."""

import time

import httpx

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import RunError
from reef_jax.core.releases import DEFAULT_SCENARIO

POLL_SECONDS = 0.1


class Observer:
    def __init__(self, url: str, token: str) -> None:
        headers = {"x-api-key": token}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False)

    def fate(self, receipt: str) -> Json:
        return self._get(f"/reef/receipts/{receipt}")

    def wait_for_learner(self) -> None:
        """So that which weights answer a session does not depend on the machine's speed."""
        while True:
            status = self._get("/reef/status")
            if status["error"]:
                raise RunError(status["error"])
            if status["scenarios"][DEFAULT_SCENARIO]["processor"]["idle"]:
                return
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        self._http.close()

    def _get(self, path: str) -> Json:
        response = self._http.get(path)
        if not response.is_success:
            raise RunError(f"The server answered {response.status_code}: {response.text}")
        return response.json()
