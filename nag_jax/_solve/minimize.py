"""Minimise a loss with any Optax optimizer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from nag_jax._lanes import in_groups
from nag_jax._methods.ssnaq import ssnaq
from nag_jax._optax import adapter
from nag_jax._optax.layout import Layout, vector_sharding
from nag_jax._solve import chunks, derivatives, interrupts, jaxprs, loop, resume
from nag_jax._solve.compiled import compiled_for
from nag_jax._solve.model import Model, take_apart
from nag_jax._solve.recording import make_task
from nag_jax._solve.result import Result, make_result
from nag_jax._solve.task import (
    Limits,
    Packed,
    Task,
    evaluate,
    make_limits,
    open_optimizer,
    pack_optimizer,
)
from nag_jax._status import Status
from nag_jax._trees import Tree, is_traced

MAX_EVALS = 10_000
_LARGE, _CHEAP, _FEW_PAIRS = 1024, 64, 10  # Parameters, operations for each, and pairs.


@interrupts.watched()
def minimize(
    fun: Callable[..., Any],
    params: Tree,
    optimizer: optax.GradientTransformation | None = None,
    *,
    args: tuple[Any, ...] = (),
    bounds: Any = None,
    has_aux: bool = False,
    max_evals: int = MAX_EVALS,
    gtol: float | None = None,
    target: float | None = None,
    monitor: Callable[[Tree], Any] | None = None,
    patience: int | None = None,
    progress: bool | None = None,
    callback: Callable[[Result], Any] | None = None,
    state: Any = None,
) -> Result:
    """Minimise `fun(params, *args)` in a compiled loop.

    By default it runs until no progress is possible at the working precision. Ctrl-C
    returns the result so far. Under `jax.jit` or `jax.vmap` it is one loop with no host
    contact. The result's `params`, `value` and `aux` can be differentiated with respect
    to `args`, `bounds` and all that `fun` closes over; where the run did not end at a
    minimum that fixes them, their derivatives are NaN.

    Each call traces `fun` and `monitor` as they stand, with products at full precision
    unless you have chosen another. It compiles only if their operations or shapes are
    new: other values in `args`, and other arrays in closures or globals, cost nothing.

    Args:
        fun: The loss: a real scalar, or with `has_aux` a pair (value, aux).
        params: The start, any pytree. Leaves that are not arrays or numbers stay fixed.
            In an Equinox module only floating-point arrays are trained, and in a Flax
            NNX module only `nnx.Param`s.
        optimizer: Any Optax transformation; `ssnaq()` by default, but with 10 pairs for
            a cheap loss of over 1,024 bounded parameters.
        args: Further arguments of `fun`, such as the data. A number is traced unless
            `fun` needs its value, as for `range` or `reshape`.
        bounds: A tuple (lower, upper). Each side is a number, None for an open side,
            or a tree like `params` that may stop early at either. The start is moved
            inside, `fun` is never called outside, and equal bounds freeze a parameter.
        has_aux: Whether `fun` also returns `aux`.
        max_evals: This call's budget of evaluations. An Optax line search can overshoot
            it.
        gtol: Stop when the Euclidean norm of the gradient is at most this.
        target: Stop when the loss is at most this.
        monitor: A score of `params`, such as a validation loss. It is computed at each
            iterate, and the iterate with the lowest score is returned. If every score
            is NaN, the loss decides.
        patience: Stop after this many iterations in which the score did not fall.
        progress: Whether to show a bar; by default, on long runs in a terminal or a
            notebook.
        callback: Called with the result so far, about five times a second and at the
            end. Return True to stop; all but a boolean is ignored.
        state: An earlier result or its `state`, to go on from where that run stood;
            `params` then give only the structure and the fixed leaves. If the loss or
            its data are new, the old losses are forgotten, the curvature is kept, and
            the monitor's best point is evaluated anew. A bare optimizer state is
            accepted too, with its raw `params`. Either may be in any form that
            `restore` reads.
    """
    model, limits = take_apart(params), make_limits(max_evals, gtol, target, patience)
    optimizer, bounds = take_bounds(optimizer, bounds)
    task = make_task(fun, model, args, has_aux, monitor, bounds=bounds)
    optimizer = _default(task, model) if optimizer is None else optimizer
    return solve(fun, task, model, optimizer, limits, progress, callback, state)


def _default(task: Task, model: Model) -> optax.GradientTransformation:
    """Bounds make old pairs stale, so those are not worth many cheap gradients."""
    if task.bounds is None or task.objective is None:
        return ssnaq()
    size = Layout.of(model.trained).size
    cheap = size > _LARGE and jaxprs.work(task.objective.program.jaxpr) < _CHEAP * size
    return ssnaq(memory_size=_FEW_PAIRS if cheap else "auto")


def take_bounds(optimizer: Any, bounds: Any) -> tuple[Any, Any]:
    """The driver looks after the bounds that a bare optimizer was made with."""
    own = adapter.own_bounds(optimizer)
    if bounds is None and own is not None:
        return adapter.without_bounds(optimizer), own
    return optimizer, bounds


def solve(
    fun: Any,
    task: Task,
    model: Model,
    optimizer: optax.GradientTransformation,
    limits: Limits,
    progress: bool | None,
    callback: Callable[[Result], Any] | None,
    state: Any,
) -> Result:
    """The driver of a single run."""
    inputs = task, (pack_optimizer(optimizer), model.trained)
    task, (packed, params) = derivatives.without_derivatives(inputs)
    task, (limits, state) = (
        task.for_run(),
        derivatives.without_derivatives((limits, state)),
    )

    def report(carry: loop.Carry) -> Result:
        if is_traced(inputs):
            carry = derivatives.attached(*inputs, limits, carry)
        return make_result(task, model, carry)

    call = compiled_for(fun, (task, packed, params)).call

    def begin(state: Any) -> loop.Carry:
        if vector_sharding(params) is None:
            return call(resume.begin, task, packed, params, state)
        # Under jit, `init` could not see the sharding, which decides its padding too.
        init, update = open_optimizer(packed)
        blank = Partial(_blank, jax.eval_shape(lambda: init(params)))
        starter = pack_optimizer(optax.GradientTransformation(blank, update))
        state = init(task.inside(params)) if state is None else state
        return call(resume.begin, task, starter, params, state)

    result = chunks.drive(
        functools.partial(
            call,
            _run_in_groups if is_traced(inputs) else loop.run,
            task,
            packed,
            limits,
            donate_argnames="carry",
        ),
        resume.begin_from(state, begin),
        limits.max_evals,
        report,
        progress,
        callback,
    )
    if result.status is Status.NON_FINITE and jax.config.values["jax_debug_nans"]:
        evaluate(task, result.state.params)  # JAX then shows where the NaN arises.
    return result


def _run_in_groups(
    task: Task, optimizer: Packed, limits: Limits, carry: loop.Carry, until: Any
) -> loop.Carry:
    return in_groups(loop.run)(task, optimizer, limits, carry, until)


def _blank(shapes: Tree, params: Tree) -> Tree:
    """Stands in for `init` where a state is only compared with what it would give."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
