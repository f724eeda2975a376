"""Reads text files as people save them, with line numbers, and writes files whole."""

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet
from fsspec.compression import compr
from fsspec.utils import infer_compression

from reef_jax.core.errors import UserError

# Other code pages cannot be told apart in a short file, and a wrong guess would go unnoticed.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# What no Western language writes: damaged UTF-8, or a word of another alphabet, read as cp1252.
GARBLED = re.compile("[ÂÃÐÑ][\xa0-\xbf]|â€|[¡-ÿ]{2}[À-ÖØ-öø-ÿ]{2}|[a-z][¹³¿][a-z]{2}")
# Space, commas, the marks that joined files leave behind, comment lines and Markdown fences.
BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]|(?:#|//|```).*)*+")


def read_text(path: str) -> str:
    """The text of a file, or of standard input for "-", with every line ending as "\\n"."""
    text = decode(_read_bytes(path), path)
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def uncompressed_suffix(path: str) -> str:
    """That of `tasks.csv` for `tasks.csv.gz`."""
    return Path(Path(path).stem if infer_compression(path) else path).suffix.lower()


def _read_bytes(path: str) -> bytes:
    if path == "-":
        return sys.stdin.buffer.read()
    try:
        with Path(path).expanduser().open("rb") as file:
            return compr[infer_compression(path)](file, mode="r").read()
    except Exception as error:  # Each kind of compression has its own types.
        raise UserError(
            f"Cannot read {path}: {getattr(error, 'strerror', '') or error}."
        ) from error


def decode(data: bytes, path: str) -> str:
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)
    encoding = found["encoding"] or "utf-8"  # It names none for text with control characters.

    def refusal(before: str, cause: str) -> UserError:
        line = before.count("\n") + 1
        return UserError(f"{path}, line {line}: {cause}.")

    unknown = "the file is damaged, mixes encodings or has another than UTF-8. Save it as UTF-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise refusal(data[: error.start].decode("latin-1"), unknown) from error
    if "\0" in text:
        raise refusal(text.partition("\0")[0], "this is binary data, not text")
    if not encoding.lower().startswith("utf") and GARBLED.search(text):
        raise refusal(data.decode(errors="replace").partition("\ufffd")[0], unknown)
    return text


def read_json_objects(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields ("file, line N", object) from JSON Lines, or from one JSON array of objects."""
    text = read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_object_without_repeats, strict=False)
    line, counted, position, in_list = 1, 0, 0, False
    while (gap := BETWEEN_VALUES.match(text, position)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        if text[gap.end()] == ("]" if in_list else "["):
            position, in_list = gap.end() + 1, not in_list
            continue
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            noticed = f", noticed at line {error.lineno}" if error.lineno != line else ""
            raise UserError(f"{path}, line {line}: not JSON ({error.msg}{noticed}).") from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: {error}.") from error
        if not isinstance(value, dict):
            raise UserError(f"{path}, line {line}: expected an object, found {value!r:.60}.")
        yield f"{path}, line {line}", value
    if in_list:
        raise UserError(f"{path}, line {line}: the list is not closed by a ].")


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f'the key "{key}" appears twice with different values')
    return result


def write_whole(path: Any, content: bytes, *, is_private: bool = False) -> None:
    """A crash leaves the old file or the new one. `path` may be an `epath.Path` at a URL."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.write_bytes(content)
    if is_private and os.path.exists(temporary):  # A bucket has its own rules.
        os.chmod(temporary, 0o600)
    sync(temporary)
    temporary.replace(path)
    with contextlib.suppress(OSError):  # Some file systems cannot, and the file is in place.
        sync(path.parent)  # Until its folder is synced too, a power cut can undo the rename.


def sync(path: Any) -> None:
    if isinstance(path, Path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def children(folder: Any) -> list[Any]:
    """A bucket may list a folder's own marker among its entries."""
    return sorted(path for path in folder.iterdir() if path != folder) if folder.is_dir() else []


def remove_folder(folder: Any) -> None:
    if folder.exists():
        shutil.rmtree(folder) if isinstance(folder, Path) else folder.rmtree()
