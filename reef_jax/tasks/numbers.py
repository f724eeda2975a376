"""Finds the numbers in a text, by exact value, however they are written.

Every pattern here is bounded or possessive, and nothing is evaluated, so the time is linear in the
text and no signal or subprocess is needed.
"""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

MAX_DIGITS = 200
MAX_EXPONENT = 200
MULTIPLES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9}
CURRENCY = "$€£¥₹₩₽"

_PLAIN = r"-?\d{1,200}+(?:\.\d{1,200}+)?"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>\n]{0,100}+>>", ""),  # GSM8K's calculator notes.
        (r"[−–‐‑]", "-"),
        (r"⁄", "/"),
        (r"\{,\}|,\\!", ","),
        (r"(?<=\d)(?:\\[,;!]|['’])(?=\d{3}(?!\d))", ","),
        (r"\^\{?\\circ\}?|\\degree|\\left|\\right(?!arrow)|\\displaystyle|\\[()\[\]!]", ""),
        (r"\\[,;: ]|\\q?quad|~", " "),
        (r"\\([$%])", r"\1"),
        (r"\\(?:times|cdot)", "×"),
        (r"\\div", "÷"),
        (r"\\approx|≈", "="),
        (r"\\(?:text\w{0,4}|math\w{2,4}|mbox|bm|underline) ?\{([^{}]{0,200}+)\}", r" \1 "),
        (r"(\\[dtc]?frac) ?(\d)", r"\1{\2}"),  # Either part may be one digit with no braces.
        (r"(\\[dtc]?frac ?\{[^{}]{0,200}+\}) ?(\d)", r"\1{\2}"),
        (r"(\d) ?(\\[dtc]?frac)", r"\1 \2"),
        (rf"\\[dtc]?frac ?\{{ *({_PLAIN}) *\}} ?\{{ *({_PLAIN}) *\}}", r"\1/\2"),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"(?<=[a-zA-Z]) ?\^\{?[23]\}?(?!\d)", ""),  # Square and cubic units.
        (r"(?i)\bnegative (?=[$\d])", "-"),
    )
]
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?+|(?<![\w.])\.\d++"
_NUMBER = re.compile(
    rf"(?:(?<![a-zA-Z\d)%])(?P<minus>-)[{CURRENCY}]?)?(?<![a-zA-Z\d])"
    rf"(?:(?P<whole>\d++) (?=\d++/\d))?(?P<value>{_DECIMAL})(?:/(?P<divisor>-?(?:{_DECIMAL})))?"
    r"(?:(?:[eE]| ?[×x*] ?10\^\{?)(?P<exponent>[-+]?\d++)\}?)?"
    rf"(?: (?P<multiple>(?i:{'|'.join(MULTIPLES)}))\b)?"
    r"(?P<percent> {0,2}%| (?i:per ?cent)\b)?"
)
# Beside these a number is only a part of the value, as in 2π, 3x, √18, 2^10, π/4 or (8, ∞).
_SYMBOL = r"[π√∞α-ω]|\\[a-z]{1,12}|\bpi\b|\binf(?:inity)?\b"
_SYMBOL_AFTER = re.compile(
    r" ?(?:[\^π√±]|\\[a-z]|pi\b|sqrt)|[abiknxyz]\b|[.,]\d| [-+*/×÷] ?\Z"
    rf"| ?[-+*/×÷] ?\(?(?:{_SYMBOL}|sqrt|[eiknxyz]\b(?!['’.]\w))|, ?[-+]?(?:∞|\\infty|inf\b)"
    r"|!{1,2}(?:\$| ?[/×÷] ?[\d(])| ?[<>≤≥]=? ?[knxyz]\b"
)
_SYMBOL_BEFORE = re.compile(
    r"(?:[\^√±π]|\\[a-z]{1,12}|\b(?:sqrt|log|ln|sin|cos|tan|exp)|\}\{|\b[a-z]_|\b[nxyz] ?[-+*/]"
    rf"|(?:{_SYMBOL}|\b[eik]|\d!)\}}? ?[-+*/×÷]|[)}}]/|(?:∞|\\infty|\binf) ?,|\b[knxyz] ?[<>≤≥]=?)"
    r"[ ({]{0,2}\Z|\d[.,]\Z"
)


@dataclass(frozen=True)
class Number:
    value: Fraction  # As written: 25 for 25%.
    is_percent: bool = False

    def matches(self, other: "Number") -> bool:
        """25% matches 0.25, and also 25, since questions often ask "what percent"."""
        if self.is_percent == other.is_percent:
            return self.value == other.value
        percent, plain = (self, other) if self.is_percent else (other, self)
        return plain.value in (percent.value, percent.value / 100)

    def __str__(self) -> str:
        decimal = repr(float(self.value)) if abs(self.value) < 1e15 else "0"
        is_decimal = self.value.denominator > 1 and Fraction(decimal) == self.value
        return (decimal if is_decimal else str(self.value)) + "%" * self.is_percent


class Mention(NamedTuple):
    start: int
    end: int
    number: Number | None  # None if it is too long, undefined, or a part of something symbolic.


def normalise(text: str) -> str:
    """Rewrites Unicode and LaTeX spellings of numbers as plain ones."""
    text = re.sub(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))", ",", text)
    # NFKC alone would turn 5² into 52, and 1½ into 11/2.
    text = re.sub(r"[⁰¹²³⁴-⁹⁻]++", r"^\g<0>", text)
    text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def find_numbers(text: str) -> list[Mention]:
    """The numbers of a normalised text."""
    mentions = []
    for match in _NUMBER.finditer(text):
        start, end = match.span()
        before = text[max(0, start - 16) : start]
        is_part = _SYMBOL_AFTER.match(text, end) or _SYMBOL_BEFORE.search(before)
        mentions.append(Mention(start, end, None if is_part else _number(match)))
    return mentions


def _number(match: re.Match[str]) -> Number | None:
    if len(match.group()) > MAX_DIGITS or abs(int(match["exponent"] or 0)) > MAX_EXPONENT:
        return None
    value, divisor = (
        Fraction((match[part] or "1").replace(",", "")) for part in ("value", "divisor")
    )
    if divisor == 0:
        return None
    value = int(match["whole"] or 0) + value / divisor
    value *= Fraction(10) ** int(match["exponent"] or 0)
    value *= MULTIPLES.get((match["multiple"] or "").casefold(), 1)
    return Number(-value if match["minus"] else value, bool(match["percent"]))
