"""The three quasi-Newton methods, each a choice of parts for the one iteration."""

import optax
from jax.typing import ArrayLike

from nag_jax._quasi_newton import corrections, formulas, lookahead, step_rules
from nag_jax._quasi_newton.adapter import transformation
from nag_jax._quasi_newton.iteration import Parts
from nag_jax._quasi_newton.storage import MemorySize

SSNAQ = Parts(
    lookahead=lookahead.estimated,
    step_rule=step_rules.Adaptive(),
    correction=corrections.powell_damping,
    formula=formulas.self_scaled_broyden,
    scaled=True,
    guarded=True,
)


def ssnaq(
    momentum: ArrayLike = 0.9, *, memory_size: MemorySize = "auto"
) -> optax.GradientTransformationExtraArgs:
    """Self-scaled Nesterov-accelerated quasi-Newton: the method we recommend.

    It needs no tuning and does not depend on the scale of the loss. Call it as
    `update(grads, state, params, value=value)`, and read the answer with
    `eval_params`. `update` also takes these keywords, here and in `mnaq` and `naq`:

    - `value_fn`: the loss as a function of `params`. Each call then makes a whole
      iteration, `params` are accepted iterates, and each call may have a new batch.
      Other keywords that `value_fn` takes are passed on to it.
    - `grad`: the gradient before any earlier link of a chain changed it.
    - `loss_changed`: True on the first call after the data were resampled.

    Args:
        momentum: In [0, 1). The look-ahead goes at most this fraction of the last step.
        memory_size: "dense" for a full inverse Hessian, a number of pairs for limited
            memory, or "auto": dense up to 4,096 parameters and limited above.
    """
    return transformation(SSNAQ, momentum, memory_size)


def mnaq(
    momentum: ArrayLike = 0.85,
    *,
    restart: bool = True,
    memory_size: MemorySize = "auto",
) -> optax.GradientTransformationExtraArgs:
    """The modified Nesterov-accelerated quasi-Newton method (arXiv:1910.09158).

    It replaces the line search with an explicit step size. It is not scale-free, so
    normalise the data. `update` is called as for `ssnaq`.

    Args:
        momentum: In [0, 1). With 0 this is the paper's mBFGS.
        restart: Keep the old iterate and drop the velocity when the loss would rise.
            False gives the published method exactly, which can diverge.
        memory_size: As for `ssnaq`.
    """
    parts = _published(step_rules.Explicit(restart), corrections.add_xi, restart)
    return transformation(parts, momentum, memory_size)


def naq(
    momentum: ArrayLike = 0.85,
    *,
    restart: bool = True,
    memory_size: MemorySize = "auto",
) -> optax.GradientTransformationExtraArgs:
    """The Nesterov-accelerated quasi-Newton method, with a backtracking line search.

    `update` is called as for `ssnaq`.

    Args:
        momentum: In [0, 1). With 0 this is BFGS.
        restart: As for `mnaq`. With False the search also fails below a step size of
            1e-4, as published; with True it goes on, and then resets H.
        memory_size: As for `ssnaq`.
    """
    step_rule = step_rules.Halving(shortest=0.0 if restart else 1e-4)
    parts = _published(step_rule, corrections.uncorrected, restart)
    return transformation(parts, momentum, memory_size)


def _published(
    step_rule: step_rules.StepRule, correction: corrections.Correction, restart: bool
) -> Parts:
    if not isinstance(restart, bool):
        raise TypeError(f"restart must be True or False, got {restart!r}.")
    return Parts(
        lookahead.evaluated,
        step_rule,
        correction,
        formulas.bfgs,
        scaled=False,
        guarded=restart,
    )
