"""Futures that stay cancellable until they are settled, since nothing marks them as running."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def succeed(future: Future[T], result: T) -> None:
    with contextlib.suppress(InvalidStateError):  # Cancelled meanwhile.
        future.set_result(result)


def fail(future: Future[T], error: BaseException) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_exception(error)


def settle(future: Future[T], compute: Callable[[], T]) -> None:
    try:
        result = compute()
    except Exception as error:
        fail(future, error)
    else:
        succeed(future, result)


def then(source: Future[T], convert: Callable[[T], U]) -> Future[U]:
    """The future of `convert(result)`. Cancelling it cancels `source`."""
    converted: Future[U] = Future()
    converted.add_done_callback(lambda _: source.cancel())
    source.add_done_callback(lambda _: settle(converted, lambda: convert(source.result())))
    return converted
