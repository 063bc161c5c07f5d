"""What makes hlox safe to use first from several threads at once, and to fork while other threads use it.

One lock covers lazy imports, LLVM and whatever is built once for the process. A fork waits for it, so a
child inherits none of those half done. With a single lock there is no order of locks to get wrong.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging  # noqa: F401 (see `register_at_fork` below)
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from hlox.interrupts import uninterrupted

P = ParamSpec("P")
T = TypeVar("T")

_IMPORT_PATIENCE_SECONDS = 10.0

process_lock = threading.RLock()
"""A finaliser must never wait for this, since it may have interrupted what the holder is waiting for."""
# A fork runs the latest hook first. This one must go before that of `logging`, whose lock an import may need.
os.register_at_fork(
    before=process_lock.acquire, after_in_parent=process_lock.release, after_in_child=process_lock.release
)


@contextlib.contextmanager
def lock_if_free(patience_seconds: float = 0) -> Iterator[bool]:
    """Holds `process_lock` if no other thread keeps it for longer than this, and says whether it does."""
    with uninterrupted():
        is_held = process_lock.acquire(timeout=patience_seconds)
        try:
            yield is_held
        finally:
            if is_held:
                process_lock.release()


def importing() -> contextlib.AbstractContextManager[object]:
    """For imports inside a function. Threads that enter a package by different modules see it half made."""
    # The holder may be waiting for a module that this very thread is importing, so do not wait for ever.
    return lock_if_free(_IMPORT_PATIENCE_SECONDS)


@functools.cache
def imported(name: str) -> Any:
    """The module with this name. Only the first call waits for the lock."""
    with importing():
        return importlib.import_module(name)


def built_once(build: Callable[P, T]) -> Callable[P, T]:
    """Like `functools.cache`, under which threads that race each build a value, and all but one are dropped."""
    values: dict[object, T] = {}

    @functools.wraps(build)
    def get(*arguments: P.args, **options: P.kwargs) -> T:
        key = (arguments, *options.items())
        if key not in values:
            with process_lock:
                if key not in values:
                    values[key] = build(*arguments, **options)
        return values[key]

    return get


class cached_property(functools.cached_property[T]):
    """Python 3.12's. In 3.11 all instances share a lock, which a forked child may find held for ever."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()
