"""What the user asked for, as a pytree whose numbers are data and whose code is static.

That split is why new `args`, limits or momenta need no new compilation.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from nag_jax import _checks
from nag_jax._trees import Skeleton, Tree, is_array, is_numeric, split

_MOST_EVALS = 2**30  # Counts are int32, and a chunk is added to them.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Any pytree, in a form that can cross `jit`."""

    dynamic: list[Any]
    skeleton: Skeleton = field(metadata={"static": True})

    def open(self) -> Tree:
        return self.skeleton.fill(self.dynamic)


class Limits(NamedTuple):
    max_evals: Any
    gtol: Any
    target: Any
    patience: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    fun: Packed
    args: Packed
    monitor: Packed
    model: Skeleton = field(metadata={"static": True})  # The static part of `params`.
    has_aux: bool = field(metadata={"static": True})

    def with_static_leaves(self, params: Tree) -> Tree:
        return self.model.fill(jax.tree.leaves(params))

    def loss(self, params: Tree) -> tuple[Any, Tree]:
        output = self.fun.open()(self.with_static_leaves(params), *self.args.open())
        if self.has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError(
                "has_aux=True, so fun must return (value, aux), got a "
                f"{type(output).__name__}; return a pair, or drop has_aux."
            )
        value, aux = output if self.has_aux else (output, None)
        _checks.check_scalar("the loss", value)
        return value, aux

    def score(self, params: Tree) -> Array:
        score = self.monitor.open()(self.with_static_leaves(params))
        _checks.check_scalar("the result of monitor", score)
        return jnp.asarray(score)

    @property
    def monitored(self) -> bool:
        return self.monitor.skeleton.structure.num_leaves > 0


# Jitted so that the loss is traced once, however many places ask for it or its shape.
@functools.partial(jax.jit, inline=True)
def evaluate(task: Task, params: Tree) -> tuple[Array, Tree, Tree]:
    """The loss, its aux, and the gradient, conjugated as Optax expects."""
    (value, aux), grad = jax.value_and_grad(task.loss, has_aux=True)(params)
    return value, aux, jax.tree.map(jnp.conj, grad)


def _is_number(leaf: Any) -> bool:
    return is_numeric(leaf) or (isinstance(leaf, int) and not isinstance(leaf, bool))


def make_task(
    fun: Callable[..., Any], params: Tree, args: Any, has_aux: bool, monitor: Any
) -> tuple[Task, Tree]:
    """The task, and `params` with None in place of its static leaves."""
    if not callable(fun):
        raise TypeError(f"fun must be callable, got {fun!r}; pass the loss first.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, got a {type(args).__name__}; use (x,).")
    trained = jax.tree.map(lambda x: x if _is_number(x) else None, params)
    _checks.check_inexact("params", trained)
    if not jax.tree.leaves(trained):
        raise ValueError(f"params holds no arrays or numbers, got {params!r}.")
    task = Task(
        Packed(*split(fun, is_array)),
        Packed(*split(tuple(args), _is_number)),
        Packed(*split(monitor, is_array)),
        split(params, _is_number)[1],
        bool(has_aux),
    )
    return task, trained


def make_limits(max_evals: Any, gtol: Any, target: Any, patience: Any) -> Limits:
    _checks.check_count("max_evals", max_evals, "try 10_000")
    if patience is not None:
        _checks.check_count("patience", patience, "pass None to turn it off")
    if gtol is not None:
        _checks.check_threshold("gtol", gtol, lowest=0)
    if target is not None:
        _checks.check_threshold("target", target)
    if isinstance(max_evals, int | np.integer):
        max_evals = min(int(max_evals), _MOST_EVALS)
    return Limits(max_evals, gtol, target, patience)


def pack_optimizer(optimizer: Any) -> Packed:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an Optax transformation, got {optimizer!r}; call the "
            "factory, as in nag_jax.ssnaq()."
        )
    return Packed(*split((optimizer.init, optimizer.update)))


def open_optimizer(packed: Packed) -> optax.GradientTransformationExtraArgs:
    init, update = packed.open()
    # MultiSteps takes keywords but does not say so by its type.
    parameters = inspect.signature(update).parameters.values()
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return optax.GradientTransformationExtraArgs(init, update)
    return optax.with_extra_args_support(optax.GradientTransformation(init, update))


def fingerprint(task: Task) -> Array:
    """A hash of the task's data, by which a resumed run notices new `args`."""
    total = jnp.uint32(0)
    for leaf in task.fun.dynamic + task.args.dynamic:
        leaf = jnp.asarray(leaf)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if jnp.iscomplexobj(leaf):
            leaf = jnp.stack([leaf.real, leaf.imag])
        if leaf.dtype.itemsize < 4:
            leaf = leaf.astype(jnp.float32)
        words = lax.bitcast_convert_type(leaf, jnp.uint32)
        for axis in range(words.ndim):
            position = lax.broadcasted_iota(jnp.uint32, words.shape, axis)
            words = _scramble(words + position)
        total = _scramble(total + jnp.sum(_scramble(words), dtype=jnp.uint32) + 1)
    return total


def _scramble(words: Array) -> Array:
    return (words ^ (words >> 15)) * jnp.uint32(2654435761)
