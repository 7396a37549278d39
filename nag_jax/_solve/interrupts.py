"""Let Ctrl-C end a run with its result, and see that it is never lost."""

import contextlib
import contextvars
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class Interrupt:
    pending: bool = False  # Whoever reports it to the user clears this.
    deferred: bool = False  # Raising it during a run could lose a donated carry.


current: contextvars.ContextVar[Interrupt] = contextvars.ContextVar("interrupt")


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Note the first Ctrl-C, and raise it at the end if nothing has reported it.

    Until it is `deferred` it is also raised at once. That alone would not do: Python
    drops an exception that lands in a finaliser or in JAX's garbage-collection hook.
    """
    interrupt, default = Interrupt(), signal.default_int_handler

    def note(*_: Any) -> None:
        interrupt.pending = True
        signal.signal(signal.SIGINT, default)
        if not interrupt.deferred:
            raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    ours = in_main_thread and signal.getsignal(signal.SIGINT) is default
    token = current.set(interrupt)
    try:
        if ours:
            signal.signal(signal.SIGINT, note)
        yield
    finally:
        current.reset(token)
        if ours:
            signal.signal(signal.SIGINT, default)
    if interrupt.pending:
        raise KeyboardInterrupt
