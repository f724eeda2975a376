"""Runs the application on uvicorn, in a thread, and deletes the records that have expired."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator

import uvicorn
from ml_collections import ConfigDict

from reef_jax.core.errors import RunError, UserError
from reef_jax.core.http_endpoint import is_loopback
from reef_jax.serving.app import TOKEN_VARIABLE, Door, configured_tokens, make_app
from reef_jax.serving.service import Service
from reef_jax.store.records import DAY

GRACE_SECONDS = 10  # For the requests in flight, when the server stops.
SWEEP_SECONDS = 60.0


class Server:
    """It listens at once, so that a taken port is reported before a model loads."""

    def __init__(self, settings: ConfigDict) -> None:
        host, tokens = settings.host, configured_tokens()
        if not (tokens or is_loopback(host)):
            raise UserError(
                f"With server.host={host}, anyone who can reach it could train the model. Put a "
                f"token in ${TOKEN_VARIABLE}, or use 127.0.0.1."
            )
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, settings.port), family=family, backlog=2048)
        except (OSError, OverflowError) as error:
            raise UserError(
                f"Cannot listen on {host}, port {settings.port}: {error}. Change server.port or "
                "server.host."
            ) from error
        # Inherited by each connection. Without it, small writes wait 40 ms for an acknowledgement.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = self._socket.getsockname()[1]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._door = Door(tokens)
        options = uvicorn.Config(
            self._door,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,  # Its own would close every log handler of the process.
            log_level="warning",
            timeout_keep_alive=75,  # Longer than clients wait, or they race the closing.
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        self._uvicorn = uvicorn.Server(options)
        self._thread = threading.Thread(
            target=self._uvicorn.run, args=([self._socket],), name="http", daemon=True
        )
        self._thread.start()

    @contextlib.contextmanager
    def serving(self, service: Service) -> Iterator[None]:
        """Admits traffic. On leaving, the requests in flight end before the service does."""
        stop = threading.Event()
        sweeper = threading.Thread(target=_sweep, args=(service, stop), name="retention")
        sweeper.start()
        try:
            self._door.app = make_app(service)
            yield
        finally:
            stop.set()
            self.close()
            sweeper.join()

    def close(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()
        self._socket.close()


def _sweep(service: Service, stop: threading.Event) -> None:
    lifetime = service.config.records.keep_days * DAY
    while lifetime and not stop.is_set():
        with contextlib.suppress(RunError), service.faults.watching("Deleting old records"):
            service.records.delete(before=time.time() - lifetime)
        stop.wait(min(SWEEP_SECONDS, max(0.1, lifetime / 4)))
