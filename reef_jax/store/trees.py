"""A release's harness files, each stored once under the hash of its text."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from reef_jax.core.errors import RunError, UserError
from reef_jax.store.files import write_text


def read_folder(folder: str) -> dict[str, str]:
    """Texts by relative path. Hidden files are left out, since they often hold secrets."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise UserError(f"harness.folder={folder} is not a folder.")
    texts = {}
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root)
        if not path.is_file() or any(part.startswith(".") for part in relative.parts):
            continue
        if not path.resolve().is_relative_to(root.resolve()):
            raise UserError(f"{path} links to a file outside harness.folder. Copy it in.")
        try:
            texts[relative.as_posix()] = path.read_bytes().decode()
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text, which harness files must be.") from error
    return texts


def store_tree(root: Path, texts: Mapping[str, str]) -> dict[str, str]:
    hashes = {path: hashlib.sha256(text.encode()).hexdigest() for path, text in texts.items()}
    for path, content_hash in hashes.items():
        if not (root / content_hash).exists():
            write_text(root / content_hash, texts[path])
    return hashes


def open_tree(root: Path, hashes: Mapping[str, str]) -> dict[str, str]:
    stored = {path: (root / content_hash).read_bytes() for path, content_hash in hashes.items()}
    for path, content in stored.items():
        if hashlib.sha256(content).hexdigest() != hashes[path]:
            raise RunError(f"The stored copy of {path} was changed or damaged.")
    return {path: content.decode() for path, content in stored.items()}
