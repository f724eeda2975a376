"""Compares symbolic answers with `math-verify`, in a fresh process that can be killed.

Run as a module, this file is that process: it answers one JSON line with another.
"""

import importlib.util
import json
import select
import subprocess
import sys
import threading
import weakref

from reef_jax.core.errors import RunError, UserError

START_SECONDS = 120.0


class SymbolicChecker:
    """Safe to share between threads."""

    def __init__(self, seconds: float = 5.0) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise UserError('reward=math_verify needs an extra: pip install ".[math-verify]".')
        self._seconds = seconds
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[str] | None = None

    def can_read(self, expression: str) -> bool:
        return self.equal(expression, expression)

    def equal(self, gold: str, answer: str) -> bool:
        """An answer that takes too long to compare is wrong. A worker that dies is an error."""
        with self._lock:
            if self._worker is None:
                self._start()
            return bool(self._ask([gold, answer], self._seconds))

    def _start(self) -> None:
        # Not forked: JAX's threads do not survive a fork.
        self._worker = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._stop = weakref.finalize(self, _kill, self._worker)
        if not self._ask(["x", "x"], START_SECONDS):
            raise RunError("The math-verify process did not start.")

    def _ask(self, pair: list[str], seconds: float) -> bool | None:
        worker = self._worker
        assert worker and worker.stdin and worker.stdout
        try:
            print(json.dumps(pair), file=worker.stdin, flush=True)
            timed_out = not select.select([worker.stdout], [], [], seconds)[0]
            line = "" if timed_out else worker.stdout.readline()
        except BrokenPipeError:
            timed_out, line = False, ""
        if line:
            return json.loads(line)
        self._stop()
        self._worker = None
        if not timed_out:
            raise RunError(f"The math-verify process died with status {worker.returncode}.")
        return None


def _kill(worker: subprocess.Popen[str]) -> None:
    worker.kill()
    worker.communicate()


def _serve() -> None:
    import logging

    import math_verify

    logging.disable(logging.WARNING)  # It warns that its own, signal-based, time limits are off.
    latex = [math_verify.LatexExtractionConfig()]
    for line in sys.stdin:
        gold, answer = (
            math_verify.parse(
                f"\\boxed{{{text.strip('$')}}}", latex, "no_fallback", parsing_timeout=None
            )
            for text in json.loads(line)
        )
        print(json.dumps(math_verify.verify(gold, answer, timeout_seconds=None)), flush=True)


if __name__ == "__main__":
    _serve()
