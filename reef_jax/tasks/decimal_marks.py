"""Notes which answers of a table may be written with a decimal comma. No cell's text changes.

Only the whole table can tell whether `1,250` is a thousand or a decimal, and only a reward can tell
whether it is a number at all. So the cell carries what the table knows to the reward.
"""

import re
from collections.abc import Sequence

EITHER_WAY = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([. \u00a0\u202f]\d{3})+),\d+|-?\d{1,3}(\.\d{3}){2,}")
DECIMAL_POINT = re.compile(r"-?(\d*|\d{1,3}(,\d{3})+)\.\d+|-?\d{1,3}(,\d{3}){2,}")
# One number, perhaps with a sign, a currency or a unit.
AMOUNT = re.compile(r"[-−+$€£¥ ]*+(?P<digits>[.,]?\d(?:[\d., \u00a0\u202f]*\d)?)[^\d,()\[\]{}]*+")
LONGEST_AMOUNT = 400  # Characters.


class LocalNumber(str):
    """A cell as it was written, whose commas and points may not mean what they do in English."""

    in_english: str = ""  # The same amount with a decimal point. It is empty if that is ambiguous.
    doubt: str = ""  # The refusal that a numeric reward gives if it is.


def with_decimal_point(digits: str) -> str:
    """A number that has a decimal comma, written with a point and no thousands separators."""
    return re.sub(r"[.\s]", "", digits).replace(",", ".")


def noting_decimal_marks(cells: Sequence[tuple[str, str]], *, has_semicolons: bool) -> list[str]:
    """The texts of a column's (origin, text) cells, with a `LocalNumber` wherever one is needed.

    The column's clear cases decide what `1,250` and `1.250` mean. Without semicolons between the
    cells, `1,2` may be a list, so it decides nothing and is itself in doubt.
    """
    amounts = [_digits(text) for _, text in cells]
    clear = [digits for digits in amounts if not EITHER_WAY.fullmatch(digits)]
    has_commas = any(map(DECIMAL_COMMA.fullmatch, clear))
    has_points = any(map(DECIMAL_POINT.fullmatch, clear))
    if not has_semicolons and (has_points or not has_commas):
        return [text for _, text in cells]

    def noted(origin: str, text: str, digits: str) -> str:
        cell = LocalNumber(text)
        if EITHER_WAY.fullmatch(digits):
            if has_commas == has_points or not has_semicolons:
                whole = re.sub("[.,]", "", digits)
                cell.doubt = (
                    f"{origin}: the answer {text} could be {whole} or a decimal. Write it as "
                    f"{whole}, or as {digits.replace(',', '.')}0."
                )
                return cell
            if has_points:
                return text
        elif not DECIMAL_COMMA.fullmatch(digits):
            return text
        elif not has_semicolons:
            cell.doubt = (
                f"{origin}: the answer {text} could be one number or a list. Write it as "
                f"{with_decimal_point(digits)}, or put a space after each comma."
            )
            return cell
        cell.in_english = text.replace(digits, with_decimal_point(digits))
        return cell

    return [noted(*cell, digits) for cell, digits in zip(cells, amounts, strict=True)]


def _digits(text: str) -> str:
    amount = AMOUNT.fullmatch(text) if len(text) < LONGEST_AMOUNT else None
    return amount["digits"] if amount else ""
