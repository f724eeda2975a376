"""Writes that a crash cannot leave half done, and the version stamp on each format."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from reef_jax.core.errors import UserError

FORMAT_VERSION = 1


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.tmp")
    with temporary.open("w", encoding="utf-8", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
    # Until its folder is synced too, a power cut can undo the rename.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some file systems cannot, and the file is in place.
            os.fsync(folder)
    finally:
        os.close(folder)


def write_json(path: Path, content: dict[str, Any]) -> None:
    stamped = {"format_version": FORMAT_VERSION, **content}
    write_text(path, json.dumps(stamped, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by reef_jax. Choose another directory.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this reef_jax reads up to "
            f"{FORMAT_VERSION}. Upgrade reef_jax."
        )
    return content
