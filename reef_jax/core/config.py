"""Loads configs by name or path, applies overrides, and compares them key by key."""

import ast
import difflib
import importlib
import os
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from reef_jax.core import plugins
from reef_jax.core.errors import UserError, suggestion

SHIPPED = "reef_jax.configs"
BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def shipped_names() -> list[str]:
    return [found.name for found in pkgutil.iter_modules(importlib.import_module(SHIPPED).__path__)]


def load_config(source: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a shipped config's name or a Python file, then sets dotted keys from `overrides`.

    `name:argument` passes one string to `get_config`. Text is converted to the key's type.
    """
    name, argument = str(source), None
    if ":" in name and not Path(name).is_file():
        name, argument = name.rsplit(":", 1)
    try:
        module = _import_config(name)
        config = module.get_config() if argument is None else module.get_config(argument)
    except UserError:
        raise
    except Exception as error:
        # For a misspelt key, ml_collections prints the whole section before its suggestion.
        cause = re.sub(r"Other fields present: .*\}\W*n?", "", plugins.describe_failure(error))
        raise UserError(f"Cannot load {source}: {cause}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(
            f"get_config() in {source} returned {type(config).__name__}. Return a config, such as "
            "reef_jax.configs.base.get_config() with your changes."
        )
    # Set on the file's own config first, so that values derived with `get_ref` follow.
    own_keys, overrides = flatten(config), overrides or {}
    for key in overrides.keys() & own_keys.keys():
        _set(config, key, overrides[key])
    return with_overrides(config, overrides)


def _import_config(name: str) -> ModuleType:
    if Path(name).expanduser().is_file():
        return plugins.import_file(Path(name).expanduser())
    if name in shipped_names():
        return importlib.import_module(f"{SHIPPED}.{name}")
    raise UserError(
        f"{name} is neither a file nor a shipped config."
        f"{suggestion(Path(name).stem, shipped_names())} Shipped: {', '.join(shipped_names())}."
    )


def with_defaults(values: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """`base` updated with `values`. An unknown key is an error even if `values` was unlocked."""
    config = importlib.import_module(f"{SHIPPED}.base").get_config()
    known = flatten(config)
    for key, value in flatten(values).items():
        if key not in known:
            raise UserError(f"Unknown config key {key}. Did you mean {_nearest_key(key, known)}?")
        _set(config, key, value)
    return config


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    return with_defaults(flatten(config) | dict(overrides))


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differences(old: ConfigDict, new: ConfigDict) -> dict[str, tuple[Any, Any]]:
    before, after = flatten(old), flatten(new)
    return {key: (before[key], after[key]) for key in after if before[key] != after[key]}


def _set(config: ConfigDict, key: str, value: Any) -> None:
    kind = type(config[key])
    section, _, name = key.rpartition(".")
    try:
        (config[section] if section else config)[name] = _convert(value, kind)
    except (KeyError, OverflowError, SyntaxError, TypeError, ValueError) as error:
        wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
        raise UserError(
            f"{key} must be {wanted.get(kind, 'a list of strings')}, not {value!r}."
        ) from error


def _nearest_key(key: str, known: Mapping[str, Any]) -> str:
    """The last part counts on its own too, so `learning_rate` finds `optimizer.learning_rate`."""
    section, _, name = key.rpartition(".")
    if same := [other for other in known if other.endswith(f".{name}")]:
        near = difflib.get_close_matches(
            section, [other.partition(".")[0] for other in same], n=1, cutoff=0.7
        )
        return f"{near[0]}.{name}" if near else " or ".join(same)

    def likeness(candidate: str) -> float:
        pairs = [(key, candidate), (key.rpartition(".")[2], candidate.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return max(known, key=likeness)


def _convert(value: Any, kind: type) -> Any:
    if kind is tuple:
        if isinstance(value, str):
            is_list = value.startswith(("(", "[")) and value.endswith((")", "]"))
            value = ast.literal_eval(value) if is_list else [value] if value else []
        items = (value,) if isinstance(value, str) else tuple(value)
        if not all(isinstance(item, str) for item in items):
            raise TypeError(value)
        return items
    if kind is str:
        return os.fspath(value)  # Takes text and paths, and refuses all else.
    if kind is bool:
        return BOOLEANS[str(value).lower()]
    if kind is int and not float(value).is_integer():
        raise ValueError(value)
    return int(value) if kind is int and str(value).isdigit() else kind(float(value))
