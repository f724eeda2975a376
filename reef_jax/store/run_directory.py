"""A run directory: who may write to it, and whether a config may resume it."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from reef_jax.core.config import differences, with_defaults
from reef_jax.core.errors import UserError
from reef_jax.core.releases import DEFAULT_SCENARIO
from reef_jax.store.files import read_json, write_json
from reef_jax.store.releases import ReleaseHistory

PACKAGES = (
    "reef_jax",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "transformers",
    "datasets",
)


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in str(path):
            raise UserError(f"{path} is a URL. A run directory must be on a mounted file system.")
        self.path = Path(path).expanduser().resolve()
        self.config_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.summary_file = self.path / "summary.json"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.weights = self.path / "weights"

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunDirectory":
        run = cls(path)
        if not run.config_file.is_file():
            raise UserError(f"{path} is not a run directory: it has no config.json.")
        read_json(run.config_file)
        return run

    def config(self) -> ConfigDict:
        """Keys added since the run was made take their defaults."""
        return with_defaults(read_json(self.config_file)["config"])

    def releases(self, scenario: str = DEFAULT_SCENARIO) -> ReleaseHistory:
        return ReleaseHistory(self.path / "releases", scenario)

    def evaluation_file(self, step: int) -> Path:
        return self.path / "evaluations" / f"step-{step:06d}.json"

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Held by the one writer. The system frees it when that process ends, however it ends."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise UserError(
                f"Another process is using {self.path}. Wait for it, or choose another directory."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def check_resumable(self, config: ConfigDict, inputs: Mapping[str, str] | None = None) -> None:
        """Only `steps` may change, and only upwards. `inputs` fingerprint the model and data."""
        if not self.config_file.exists():
            outputs = (self.metrics_file, self.summary_file, self.checkpoints, self.weights)
            if foreign := [path.name for path in outputs if path.exists()]:
                raise UserError(
                    f"{self.path} holds {', '.join(foreign)} but no config.json, so it is not a "
                    "run that can be resumed. Choose another --workdir."
                )
            return
        stored = self.config()
        changes = differences(stored, config)
        if config.steps > stored.steps:
            del changes["steps"]
        before = read_json(self.config_file)["inputs"]
        for key, now in (inputs or {}).items():
            if before[key] != now:
                changes[f"the content of {key}"] = before[key], now
        if changes:
            named = "; ".join(f"{key} was {a!r}, is now {b!r}" for key, (a, b) in changes.items())
            raise UserError(
                f"{self.path} holds a different run: {named}. Only `steps` may change, to extend "
                "it. Undo the change, or choose another --workdir."
            )

    def record(self, config: ConfigDict, inputs: Mapping[str, str]) -> None:
        self.check_resumable(config, inputs)
        content = {"config": config.to_dict(), "inputs": dict(inputs), "versions": _versions()}
        write_json(self.config_file, content)


def _versions() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
