"""How a run stands, and what to do about it."""

import enum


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
        "Converged: the gradient is within gtol, or zero to the working precision."
    ),
    Status.STALLED: (
        "Stalled: no step lowers the loss, but the gradient is not small. The loss may "
        "have a kink or an edge here, or too few digits: try float64 "
        "(jax_enable_x64) and, on a GPU or TPU, compute the loss under "
        "jax.default_matmul_precision('highest')."
    ),
    Status.NON_FINITE: (
        "The loss or its gradient is NaN or too large to represent. Check the start "
        "and the data; with a first-order optimizer, lower the learning rate."
    ),
    Status.UNBOUNDED: (
        "The loss seems unbounded below, or the parameters are diverging. Check the "
        "sign of the loss, or add a penalty."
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
    Status.TARGET_REACHED: "The loss reached the target.",
    Status.MAX_EVALS: f"Used all of max_evals without converging. {_RESUME}",
    Status.OUT_OF_PATIENCE: (
        "The score did not improve for `patience` iterations, so the best point is "
        "returned. Raise patience to search for longer."
    ),
    Status.STOPPED: f"Stopped by the callback. {_RESUME}",
    Status.INTERRUPTED: f"Interrupted. {_RESUME}",
}
