"""Imports the user's own Python files, and says where in them an error arose."""

import importlib.machinery
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from reef_jax.core.errors import UserError, suggestion
from reef_jax.core.text_files import read_text


def search_for_modules_in(folder: str | os.PathLike[str]) -> None:
    """Appends, so that a user's `random.py` cannot shadow a library."""
    if (entry := str(Path(folder).resolve())) not in sys.path:
        sys.path.append(entry)


def import_file(path: Path) -> ModuleType:
    search_for_modules_in(path.parent)
    name = f"reef_jax_user_{path.stem}"
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__file__ = str(path.resolve())
    sys.modules[name] = module  # Dataclasses look their module up by name.
    # Compiled afresh: cached bytecode misses an edit made within the same second.
    exec(compile(read_text(str(path)), module.__file__, "exec"), module.__dict__)
    return module


def load_function(key: str, name: str, parameters: Sequence[str]) -> Callable[..., Any]:
    """`name` is the `module:function` that the config gives for `key`."""
    source, _, attribute = name.rpartition(":")
    search_for_modules_in(Path.cwd())
    try:
        is_file = source.endswith(".py")
        module = import_file(Path(source)) if is_file else importlib.import_module(source)
    except Exception as error:
        raise UserError(
            f"Cannot import {key}={name}: {describe_failure(error)}. Modules are sought on the "
            "Python path, beside the config file and in the working directory."
        ) from error
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(
            f"{key}={name}: {source} has no function {attribute}."
            f"{suggestion(attribute, dir(module))}"
        )
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise UserError(f"{key}={name} must take ({', '.join(parameters)}): {error}.") from error
    return function


def describe_failure(error: BaseException) -> str:
    """The error, and the innermost line of the user's code that led to it."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {error.msg}"
    ours = (str(Path(__file__).parents[1]), sys.base_prefix + os.sep + "lib", "<")
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith(ours)]
    # Their code is what we called and its neighbours; the libraries that it calls lie elsewhere.
    own = [f for f in outside if Path(f.filename).parent == Path(outside[0].filename).parent]
    place = f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
    return f"{place}{type(error).__name__}: {error}"
