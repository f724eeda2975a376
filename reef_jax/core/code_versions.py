"""Tells whether a user's reward or environment is still the one that gave an earlier score."""

import contextlib
import hashlib
import inspect
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from reef_jax.core import plugins
from reef_jax.core.secrets import masked_config

OUR_PACKAGE = Path(__file__).resolve().parents[1]
INSTALLED = {"site-packages", "dist-packages"}


def code_version(references: Iterable[str], config: ConfigDict) -> str:
    """A hash of these plug-ins' code. It is empty if all of them are shipped ones.

    It covers the user's own modules that they import, and the `user` keys if they take `config`.
    """
    parts: list[Any] = []
    for reference in references:
        if ":" in reference:
            target = plugins.find("reward", reference)
            parts.append([plugins.name_of(target), *_texts_behind(target)])
            if _takes_config(target):
                parts.append(masked_config(config.user, "user."))
    if not parts:
        return ""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _takes_config(target: Any) -> bool:
    methods = inspect.getmembers(target, inspect.isfunction) if isinstance(target, type) else []
    functions = [target, *(method for _, method in methods)]
    return any("config" in inspect.signature(function).parameters for function in functions)


def _texts_behind(target: Any) -> list[str]:
    """The text of its module, and of the modules in that folder which it imports."""
    target = getattr(target, "func", target)
    module = _module_of(target)
    if not module or not (path := _file_of(module)):
        # A notebook has no file, but it remembers the cell that defined a function.
        with contextlib.suppress(OSError, TypeError):
            return [inspect.getsource(target)]
        return []
    found = {path}
    waiting = [module]
    while waiting:
        for value in list(vars(waiting.pop()).values()):
            other = _module_of(value)
            file = other and _file_of(other)
            if other and file and file not in found and _is_users(file, path.parent):
                found.add(file)
                waiting.append(other)
    return sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in found)


def _module_of(value: Any) -> ModuleType | None:
    if isinstance(value, ModuleType):
        return value
    owner = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    return sys.modules.get(getattr(owner, "__module__", None) or "")


def _file_of(module: ModuleType) -> Path | None:
    name = vars(module).get("__file__") or ""
    return Path(name).resolve() if name.endswith(".py") and Path(name).is_file() else None


def _is_users(file: Path, folder: Path) -> bool:
    if not file.is_relative_to(folder) or file.is_relative_to(OUR_PACKAGE):
        return False
    return not INSTALLED & set(file.relative_to(folder).parts)
