"""Reads a row's other columns, whether they came from JSON or from a table's text."""

import ast
import functools
import json
import re
from collections.abc import Mapping
from typing import Any


@functools.lru_cache(maxsize=1024)  # Each row asks for the same few.
def plain_name(name: Any) -> str:
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def named(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in columns.items()}


def as_list(text: str) -> Any:
    """As JSON, or as Python prints it. Anything else is a SyntaxError or a ValueError."""
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text.strip())
