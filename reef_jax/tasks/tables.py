"""Reads CSV and TSV files as spreadsheets save them."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any

from reef_jax.core.errors import UserError
from reef_jax.core.text_files import read_text
from reef_jax.tasks.cells import plain_name
from reef_jax.tasks.columns import LONGEST_CELL, Columns, Row

logger = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
TITLE_LINES, LONGEST_HEADER = 50, 100_000
SUMMARY_ROWS = ("total", "totals", "grand_total", "subtotal")

EITHER_WAY = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([. \u00a0\u202f]\d{3})+),\d+|-?\d{1,3}(\.\d{3}){2,}")
DECIMAL_POINT = re.compile(r"-?(\d*|\d{1,3}(,\d{3})+)\.\d+|-?\d{1,3}(,\d{3}){2,}")


def read_table(path: str, columns: Columns, encoding: str) -> list[Row]:
    lines = list(io.StringIO(read_text(path, encoding)))
    start, delimiter = _find_header(path, lines, columns)
    records = _records(path, lines, start, delimiter)
    _, header = next(records)
    for name in header:
        if header.count(name) > 1 and plain_name(name):
            raise UserError(f"{path}, line {start + 1}: two columns are named {name}. Rename one.")
    named = max(at + 1 for at, name in enumerate(header) if name)
    rows: list[tuple[str, dict[str, Any]]] = []
    for origin, cells in records:
        is_comment = len(cells) == 1 < len(header) and cells[0].startswith(("#", "```"))
        if cells == header or is_comment:  # Joined files repeat their header.
            continue
        if any(cells[named:]):
            raise UserError(
                f"{origin}: {len(cells)} cells under {named} column names. Put quotes around any "
                f"cell that holds a {delimiter!r}."
            )
        if plain_name(cells[0][:80] if cells else "") in SUMMARY_ROWS:
            raise UserError(f"{origin}: the {cells[0]} row is not a task. Remove it.")
        rows.append((origin, {n: cell for n, cell in zip(header, cells, strict=False) if n}))
    for name in header:
        if plain_name(name) in columns.answer_names:
            _settle_decimal_marks(rows, name, is_european=delimiter == ";")
    return list(rows)


def _find_header(path: str, lines: list[str], columns: Columns) -> tuple[int, str]:
    """The first line with the most known column names. Lines above it are a title."""

    def known_names(candidate: tuple[int, str]) -> int:
        line, delimiter = candidate
        names = {plain_name(cell) for cell in lines[line][:LONGEST_HEADER].split(delimiter)}
        has_question = not names.isdisjoint(columns.question_names)
        return has_question and 1 + (not names.isdisjoint(columns.answer_names))

    candidates = itertools.product(range(min(len(lines), TITLE_LINES)), DELIMITERS)
    best = max(candidates, key=known_names, default=None)
    if best is None or not known_names(best):
        raise UserError(
            f"{path}, line 1: no header names a column {' or '.join(columns.question_names)}. Add "
            "one such as question,answer, or set data.question_column and data.answer_column."
        )
    return best


def _records(
    path: str, lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(LONGEST_CELL)
    # The strict reader would refuse the spaces that people leave after a closing quote.
    padding = re.compile(rf'"(?<=[^"]") +(?={re.escape(delimiter)}|$)')
    tidy = [padding.sub('"', line) for line in lines[start:]]
    if delimiter == "\t" and _is_a_row_a_line(tidy):
        for number, line in enumerate(tidy, start + 1):
            yield f"{path}, line {number}", list(map(_unquoted, line.split("\t")))
        return
    reader = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        origin = f"{path}, line {start + reader.line_num + 1}"
        try:
            yield origin, [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            cause = f'a quote is not closed, or not doubled ("") inside a cell ({error})'
            if "field limit" in str(error):
                cause = f"a cell may have {LONGEST_CELL:,} characters, and this one has more"
            raise UserError(f"{origin}: {cause}.") from error


def _is_a_row_a_line(lines: list[str]) -> bool:
    """Most TSV writers quote nothing, so there a quote must not join two full rows."""
    tabs = {line.count("\t") for line in lines if line.strip() and not _is_comment(line)}
    return len(tabs) == 1 and tabs != {0}


def _is_comment(line: str) -> bool:
    """Such a line may also end a quoted cell, and then it has a quote."""
    return line.startswith(("#", "```")) and "\t" not in line and '"' not in line


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    if is_quoted and '"' not in cell[1:-1].replace('""', ""):
        return cell[1:-1].replace('""', '"').strip()
    return cell


def _settle_decimal_marks(
    rows: list[tuple[str, dict[str, Any]]], name: str, *, is_european: bool
) -> None:
    """Rewrites decimal commas. The column's clear cases decide what 1,250 and 1.250 mean.

    Without semicolons between the cells, 1,2 may be a list, and so it decides nothing.
    """
    values = [(origin, row, row[name]) for origin, row in rows if 0 < len(row.get(name, "")) < 400]
    clear = [value for _, _, value in values if not EITHER_WAY.fullmatch(value)]
    commas, points = (any(map(p.fullmatch, clear)) for p in (DECIMAL_COMMA, DECIMAL_POINT))
    if not is_european and (points or not commas):
        return
    rewritten = []
    for origin, row, value in values:
        is_unclear = EITHER_WAY.fullmatch(value)
        if is_unclear and (commas == points or not is_european):
            digits = re.sub("[.,]", "", value)
            raise UserError(
                f"{origin}: the answer {value} could be {digits} or a decimal. Write it as "
                f"{digits}, or as {value.replace(',', '.')}0."
            )
        if commas if is_unclear else DECIMAL_COMMA.fullmatch(value):
            row[name] = re.sub(r"[.\s]", "", value).replace(",", ".")
            rewritten.append((origin, value, row[name]))
    if rewritten and not is_european:
        logger.warning(
            "%s: the answer %s is read as %s, and others like it. In a list, put a space after "
            "each comma.",
            *rewritten[0],
        )
