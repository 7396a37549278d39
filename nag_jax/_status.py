"""How a run stands, and what to do about it."""

import enum
from typing import Any

import numpy as np


class Status(enum.IntEnum):
    """The state of a run. Arrays hold these as integers: `Status(int(code))`."""

    RUNNING = 0
    LOSS_CHANGING = 1
    CONVERGED = 2
    STALLED = 3
    NON_FINITE = 4
    UNBOUNDED = 5
    GRADIENT_MISMATCH = 6
    LINE_SEARCH_FAILED = 7
    TARGET_REACHED = 8
    MAX_EVALS = 9
    OUT_OF_PATIENCE = 10
    STOPPED = 11
    INTERRUPTED = 12
    PLATEAU = 13

    @property
    def message(self) -> str:
        """What happened, and what to do next."""
        return _MESSAGES[self]


# Statuses from this one on mean that the run has stopped.
FIRST_STOP = Status.CONVERGED

_RESUME = "Pass state=result.state to continue."
_MESSAGES = {
    Status.RUNNING: "Still running.",
    Status.LOSS_CHANGING: (
        "The loss keeps changing between evaluations, as with minibatches, so single "
        "steps cannot be judged. Pass value_fn= for the current batch, or hold each "
        "batch for many steps and pass loss_changed=True when you replace it. There "
        "is no learning rate to lower: the first argument is the momentum."
    ),
    Status.CONVERGED: (
        "Converged: the gradient is within gtol, or this is a minimum at the working "
        "precision, where no smaller gradient can be had."
    ),
    Status.STALLED: (
        "Stalled: the optimizer makes no progress, but this is not a smooth minimum. "
        "The loss may have a kink or an edge here, or too few digits: in float32, try "
        "float64 (jax_enable_x64). A first-order optimizer may need another rate."
    ),
    Status.NON_FINITE: (
        "The loss or its gradient is NaN or too large to represent. Check the start "
        "and the data; with a first-order optimizer, lower the learning rate."
    ),
    Status.UNBOUNDED: (
        "The loss has no finite minimum this way: it goes on falling as the parameters "
        "grow. Check the sign of the loss, or add a penalty."
    ),
    Status.GRADIENT_MISMATCH: (
        "The gradient does not match the loss: the loss rises where the gradient says "
        "that it falls. Check custom derivatives and stop_gradient, for example with "
        "jax.test_util.check_grads."
    ),
    Status.LINE_SEARCH_FAILED: (
        "The line search found no decrease down to a step size of 1e-4. Use "
        "restart=True, or ssnaq."
    ),
    Status.PLATEAU: (
        "The loss no longer depends on a parameter that it did depend on at the start, "
        "as when a peak has moved off the data or a rate has grown huge. Start "
        "elsewhere, or give that parameter bounds."
    ),
    Status.TARGET_REACHED: "The loss reached the target.",
    Status.MAX_EVALS: f"Used all of max_evals without converging. {_RESUME}",
    Status.OUT_OF_PATIENCE: (
        "The score did not improve for `patience` iterations, so the best point is "
        "returned. Raise patience to search for longer."
    ),
    Status.STOPPED: f"Stopped by the callback. {_RESUME}",
    Status.INTERRUPTED: f"Interrupted. {_RESUME}",
}
_FLAT = (
    "Stalled: the loss is flat around the start, so nothing shows the way down. Start "
    "where the loss depends on the parameters."
)
_UNDERFLOW = (
    "Stalled: the loss is so small that its changes underflow. Multiply it by a large "
    "constant, or use float64 (jax_enable_x64)."
)


def underflow_level(dtype: Any) -> float:
    """A loss below this cannot show a gain of ε² of itself."""
    limits = np.finfo(dtype)
    return float(limits.tiny) / float(limits.eps) ** 2


def describe(status: Any, loss: Any, grad_norm: Any) -> Any:
    """Each run's message, with the cause of a stall where its readings show one."""
    loss = np.asarray(loss)

    def message(code: int, faint: bool, flat: bool) -> str:
        if code != Status.STALLED or not (faint or flat):
            return Status(code).message
        return _UNDERFLOW if faint else _FLAT

    faint = np.abs(loss) < underflow_level(loss.dtype)
    return np.frompyfunc(message, 3, 1)(
        np.asarray(status), faint, np.asarray(grad_norm) == 0
    )
