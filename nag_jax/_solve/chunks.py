"""Run the compiled loop in chunks, with the host's turn between them."""

import contextlib
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nag_jax._solve.loop import Carry
from nag_jax._solve.progress import Progress
from nag_jax._solve.result import Result
from nag_jax._status import FIRST_STOP, Status
from nag_jax._trees import is_traced

Advance = Callable[[Carry, Any], Carry]

_CHUNK_SECONDS = 0.2  # Often enough for a bar and for Ctrl-C.
_FIRST_CHUNK = 8  # Short, since the cost of an evaluation is not yet known.
_GROWTH = 256  # A very short chunk is timed too roughly to go further.
# Processes must agree on every chunk, so their clocks cannot choose it.
_DISTRIBUTED_CHUNK = 100


@contextlib.contextmanager
def _quiet_donation() -> Iterator[None]:
    """Under vmap the carry gains an axis, and JAX warns that it cannot reuse it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        yield


@_quiet_donation()
def drive(
    advance: Advance,
    carry: Carry,
    max_evals: Any,
    report: Callable[[Carry], Result],
    progress: bool | None,
    callback: Callable[[Result], Any] | None,
) -> Result:
    """Call `advance(carry, until)`, which consumes its carry, until all lanes stop."""
    until, size = 0, _FIRST_CHUNK
    with (
        _deferred_interrupt() as interrupt,
        contextlib.closing(Progress(progress)) as bar,
    ):
        while not is_traced((carry.status, max_evals)):
            began, until = time.perf_counter(), min(until + size, int(max_evals))
            carry = advance(carry, until)
            if is_traced(carry.status):  # The loss closes over a vmapped value.
                break
            running = np.any(np.asarray(carry.status) < FIRST_STOP)
            size = _next_size(size, time.perf_counter() - began)
            bar.show(carry.n_evals, max_evals, carry.state.best.value)
            stop = False
            if callback is not None:
                try:
                    stop = callback(report(carry))
                except KeyboardInterrupt:
                    interrupt.set()
            if not running:
                return report(carry)
            if stop or interrupt.is_set():
                why = Status.INTERRUPTED if interrupt.is_set() else Status.STOPPED
                status = jnp.where(
                    carry.status < FIRST_STOP, jnp.int32(why), carry.status
                )
                return report(carry._replace(status=status))
            if callback is not None:
                carry = _copy(carry)  # The callback may keep what it was given.
    if callback is not None:
        raise ValueError(
            "callback needs the host, so it cannot be used under jit or vmap; drop it "
            "and read result.history, or call this outside the transformation."
        )
    if progress:
        return report(_with_traced_bar(advance, carry, max_evals))
    return report(advance(carry, max_evals))


@jax.jit
def _copy(carry: Carry) -> Carry:
    return jax.tree.map(jnp.copy, carry)


def _next_size(size: int, seconds: float) -> int:
    if jax.process_count() > 1:
        return _DISTRIBUTED_CHUNK
    return max(1, int(size * min(_CHUNK_SECONDS / max(seconds, 1e-9), _GROWTH)))


def _with_traced_bar(advance: Advance, carry: Carry, max_evals: Any) -> Carry:
    bar = Progress(wanted=True)

    def percent(done: Any, carry: Carry) -> Carry:
        carry = advance(carry, (done + 1) * (max_evals // 100 + 1))
        shown = (carry.n_evals, max_evals, carry.state.best.value)
        jax.debug.callback(bar.show, *shown, ordered=True)
        return carry

    carry = lax.fori_loop(0, 100, percent, carry)
    jax.debug.callback(bar.close, ordered=True)
    return carry


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Note the first Ctrl-C instead of raising it, which could lose a donated carry."""
    interrupt = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    default = signal.default_int_handler
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not default:
        yield interrupt
        return

    def note(*_: Any) -> None:
        interrupt.set()
        signal.signal(signal.SIGINT, default)

    signal.signal(signal.SIGINT, note)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, default)
