"""Reads text files as people save them, and keeps line numbers for error messages."""

import codecs
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reef_jax.core.errors import UserError

# UTF-32 first: its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# Space, commas, the marks that joined files leave behind, comment lines and Markdown fences.
BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]|(?:#|//|```).*)*+")


def read_text(path: str) -> str:
    """The text of a file, or of standard input for "-", with every line ending as "\\n"."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    text = _decode(data, path).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: this is binary data, not text.")
    return text


def _decode(data: bytes, path: str) -> str:
    encoding = next((name for mark, name in BYTE_ORDER_MARKS if data.startswith(mark)), None)
    try:
        return data.decode(encoding or _guess_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: these bytes are not valid {error.encoding}, so the file is "
            "damaged or mixes encodings. Save it as UTF-8."
        ) from error


def _guess_encoding(data: bytes) -> str:
    even_zeros, odd_zeros = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if max(even_zeros, odd_zeros) > min(len(data), 4096) // 8:
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    # Text in Windows-1252 almost never holds a valid multi-byte UTF-8 sequence by chance.
    if data.isascii() or not data.decode("utf-8", errors="ignore").isascii():
        return "utf-8"
    return "cp1252"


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
