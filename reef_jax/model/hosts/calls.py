"""Calls that every host makes. On one host, each of them is a plain call."""

import functools
import pickle
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from reef_jax.model.hosts.replay import Host, Leader

T = TypeVar("T")

host: Host | None = None  # Set by `cluster`, if there are several.


def on_all_hosts(function: Callable[..., T], *arguments: Any) -> T:
    """The function and its arguments must pickle. If it fails on any host, it fails here."""
    if isinstance(host, Leader):
        return host.call(function, arguments, is_program=False)
    return function(*arguments)


@dataclass(frozen=True, eq=False)
class Program:
    """A jitted function that runs on all hosts. Inside another one, call its `jitted`."""

    jitted: Any
    origin: tuple[Callable[..., Any], tuple]  # How another host finds its own.

    def __call__(self, *arguments: Any) -> Any:
        if isinstance(host, Leader):
            return host.call(_run_program, (self, *arguments), is_program=True)
        return self.jitted(*arguments)

    def __reduce__(self) -> tuple:
        return self.origin


def _run_program(program: Program, *arguments: Any) -> Any:
    return program.jitted(*arguments)


def program(**options: Any) -> Callable[[Callable[..., Any]], Program]:
    """`jax.jit`, for a function at the top of a module."""
    return lambda f: Program(jax.jit(f, **options), (pkgutil.resolve_name, (_name(f),)))


def programs(make: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that returns a named tuple of jitted ones. Equal arguments share compiles."""

    @functools.cache
    def made(*arguments: Any) -> Any:
        group = make(*arguments)
        return group._make(
            Program(jitted, (_member, (_name(make), arguments, at)))
            for at, jitted in enumerate(group)
        )

    return made


def _name(function: Any) -> str:
    return f"{function.__module__}:{function.__qualname__}"


def _member(name: str, arguments: tuple, at: int) -> Program:
    return pkgutil.resolve_name(name)(*arguments)[at]


def place(tree: Any, sharding: Sharding) -> Any:
    """Puts NumPy arrays on the devices."""
    return on_all_hosts(_place, tree, sharding) if host else jax.device_put(tree, sharding)


def _place(tree: Any, sharding: Sharding) -> Any:
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


def fetch(array: jax.Array, index: int | None = None) -> np.ndarray:
    """Brings an array, or one entry of its first axis, to process 0."""
    if index is None and (array.is_fully_addressable or array.is_fully_replicated):
        return np.asarray(array)
    assert isinstance(array.sharding, NamedSharding)
    return np.asarray(_gathered(NamedSharding(array.sharding.mesh, PartitionSpec()), array, index))


@program(static_argnums=0)
def _gathered(everywhere: Sharding, array: jax.Array, index: jax.Array | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(array if index is None else array[index], everywhere)


def share_out(function: Callable[[Sequence[Any]], list[T]], items: Sequence[Any]) -> list[T]:
    """`function(items)`, with each host's processors taking an equal part."""
    return on_all_hosts(_share_out, function, items) if host else function(items)


def _share_out(function: Callable[[Sequence[Any]], list[T]], items: Sequence[Any]) -> list[T]:
    assert host
    count, own = jax.process_count(), None
    try:
        own = function(items[jax.process_index() :: count])
    finally:  # The others wait for this part, even if it failed.
        parts = list(map(pickle.loads, host.exchange(pickle.dumps(own))))
    return [] if None in parts else [parts[at % count][at // count] for at in range(len(items))]
