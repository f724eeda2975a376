"""A run directory at a URL: the work is done in a local copy, which is pushed as it changes.

SQLite, appends and locks need a real disk. Checkpoints go straight to the URL, from every host.
"""

import contextlib
import hashlib
import os
import shutil
import sqlite3
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from reef_jax.core.errors import RunError, UserError

OWNER = "owner.txt"  # Names the local copy that wrote last, which alone may be ahead of the URL.
UNCHANGING = ("weights/", "files/")
RECORDS, SUMMARY = "records.sqlite", "summary.json"


class Mirror:
    def __init__(self, url: str) -> None:
        if not url.startswith(("gs://", "file:///")):
            raise UserError(f"{url} is a URL. A run directory must be a path, gs:// or file:///.")
        self._url, self._is_bucket = url.rstrip("/"), url.startswith("gs://")
        self.remote = epath.Path(self._url.removeprefix("file://"))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.local = (
            cache / "reef_jax" / "runs" / hashlib.sha256(self._url.encode()).hexdigest()[:16]
        )
        self._pushed: dict[str, tuple[int, int] | None] = {}
        self._lock = threading.Lock()

    def refresh(self) -> None:
        """Makes the local copy equal to the URL's, unless it is the one that wrote last."""
        with self._reporting("read"):
            if self._is_owner():
                return
            names = set(_walk(self.remote)) - {OWNER}
            for path in self.local.glob(f"{RECORDS}-*"):
                path.unlink()
            for name in set(_walk(self.local)) - names:
                (self.local / name).unlink()
            for folder in self.local.glob("weights/*"):
                with contextlib.suppress(OSError):
                    folder.rmdir()
            for name in names:
                self._pull(name)

    def pull_folder(self, folder: str) -> None:
        with self._reporting("read"):
            for name in _walk(self.remote / folder, f"{folder}/"):
                self._pull(name)

    def take_over(self) -> None:
        self.refresh()
        with self._reporting("write"):
            if not self._is_owner():
                (self.local / OWNER).write_text(uuid.uuid4().hex)
                self._upload(self.local / OWNER, OWNER)
            # What is listed here leaves the URL once it is gone from the local copy.
            ours = (name for name in _walk(self.remote) if name.startswith((*UNCHANGING, SUMMARY)))
            self._pushed = dict.fromkeys(ours)

    def push(self) -> None:
        """Manifests go after all that they name, so the URL never lists half of a release."""
        with self._lock, self._reporting("write"):
            names = set(_walk(self.local)) - {OWNER}
            for name in sorted(
                names,
                key=lambda n: (
                    n == SUMMARY,
                    n.startswith("releases/"),
                    n != "config.json",
                    n,
                ),
            ):
                self._push(name)
            for name in self._pushed.keys() - names:
                (self.remote / name).unlink(missing_ok=True)
                del self._pushed[name]

    def _push(self, name: str) -> None:
        path = self.local / name
        stamp = path.stat().st_mtime_ns, path.stat().st_size
        if name == RECORDS:  # Its newest commits are in its log, and it may be in use.
            (snapshot := path.with_name(".snapshot")).touch(mode=0o600)
            with (
                contextlib.closing(sqlite3.connect(path)) as live,
                contextlib.closing(sqlite3.connect(snapshot)) as copy,
            ):
                live.backup(copy)
            self._upload(snapshot, name)
            snapshot.unlink()
        elif name not in self._pushed or (
            self._pushed[name] != stamp and not name.startswith(UNCHANGING)
        ):
            self._upload(path, name)
        self._pushed[name] = stamp

    def _upload(self, path: Path, name: str) -> None:
        if self._is_bucket:  # An object appears whole or not at all.
            epath.Path(path).copy(self.remote / name, overwrite=True)
        else:
            _copy_whole(path, Path(self.remote / name))

    def _pull(self, name: str) -> None:
        if not (name.startswith(UNCHANGING) and (self.local / name).exists()):
            _copy_whole(self.remote / name, self.local / name)

    def _is_owner(self) -> bool:
        here, there = self.local / OWNER, self.remote / OWNER
        return here.exists() and there.exists() and here.read_text() == there.read_text()

    @contextlib.contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The bucket's client has types of its own.
            raise RunError(f"Cannot {verb} {self._url}: {error}") from error


def _copy_whole(source: Path | epath.Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    partial.touch(mode=0o600 if target.name == RECORDS else 0o666)
    with source.open("rb") as reading, partial.open("wb") as writing:
        shutil.copyfileobj(reading, writing)
    partial.replace(target)


def _walk(folder: Path | epath.Path, prefix: str = "") -> Iterator[str]:
    for path in folder.iterdir() if folder.is_dir() else ():
        name = prefix + path.name
        if not (path.name.startswith((".", f"{RECORDS}-")) or name in ("checkpoints", "profile")):
            yield from _walk(path, f"{name}/") if path.is_dir() else [name]
