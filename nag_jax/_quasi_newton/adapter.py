"""Present the iteration as an Optax transformation on any pytree."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import NamedSharding
from jax.tree_util import Partial

from nag_jax import _checks
from nag_jax._quasi_newton import iteration, stepping, storage
from nag_jax._quasi_newton.iteration import Method, Parts
from nag_jax._quasi_newton.layout import Layout, place, vector_sharding
from nag_jax._quasi_newton.packing import QuasiNewtonState, pack
from nag_jax._trees import Tree, is_masked, is_traced, zeros_like

_CALL = (
    "    value, grads = jax.value_and_grad(loss)(params)\n"
    "    updates, state = tx.update(grads, state, params, value=value)"
)


def transformation(
    parts: Parts, momentum: Any, memory_size: storage.MemorySize
) -> optax.GradientTransformationExtraArgs:
    _checks.check_momentum(momentum)
    storage.check_memory_size(memory_size)
    if isinstance(memory_size, Array) and not is_traced(memory_size):
        memory_size = int(memory_size)
    if isinstance(momentum, int):
        momentum = float(momentum)
    # Partials keep the momentum as data, so a new one needs no new compilation.
    method = Method(momentum, parts)
    return optax.GradientTransformationExtraArgs(
        Partial(_init, parts, memory_size), Partial(_update, method)
    )


def _init(
    parts: Parts, memory_size: storage.MemorySize, params: Tree
) -> QuasiNewtonState:
    _checks.check_inexact("params", params)
    layout, sharding = Layout.of(params), vector_sharding(params)
    axes = jax.tree.leaves(tuple(sharding.spec)) if sharding else []
    shards = math.prod(sharding.mesh.shape[axis] for axis in axes) if sharding else 1
    size = layout.padded_size(shards)
    pairs = storage.choose_pairs(memory_size, size, layout.dtype, shards)
    state = _allocate(parts, size, pairs, sharding, params)
    # Zeros compile sooner inside jit, but only outside can they take a leaf's sharding.
    return state._replace(grad=zeros_like(params)) if sharding else state


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _allocate(
    parts: Parts,
    size: int,
    pairs: int | None,
    sharding: NamedSharding | None,
    params: Tree,
) -> QuasiNewtonState:
    layout = Layout.of(params)
    vector = place(jnp.zeros(size, layout.dtype), sharding, 0)
    vector = layout.flatten(params, vector)

    search = pack(iteration.init(parts, vector, pairs))
    stale = jnp.array(jnp.inf, vector.dtype)
    state = QuasiNewtonState(search, stale, None, jnp.int32(0))

    def placed(path: Any, leaf: Array) -> Array:
        # H is split by rows; everything else along its last axis, if that is long.
        if path[-1] == jax.tree_util.GetAttrKey("matrix"):
            return place(leaf, sharding, 0 if pairs is None else None)
        return place(leaf, sharding, -1 if leaf.shape[-1:] == (size,) else None)

    state = jax.tree.map_with_path(placed, state)
    return state if sharding else state._replace(grad=zeros_like(params))


def _update(
    method: Method,
    updates: Tree,
    state: QuasiNewtonState,
    params: Tree = None,
    *,
    value: Any = None,
    grad: Tree = None,
    value_fn: Callable[..., Any] | None = None,
    loss_changed: Any = False,
    **extra_args: Any,
) -> tuple[Tree, QuasiNewtonState]:
    if params is None or value is None:
        missing = "params" if params is None else "value="
        raise TypeError(f"update needs {missing}, got None. Call it as:\n{_CALL}")
    _checks.check_scalar("value", value)
    _checks.check_alike(params=params, updates=updates, state=state.grad)
    _check_method(method.parts, state)

    # Inside `masked` or `partition`, `grad` and `value_fn` are for the whole tree.
    masked = any(map(is_masked, jax.tree.leaves(params, is_leaf=is_masked)))
    if masked:
        grad = None
    elif grad is not None:
        _checks.check_alike(updates=updates, grad=grad)
    call = stepping.Call(updates, params, value, grad, jnp.asarray(loss_changed, bool))
    if value_fn is None or masked:
        return stepping.single_step(method, state, call, value_fn is not None)
    keywords = _keywords_for(value_fn, extra_args)
    return stepping.whole_iteration(method, state, call, value_fn, keywords)


def _check_method(parts: Parts, state: QuasiNewtonState) -> None:
    pace = state.search.pace
    if type(pace) is not parts.step_rule.pace:
        raise ValueError(
            f"state belongs to another optimizer (it holds a {type(pace).__name__}); "
            "make a new one with this optimizer's init."
        )


def _keywords_for(
    value_fn: Callable[..., Any], given: dict[str, Any]
) -> dict[str, Any]:
    """The keywords that `value_fn` takes. The others are meant for other links."""
    parameters = inspect.signature(value_fn).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return given
    return {name: value for name, value in given.items() if name in parameters}
