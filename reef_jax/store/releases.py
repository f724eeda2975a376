"""The release history: one manifest for each release, appended and never rewritten.

Writing the manifest is the commit point. Tensors are stored first, so a listed release is whole.
"""

import dataclasses
import hashlib
import json
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from reef_jax.core.errors import UserError
from reef_jax.core.releases import BaseModel, Lora, Release, ReleaseWeights
from reef_jax.store.files import read_json, write_json


class ReleaseHistory:
    def __init__(self, root: Path, scenario: str) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,127}", scenario):
            raise UserError(f"The scenario {scenario!r} must be letters, digits, '_', '.' or '-'.")
        self._folder = root / scenario

    def all(self) -> list[Release]:
        """Oldest first. The last one is the head."""
        return [_parse(path) for path in sorted(self._folder.glob("[0-9]*.json"))]

    def find(self, name: str) -> Release:
        """By id, by the number that starts its id, or as "first" or "head"."""
        releases = self.all()
        if not releases:
            raise UserError(f"There are no releases in {self._folder}.")
        names = {"first": releases[0], "head": releases[-1]}
        for number, release in enumerate(releases):
            names[str(number)] = names[release.id] = release
        if name not in names:
            raise UserError(
                f"There is no release {name}. Use first, head, or a number from 0 to "
                f"{len(releases) - 1}; `reef-jax releases` lists them."
            )
        return names[name]

    def publish(
        self,
        operation: Literal["creation", "training", "rollback", "promote"],
        step: int,
        weights: ReleaseWeights,
        *,
        files: Mapping[str, str] | None = None,
        evidence: Mapping[str, Any] | None = None,
    ) -> Release:
        """Appends a new head. The caller holds the run directory's lock."""
        earlier, files = self.all(), dict(files or {})
        content = json.dumps(
            [weights.base.content_hash, weights.tensors_hash, files], sort_keys=True
        )
        release = Release(
            id=f"{len(earlier)}-{hashlib.sha256(content.encode()).hexdigest()[:8]}",
            parent=earlier[-1].id if earlier else None,
            operation=operation,
            step=step,
            weights=weights,
            recorded_at=time.time(),
            files=files,
            evidence=dict(evidence or {}),
        )
        write_json(self._folder / f"{len(earlier):08d}.json", dataclasses.asdict(release))
        return release

    def restore(self, name: str, operation: Literal["rollback", "promote"]) -> Release:
        """Makes a release's content the head, as a new release. Naming the head does nothing."""
        target = self.find(name)
        if target == self.find("head"):
            return target
        return self.publish(
            operation, target.step, target.weights, files=target.files, evidence={"from": target.id}
        )


def _parse(path: Path) -> Release:
    manifest = read_json(path)
    try:
        weights = manifest["weights"]
        lora = weights["lora"]
        manifest["weights"] = ReleaseWeights(
            BaseModel(**weights["base"]),
            weights["tensors_hash"],
            lora and Lora(lora["rank"], lora["alpha"], tuple(lora["targets"])),
        )
        return Release(**manifest)
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is not a whole release manifest: {error}.") from error
