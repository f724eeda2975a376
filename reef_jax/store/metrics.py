"""Writes each step's metrics to `metrics.jsonl` and to TensorBoard."""

import json
import os
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter


class MetricsLog:
    def __init__(self, path: Path, tensorboard: Path, *, resume_after: int) -> None:
        """Drops what was logged after step `resume_after`, since those steps are taken again."""
        self._file = path.open("a+b")
        self._file.seek(0)
        self._file.truncate(_bytes_through(self._file, resume_after))
        self._events = EventFileWriter(str(tensorboard))
        # TensorBoard discards earlier events from this step on.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._add(resume_after + 1 if resume_after else 0, session_log=start)

    def write_step(self, step: int, metrics: Mapping[str, float]) -> None:
        line = json.dumps({"step": step, **metrics}, allow_nan=False)
        self._file.write(f"{line}\n".encode())
        self._file.flush()
        # A checkpoint must never be ahead of the log, even after a power cut.
        os.fsync(self._file.fileno())
        self.draw(step, metrics)

    def draw(self, step: int, metrics: Mapping[str, float]) -> None:
        """TensorBoard only."""
        values = [summary_pb2.Summary.Value(tag=k, simple_value=v) for k, v in metrics.items()]
        self._add(step, summary=summary_pb2.Summary(value=values))

    def show_text(self, step: int, tag: str, text: str) -> None:
        """Indented as a code block, so that TensorBoard renders no markup in a model's text."""
        block = textwrap.indent("\n".join(text.splitlines()), "    ", lambda line: True)
        self._add(step, summary=text_pb(tag, block))

    def close(self) -> None:
        self._file.close()
        self._events.close()

    def _add(self, step: int, **content: Any) -> None:
        self._events.add_event(event_pb2.Event(wall_time=time.time(), step=step, **content))
        self._events.flush()


def _bytes_through(lines: Any, last_step: int) -> int:
    size = 0
    for line in lines:
        # A line without its end was cut short by a crash.
        if not line.endswith(b"\n") or json.loads(line)["step"] > last_step:
            break
        size += len(line)
    return size
