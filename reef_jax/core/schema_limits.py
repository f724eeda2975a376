"""The limits on the JSON schemas of one request, checked before llguidance sees any of them.

llguidance follows references by recursion, so a long chain of them overflows the stack and ends
the process. Other shapes cost it seconds for each token.
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import UserError

# These three are for all of a request's schemas together.
MAX_CHARACTERS = 1_000_000
MAX_VALUES = 50_000
MAX_PROPERTIES = 5_000

MAX_DEPTH = 64
MAX_REFERENCE_DEPTH = 1_000
MAX_OBJECT_PROPERTIES = 400
MAX_PATTERN_CHARACTERS = 2_000
MAX_FORCED = 10_000  # The characters or items that one keyword may demand.

PATTERN_PIECE = re.compile(
    r"""
    \{\s*(?P<least>\d+)\s*(?:,\s*\d*\s*)?\}  # A counted repeat.
    | \\[pPxuU]\{[^}]*\} | \\.               # An escape.
    | \[\^?\]?(?:\\.|[^\]\\])*\]             # A class of characters.
    | .
    """,
    re.VERBOSE | re.DOTALL,
)


def check_schemas(schemas: list[Json]) -> None:
    """Raises a UserError that names the first limit which these schemas exceed."""
    text = json.dumps(schemas)
    _require(len(text), MAX_CHARACTERS, "characters")
    _check_text(text)


# Cached, since every choice of a request brings the same schemas.
@functools.lru_cache(maxsize=8)
def _check_text(text: str) -> None:
    values = 0
    properties = 0
    for schema in json.loads(text):
        reference_depths: dict[tuple[int, str], int] = {}
        for value, depth, resource in _walk(schema):
            values += 1
            _require(values, MAX_VALUES, "values")
            _require(depth, MAX_DEPTH, "levels")
            if not isinstance(value, dict):
                continue
            _check_keywords(value)
            properties += _count_properties(value)
            if isinstance(target := value.get("$ref"), str):
                key = (resource, target)
                reference_depths[key] = max(depth, reference_depths.get(key, 0))
        # A chain passes each reference once at most, so no chain is deeper than this sum.
        total = sum(reference_depths.values())
        _require(total, MAX_REFERENCE_DEPTH, "levels, summed over its different $refs")
    _require(properties, MAX_PROPERTIES, "properties")


def _walk(schema: Json) -> Iterator[tuple[Any, int, int]]:
    """Every value, with its depth and the resource against which a `$ref` in it is resolved.

    It visits what is no keyword too, since a reference may point anywhere.
    """
    waiting: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    while waiting:
        value, depth, resource = waiting.pop()
        if isinstance(value, dict):
            if any(isinstance(value.get(name), str) for name in ("$id", "id")):
                resource = id(value)
            waiting += [(inner, depth + 1, resource) for inner in value.values()]
        elif isinstance(value, list):
            waiting += [(inner, depth + 1, resource) for inner in value]
        yield value, depth, resource


def _count_properties(schema: Json) -> int:
    lists = (schema.get(name) for name in ("properties", "required"))
    return max((len(each) for each in lists if isinstance(each, dict | list)), default=0)


def _check_keywords(schema: Json) -> None:
    _require(_count_properties(schema), MAX_OBJECT_PROPERTIES, "properties in one object")
    for name in ("minLength", "minItems", "minProperties"):
        if isinstance(least := schema.get(name), int | float):
            _require(least, MAX_FORCED, f"as {name}")
    choices = schema["enum"] if isinstance(schema.get("enum"), list) else []
    for constant in (schema.get("const"), *choices):
        if isinstance(constant, str):
            _require(len(constant), MAX_FORCED, "characters in a constant")
    by_pattern = schema.get("patternProperties")
    for pattern in (schema.get("pattern"), *(by_pattern if isinstance(by_pattern, dict) else ())):
        if isinstance(pattern, str):
            _require(len(pattern), MAX_PATTERN_CHARACTERS, "characters in a pattern")
            size = written_out_size(pattern)
            _require(size, MAX_FORCED, "characters in a pattern whose repeats are written out")


def written_out_size(pattern: str) -> int:
    """The characters of a regular expression, with each counted repeat taken at its least count."""
    groups: list[list[int]] = [[]]  # For each open group, the sizes of its pieces.
    for piece in PATTERN_PIECE.finditer(pattern):
        if piece[0] == "(":
            groups.append([])
        elif piece[0] == ")" and len(groups) > 1:
            closed = groups.pop()
            groups[-1].append(sum(closed))
        elif piece["least"] and groups[-1]:
            groups[-1][-1] *= max(1, int(piece["least"]))
        elif piece[0] not in "^$|?*+":
            groups[-1].append(1)
    return sum(map(sum, groups))


def _require(found: float, limit: int, what: str) -> None:
    if found > limit:
        raise UserError(f"The JSON schema is too large to enforce: it has over {limit:,} {what}.")
