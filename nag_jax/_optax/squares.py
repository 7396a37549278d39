"""`update` for a method that is given residuals, and forms its own gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import norms
from nag_jax._backend import repeat_in_place
from nag_jax._bounds import Bounds
from nag_jax._convergence.state import FEW_PARAMETERS
from nag_jax._optax import stepping
from nag_jax._optax.adapter import bounds_for, check_state, is_wrapped
from nag_jax._optax.bounded import as_box, kept_inside
from nag_jax._optax.layout import Layout, automatically
from nag_jax._optax.states import PackedSearch, QuasiNewtonState, pack, unpack
from nag_jax._records import Evaluation
from nag_jax._search.iteration import requested
from nag_jax._search.state import Phase, Search
from nag_jax._squares import handover, iteration
from nag_jax._squares.jacobian import value_and_gradient
from nag_jax._squares.proposal import Problem
from nag_jax._squares.terms import ResidualFn, flat_terms
from nag_jax._status import Status
from nag_jax._trees import Tree, jit_when_eager, select, standard_promotion

_CALL = (
    "    updates, state = tx.update(None, state, params, residual_fn=fun, data=data)"
)
_UNLIMITED = 2**30
_ROUNDINGS = 256  # Between two ways of computing one gradient.


class Evaluated(NamedTuple):
    """From a driver: the loss and gradient at `params`, and the evaluations left."""

    value: Array
    grad: Tree
    budget: Array
    active: Array  # False in a lane that has stopped, while others go on.


class _Call(NamedTuple):
    momentum: Any
    updates: Tree  # None if there are none to check.
    params: Tree
    problem: tuple[ResidualFn, Tree, tuple[Any, ...]]
    loss_changed: Array
    bounds: Bounds | None
    evaluated: Evaluated | None


def update(
    method: Any,
    momentum: Any,
    own_bounds: Any,
    updates: Tree,
    state: QuasiNewtonState,
    params: Tree = None,
    *,
    residual_fn: ResidualFn | None = None,
    data: Tree = None,
    args: tuple[Any, ...] = (),
    loss_changed: Any = False,
    evaluated: Evaluated | None = None,
    driver_bounds: Bounds | None = None,
    **for_other_links: Any,
) -> tuple[Tree, QuasiNewtonState]:
    if params is None or residual_fn is None:
        missing = "params" if params is None else "residual_fn="
        raise TypeError(
            f"{method.name}'s update needs {missing}, got None. Use least_squares, not "
            f"minimize, or call it as:\n{_CALL}"
        )
    if is_wrapped(params, evaluated and evaluated.grad):
        raise ValueError(
            f"{method.name} needs all of params for residual_fn, so it cannot be in "
            "optax.masked, partition or flatten; freeze parameters with equal bounds."
        )
    check_state(method, state, params, params if updates is None else updates)
    bounds = bounds_for(params, own_bounds, driver_bounds)
    if evaluated and stepping.same(updates, evaluated.grad) is True:
        updates = None
    problem, changed = (residual_fn, data, tuple(args)), jnp.asarray(loss_changed, bool)
    call = _Call(momentum, updates, params, problem, changed, bounds, evaluated)
    return _update(method, state, call)


@jit_when_eager
@standard_promotion()
def _update(
    method: Any, state: QuasiNewtonState, call: _Call
) -> tuple[Tree, QuasiNewtonState]:
    layout = Layout.of(call.params)
    x = layout.flatten(call.params, state.search.vectors[0])
    packed, point = automatically(_step, (state.search, x))(
        method, state.search, x, call
    )
    updates = kept_inside(call.bounds, call.params, layout.unflatten(point - x))
    return updates, state._replace(search=packed, count=state.count + 1)


def _step(
    method: Any, packed: PackedSearch, x: Array, call: _Call
) -> tuple[PackedSearch, Array]:
    layout = Layout.of(call.params)
    terms, box = (
        flat_terms(*call.problem, layout),
        as_box(call.bounds, call.params, x),
    )
    if call.evaluated is None:
        loss, gradient = value_and_gradient(terms, x)
        budget, active = _UNLIMITED, True
    else:
        loss, grad, budget, active = call.evaluated
        gradient = layout.flatten(grad, x)
    precision, yes = layout.precision(x, loss), jnp.array(True)
    seen = Evaluation(x, loss.astype(x.dtype), gradient, call.loss_changed, yes)
    mu, seen = stepping.refusing_derivatives(
        (jnp.asarray(call.momentum, x.dtype), seen)
    )
    leads = packed.method[method.name]["leads"] != 0
    problem = Problem(terms, box, precision, mu, jnp.where(active & leads, budget, 0))

    def gauss_newton(_: Array, old: tuple[PackedSearch, Array]) -> Any:
        search = iteration.advance(method.equations, problem, unpack(old[0]), seen)
        return pack(search, method.name), requested(search, box)

    def quasi_newton(_: Array, old: tuple[PackedSearch, Array]) -> Any:
        # The point is read from the loop's state, so that XLA leaves the work here.
        here = seen._replace(params=old[1])
        new, _ = stepping.advance(method, mu, old[0], here, precision, box)
        few = precision.size <= FEW_PARAMETERS
        search = handover.resumed_if_due(unpack(old[0]), unpack(new), seen, few)
        return pack(search, method.name), requested(search, box)

    # Loops of one turn or none, as a branch would copy H.
    result = repeat_in_place(active & leads, gauss_newton, (packed, x))
    packed, point = repeat_in_place(active & ~leads, quasi_newton, result)
    if call.updates is None:
        return packed, point
    search = _stopped_if_altered(
        unpack(packed), call.updates, layout, seen, precision.params
    )
    return pack(search, method.name), requested(search, box)


def _stopped_if_altered(
    search: Search, updates: Tree, layout: Layout, seen: Evaluation, eps: float
) -> Search:
    """A Gauss-Newton step cannot follow a gradient that is not Jᵀr."""
    given = (
        layout.flatten(x, seen.params)
        for x in (updates, jax.tree.map(jnp.conj, updates))
    )
    size, *errors = norms(seen.gradient, *(x - seen.gradient for x in given))
    residuals = jnp.sqrt(2 * seen.loss) + search.memory["extent"]
    rounding = _ROUNDINGS * eps * jnp.sqrt(search.memory["trace"]) * residuals
    altered = jnp.minimum(*errors) > eps**0.5 * size + rounding
    phase = jnp.minimum(search.line.phase, Phase.REFRESH)
    stopped = search._replace(
        line=search.line._replace(phase=phase),
        info=search.info._replace(status=jnp.int32(Status.GRADIENT_MISMATCH)),
        memory=search.memory | {"leads": jnp.int32(0)},
    )
    small = (x._replace(curvature=None) for x in (stopped, search))
    return select(altered, *small)._replace(curvature=search.curvature)
