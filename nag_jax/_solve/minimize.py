"""Minimise a loss with any Optax optimizer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from nag_jax._methods.ssnaq import ssnaq
from nag_jax._optax.layout import vector_sharding
from nag_jax._solve import chunks, loop
from nag_jax._solve.result import Result, make_result
from nag_jax._solve.resume import begin_from
from nag_jax._solve.task import make_limits, make_task, open_optimizer, pack_optimizer
from nag_jax._trees import Tree

MAX_EVALS = 10_000

_begin = jax.jit(loop.begin)
_run = jax.jit(loop.run, donate_argnames="carry")


def minimize(
    fun: Callable[..., Any],
    params: Tree,
    optimizer: optax.GradientTransformation | None = None,
    *,
    args: tuple[Any, ...] = (),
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
    contact. Calling it again with the same `fun` and new `args` compiles nothing.

    Args:
        fun: The loss: a real scalar, or with `has_aux` a pair (value, aux).
        params: The start, any pytree. Leaves that are not arrays or numbers stay fixed,
            so an Equinox model can be passed as it is.
        optimizer: Any Optax transformation; `ssnaq()` by default.
        args: Further arguments of `fun`, such as the data.
        has_aux: Whether `fun` also returns `aux`.
        max_evals: This call's budget of evaluations. An Optax line search, and the two
            evaluations that judge a stall of an Optax optimizer, can overshoot it.
        gtol: Stop when the Euclidean norm of the gradient is at most this.
        target: Stop when the loss is at most this.
        monitor: A score of `params`, such as a validation loss. It is computed at each
            iterate, and the iterate with the lowest score is returned.
        patience: Stop after this many iterations in which the score did not fall.
        progress: Whether to show a bar; by default, on long runs in a terminal or a
            notebook.
        callback: Called with the result so far, about five times a second and at the
            end. Return True to stop.
        state: An earlier `result.state` for the same `fun`, to go on from where that
            run stood; `params` then give only the structure. If `args` are new, the
            old losses are forgotten and the curvature is kept. A bare optimizer state
            is accepted too, with its raw `params`. Either may be in any form that
            `restore` reads.
    """
    task, params = make_task(fun, params, args, has_aux, monitor)
    limits = make_limits(max_evals, gtol, target, patience)
    packed = pack_optimizer(ssnaq() if optimizer is None else optimizer)

    def begin(state: Any) -> loop.Carry:
        if vector_sharding(params) is None:
            return _begin(task, packed, params, state)
        # Under jit, `init` could not see the sharding, which decides its padding too.
        init, update = open_optimizer(packed)
        blank = Partial(_blank, jax.eval_shape(lambda: init(params)))
        starter = pack_optimizer(optax.GradientTransformation(blank, update))
        return _begin(task, starter, params, init(params) if state is None else state)

    return chunks.drive(
        functools.partial(_run, task, packed, limits),
        begin_from(state, begin),
        limits.max_evals,
        functools.partial(make_result, task),
        progress,
        callback,
    )


def _blank(shapes: Tree, params: Tree) -> Tree:
    """Stands in for `init` where a state is only compared with what it would give."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
