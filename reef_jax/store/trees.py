"""A release's harness files, each stored once under the hash of its text."""

import difflib
import hashlib
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path

from reef_jax.core.errors import RunError, UserError
from reef_jax.core.text_files import decode
from reef_jax.store.files import write_text

logger = logging.getLogger(__name__)

# Hidden files often hold secrets. The others are left behind by Python, editors and file managers.
UNREAD = re.compile(r"\..*|__pycache__|__MACOSX|.*~|#.*#|.*\.pyc|(?i:thumbs\.db|desktop\.ini)")
MUST_BE_TEXT = (".md", ".py", ".json")


def read_folder(folder: str) -> dict[str, str]:
    """Texts by relative path. A tree holds only text, so a picture is left out."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise UserError(f"harness.folder={folder} is not a folder.")
    texts = {}
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root)
        if not path.is_file() or any(map(UNREAD.fullmatch, relative.parts)):
            continue
        if not path.resolve().is_relative_to(root.resolve()):
            raise UserError(f"{path} links to a file outside harness.folder. Copy it in.")
        try:
            texts[relative.as_posix()] = decode(path.read_bytes(), str(path))
        except UserError:
            if path.suffix.lower() in MUST_BE_TEXT:
                raise
            logger.warning("%s is not text, and is left out of the harness.", path)
    return texts


def write_folder(folder: Path, texts: Mapping[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text.encode())


def export_tree(out: str, texts: Mapping[str, str]) -> None:
    folder = Path(out).expanduser()
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{out} exists, and is not an empty folder. Choose another.")
    write_folder(folder, texts)


def tree_id(texts: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(texts.items())).encode()).hexdigest()


def changed_paths(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted({path for path, _ in old.items() ^ new.items()})


def diff(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """In the unified format, as `git diff` prints it."""
    lines: list[str] = []
    for path in changed_paths(old, new):
        a, b = (f"{s}/{path}" if path in t else "/dev/null" for s, t in (("a", old), ("b", new)))
        before, after = (re.findall(r".*\n|.+", tree.get(path, "")) for tree in (old, new))
        lines += difflib.unified_diff(before, after, a, b)
    ending = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + ending for line in lines)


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
