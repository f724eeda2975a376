"""Masks the keys in a config, a URL or a message, before any of them is stored or shown.

A value is a key if its name says so, if it has a key's shape, or if it is in a URL's query or
userinfo. Masking twice changes nothing, so a stored config compares equal to the one it came from.
"""

import json
import re
from collections.abc import Callable
from typing import Any

MASK = "[masked-key]"
PLACEHOLDER = "{key}"  # An outside agent's settings say with this where a key is to go.
SHORTEST_KEY = 8  # Local servers take keys such as "x" or "none", which any text may hold.

KEY_SHAPES = re.compile(
    r"\b(sk-[\w-]{20,}|hf_\w{30,}|gh[pousr]_\w{30,}|AKIA[0-9A-Z]{16}|AIza[\w-]{35})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY"
)
SECRET_NAME = re.compile(
    r"((^|_)(keys?|auth|pass|pwd|pat|sig|dsn|headers)|(api|access|secret|private)keys?|token"
    r"|secrets?|passw(or)?d|passphrase|credentials?|authorization|bearer|cookie|signature)[_\d]*$"
)
# A whole value with twenty letters and digits in a row, as no word and no model's name has.
OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z\d]{20})[\w.+=-]+", re.ASCII)
URL = re.compile(r"""://[^\s"'<>]+""")
BEARER = re.compile(r"(?<=\bBearer )[\w.~+/=-]{8,}")
# NAME=VALUE, or "NAME": "VALUE".
ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]++)(=["']?|["']: ?["'])""")
ASSIGNED = re.compile(r"""[^\s"'&]+""")
# The keys that hold whatever the user likes. Elsewhere, only a name or a whole URL marks a secret.
OPEN_KEYS = re.compile(r"user\..*|.*extra_body|.*url|agent\.(variables|command)")

Hide = Callable[[str], str]
_known: set[str] = set()


def masked_config(config: Any, prefix: str = "") -> dict[str, Any]:
    """A flat or nested config as a plain dictionary, with `MASK` in place of each key.

    From then on `masked_text` hides those keys too, wherever a message quotes them.
    """
    return {name: _masked_value(f"{prefix}{name}", value) for name, value in config.items()}


def masked_url(url: str) -> str:
    """The URL with `MASK` for its userinfo and for each value of its query."""
    return _masked_url(url, _hide)


def masked_text(text: str) -> str:
    """A message without anything that looks like a key, nor the keys of a masked config."""
    return _masked_patterns(without_known_keys(text), _hide)


def without_known_keys(text: str) -> str:
    """A text without the keys of any config that was masked, and otherwise as it was."""
    for key in sorted(_known, key=len, reverse=True):
        text = text.replace(key, MASK)
    return text


def _hide(value: str) -> str:
    return value if not value or PLACEHOLDER in value else MASK


def _hide_and_remember(value: str) -> str:
    hidden = _hide(value)
    key = value.removeprefix("Bearer ")
    if hidden != value and len(key) >= SHORTEST_KEY and MASK not in key:
        _known.add(key)
    return hidden


def _is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name[-100:])
    return bool(SECRET_NAME.search(words.lower()))


def _masked_value(key: str, value: Any) -> Any:
    if hasattr(value, "items"):
        return masked_config(value, f"{key}.")
    if isinstance(value, list | tuple):
        # In a command line, the option before a value is that value's name.
        options = [each if re.fullmatch(r"--[\w-]+", str(each)) else "" for each in ("", *value)]
        items = [
            _masked_value(f"{key}.{option}" if _is_secret_name(option) else key, item)
            for option, item in zip(options, value, strict=False)
        ]
        return tuple(items) if isinstance(value, tuple) else items
    is_named = any(map(_is_secret_name, key.split(".")))
    if isinstance(value, str):
        masked = _hide_and_remember(value) if is_named else _masked_string(key, value)
        return value if masked == value else masked
    # The command line reads a key of digits as a number. A token's id is shorter.
    if is_named and isinstance(value, int) and len(str(value)) >= SHORTEST_KEY:
        return _hide_and_remember(str(value))
    return value


def _masked_string(key: str, text: str) -> str:
    if not OPEN_KEYS.fullmatch(key):
        is_url = re.fullmatch(r"\w+://\S+", text)
        return _masked_url(text, _hide_and_remember) if is_url else text
    if key.endswith("url"):
        text = _masked_url(text, _hide_and_remember)
    if key == "agent.variables" and "=" in text:
        name, _, value = text.partition("=")
        return f"{name}={_masked_value(f'user.{name}', value)}"
    if OPAQUE.fullmatch(text) or "PRIVATE KEY-----" in text:
        return _hide_and_remember(text)
    try:
        fields = json.loads(text)
    except (RecursionError, ValueError):
        fields = None
    if not isinstance(fields, dict):
        return _masked_patterns(text, _hide_and_remember)
    masked = masked_config(fields, "user.")
    return text if masked == fields else json.dumps(masked)


def _masked_url(url: str, hide: Hide) -> str:
    address, mark, query = url.partition("?")
    address = re.sub(r"(?<=://)[^/]+(?=@)", lambda found: hide(found[0]), address, count=1)
    fields = []
    for field in query.split("&"):
        name, equals, value = field.partition("=")
        fields.append(f"{name}={hide(value)}" if equals and value.strip("=") else hide(field))
    return address + mark + "&".join(fields)


def _masked_patterns(text: str, hide: Hide) -> str:
    text = URL.sub(lambda found: _masked_url(found[0], hide), text)
    for shape in (KEY_SHAPES, BEARER):
        text = shape.sub(lambda found: hide(found[0]), text)
    pieces = []
    end = 0
    for name in ASSIGNMENT.finditer(text):
        is_secret = name.start() >= end and _is_secret_name(name[1])
        if is_secret and (value := ASSIGNED.match(text, name.end())):
            pieces += [text[end : value.start()], hide(value[0])]
            end = value.end()
    return "".join([*pieces, text[end:]])
