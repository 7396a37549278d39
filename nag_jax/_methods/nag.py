"""Nesterov's accelerated gradient."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from nag_jax import _checks
from nag_jax._optax.layout import place, vector_sharding
from nag_jax._optax.states import NagIterateState, NagState
from nag_jax._trees import Tree, combine, working_dtype, zeros_like


def nag_step(
    w: Tree, v: Tree, grad: Tree, lr: ArrayLike = 0.01, momentum: ArrayLike = 0.9
) -> tuple[Tree, Tree]:
    """One NAG step: v ← μv + η·grad, then w ← w − v.

    Args:
        w: The iterate, a pytree.
        v: The velocity, shaped like `w`; zeros at the start.
        grad: The gradient at the look-ahead point w − μv.
        lr: The learning rate η > 0.
        momentum: μ in [0, 1).

    Returns:
        The new `w` and the new `v`.
    """
    _checks.check_rate("lr", lr)
    _checks.check_momentum(momentum)
    _checks.check_inexact("w", w)
    _checks.check_inexact("v", v)
    _checks.check_alike(w=w, v=v, grad=grad)
    v = combine(momentum, v, lr, grad)
    return combine(1, w, -1, v), v


def nag(
    learning_rate: optax.ScalarOrSchedule = 0.01,
    momentum: optax.ScalarOrSchedule = 0.9,
    *,
    params_at: Literal["lookahead", "iterate"] = "lookahead",
) -> optax.GradientTransformationExtraArgs:
    """Nesterov's accelerated gradient, as an Optax transformation of `nag_step`.

    At a constant rate the default equals `optax.sgd(..., nesterov=True)`.

    Args:
        learning_rate: A positive number, or a schedule, which may reach 0.
        momentum: A number in [0, 1), or a schedule.
        params_at: With "lookahead", `params` hold the look-ahead point, so an ordinary
            training loop is true NAG and `eval_params` gives the iterate. With
            "iterate" they hold the iterate, and you take each gradient at
            `lookahead_params`.
    """
    if params_at not in ("lookahead", "iterate"):
        raise ValueError(
            f"params_at must be 'lookahead' or 'iterate', got {params_at!r}."
        )
    # `optax.inject_hyperparams` hands over a schedule's values as arrays.
    scheduled = callable(learning_rate) or isinstance(learning_rate, Array)
    _checks.check_rate("learning_rate", _at(learning_rate, 0), scheduled=scheduled)
    _checks.check_momentum(_at(momentum, 0))
    init = _init_lookahead if params_at == "lookahead" else _init_iterate
    # Partials keep the numbers as data, so new ones need no new compilation.
    return optax.GradientTransformationExtraArgs(
        Partial(init, momentum), Partial(_update, learning_rate, momentum)
    )


def _at(schedule: optax.ScalarOrSchedule, count: ArrayLike) -> Any:
    return schedule(count) if callable(schedule) else schedule


def _init_lookahead(momentum: optax.ScalarOrSchedule, params: Tree) -> NagState:
    _checks.check_inexact("params", params)
    first = jnp.array(_at(momentum, 0), working_dtype(params))
    velocity = zeros_like(params)
    # A scalar that joined the mesh only after a step would compile the next again.
    count, sharding = jnp.zeros((), jnp.int32), vector_sharding(params)
    return NagState(
        place(count, sharding, None), velocity, place(first, sharding, None)
    )


def _init_iterate(momentum: optax.ScalarOrSchedule, params: Tree) -> NagState:
    return NagIterateState(*_init_lookahead(momentum, params))


def _update(
    learning_rate: optax.ScalarOrSchedule,
    momentum: optax.ScalarOrSchedule,
    updates: Tree,
    state: NagState,
    params: Tree = None,
    **for_other_links: Any,
) -> tuple[Tree, NagState]:
    given = {} if params is None else {"params": params}
    _checks.check_alike(state=state.velocity, updates=updates, **given)
    count, dtype = optax.safe_increment(state.count), state.next_momentum.dtype
    rate = jnp.asarray(_at(learning_rate, state.count), dtype)
    next_momentum = jnp.array(_at(momentum, count), dtype)
    velocity = combine(state.next_momentum, state.velocity, rate, updates)
    if isinstance(state, NagIterateState):
        step = jax.tree.map(jnp.negative, velocity)
    else:
        step = combine(-next_momentum, velocity, -rate, updates)
    return step, type(state)(jnp.asarray(count), velocity, next_momentum)
