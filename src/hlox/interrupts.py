"""Holding Ctrl-C back, where a `KeyboardInterrupt` would do harm.

One can come between any two steps, such as taking a resource and entering the `try` that gives it back.
That would leave a lock held, or an object of LLVM's to be freed twice.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _StandIn:
    """Notes the signals that were meant for `handler`."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler
        self.noted: list[tuple[Any, ...]] = []

    def __call__(self, *arguments: Any) -> None:
        self.noted.append(arguments)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect at the end of the block. Python interrupts no thread but the main one."""
    handler = (
        signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    )
    if not callable(handler) or isinstance(handler, _StandIn):
        yield
        return
    stand_in = _StandIn(handler)
    signal.signal(signal.SIGINT, stand_in)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if stand_in.noted:
            handler(*stand_in.noted.pop())


def _end_in_child() -> None:
    """The thread that would have ended the block may not live on after a fork."""
    if isinstance(current := signal.getsignal(signal.SIGINT), _StandIn):
        signal.signal(signal.SIGINT, current.handler)


os.register_at_fork(after_in_child=_end_in_child)
