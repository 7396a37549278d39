"""Steer how XLA groups operations into CPU kernels. Only the speed depends on it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, device_count, lax
from jax.experimental.xla_metadata import set_xla_metadata

from nag_jax._trees import split

State = TypeVar("State")
T = TypeVar("T")
_LOWEST = {"b": False, "i": -(2**31), "f": -np.inf}

_FIRST_UNTESTED_JAX = (0, 13)


def on_one_cpu() -> bool:
    return jax.default_backend() == "cpu" and device_count() == 1


def computed_once(tree: T) -> T:
    """`tree`, with its scalars worked out together, before anything reads them.

    On a CPU, XLA copies cheap scalar logic into every loop that needs its result, which
    is slow to compile and to run. It cannot copy a reduction with several results, so
    this takes the larger of each scalar and itself. All floats must be of one dtype.
    """
    if jax.default_backend() != "cpu":
        return tree
    scalars, skeleton = split(tree, lambda x: isinstance(x, Array) and x.ndim == 0)
    return skeleton.fill(_larger_of_each_and_itself(scalars))


@jax.custom_jvp
def _larger_of_each_and_itself(scalars: list[Array]) -> list[Array]:
    doubled = [lax.broadcast(x, (2,)) for x in scalars]
    lowest = [np.array(_LOWEST[x.dtype.kind], x.dtype) for x in scalars]
    return lax.reduce(doubled, lowest, partial(jax.tree.map, lax.max), [0])


# JAX cannot differentiate a joint reduction that has a constant among its operands.
_larger_of_each_and_itself.defjvp(lambda primals, tangents: (*primals, *tangents))


def as_one_kernel(step: Callable[..., State]) -> Callable[..., State]:
    """Compile `step(state, *inputs)`, which gives a new state, to one kernel.

    XLA launches a kernel for nearly every scalar, and hands the launches between
    threads. On small arrays that costs several times the arithmetic. XLA avoids it in
    its own small loops by marking them with an attribute, and we set the same one.

    The attribute is not a stable interface, and marked code cannot hold matrix-matrix
    products, long reductions or collectives. So it is only set on the releases that it
    was tested with, on a single device, and outside vmap. `step` may close over nothing
    that is traced.
    """
    if not on_one_cpu() or jax.__version_info__ >= _FIRST_UNTESTED_JAX:
        return step

    @jax.jit
    def call(state: State, *inputs: Any) -> tuple[State, Any]:
        def turn(loop: tuple[Any, State]) -> tuple[Any, State]:
            # The barrier hides from XLA that there is only one turn.
            return lax.optimization_barrier(loop[0]) + 1, step(loop[1], *inputs)

        # XLA aborts if marked code leaves an argument unread. A loop reads all of its
        # state, and unlike any other reader lets the step overwrite it in place.
        _, state = lax.while_loop(lambda loop: loop[0] < 1, turn, (0, state))
        firsts = [x[(0,) * x.ndim] for x in jax.tree.leaves(inputs)]
        return state, sum(x.astype("float32") for x in firsts)

    @jax.custom_batching.custom_vmap
    def marked(*args: Any) -> State:
        # The attributes go to the operation that made the value, which is the call.
        (first, *others), structure = jax.tree.flatten(call(*args)[0])
        first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(structure, [first, *others])

    @marked.def_vmap
    def unmarked(size: int, batched: list[Any], *args: Any) -> tuple[State, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        result = jax.vmap(step, axes)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return marked
