"""All that depends on XLA or on a platform. It changes results only by rounding.

`python -m examples.benchmarks.workarounds` measures what each workaround buys.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike

from nag_jax._host import host_memory

WORKAROUNDS = {
    *("one_kernel", "computed_once", "striped_sums", "written_out"),
    *("default_precision", "padding", "gather", "stack", "divided_once"),
    *("groups", "due_lanes"),  # In `_lanes`.
}
FIRST_UNTESTED_JAX = (0, 13)

# Up to this many parameters, one core does a dense step sooner than several.
ONE_KERNEL_SIZE = 640
# XLA spreads a larger problem over the cores by itself.
LARGEST_THREADED_LANE = 1024
_FEW_ROWS = 10  # A product with more is quicker as a library call.
_LONGEST_SERIAL_SUM = 4096  # A longer one is slow, and loses digits in float32.
_STRIPES = 8  # One vector register of float32.
_LARGEST_UNPADDED = 64  # Padding would add a large share to the work.
_LENGTH_MULTIPLE = 16  # Two threads, each with whole vector registers.
_MANY_LEAVES, _SMALL_LEAF = 64, 1024  # Where compiling costs more than gathering.
_LIGHT_WORK = 2**24  # Numbers. An H100 reads them in about 20 µs.
_LOWEST = {"b": False, "i": -(2**31), "f": -np.inf}


def uses(workaround: str) -> bool:
    return workaround in WORKAROUNDS and jax.__version_info__ < FIRST_UNTESTED_JAX


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def device_count() -> int:
    """Of CPUs, where `jax_platforms` allows any."""
    allowed = jax.config.values["jax_platforms"] or "cpu"
    return jax.device_count("cpu") if "cpu" in allowed else 0


def uses_on_one_cpu(workaround: str) -> bool:
    return uses(workaround) and device_count() == 1


def capacity(devices: int = 1) -> int:
    """The bytes of memory that `devices` devices have between them."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return devices * statistics["bytes_limit"]
    return jax.process_count() * host_memory()


def loss_precision() -> str | None:
    """For the products in a loss: the user's choice, or else full precision."""
    chosen = jax.config.values["jax_default_matmul_precision"]
    # A CPU is exact by default, and asking for more slows it down.
    slows = uses("default_precision") and on_cpu()
    return chosen or (None if slows else "highest")


def length_multiple(size: int) -> int:
    """XLA does not vectorise a loop that its threads cannot split evenly."""
    return _LENGTH_MULTIPLE if uses("padding") and size > _LARGEST_UNPADDED else 1


def block_elements() -> int:
    """Of a block of a Jacobian. A CPU's fits its cache, and a GPU's keeps it busy."""
    return 2**19 if on_cpu() else 2**26


def sums(*terms: Array) -> list[Array]:
    """The sum of each vector. Long ones share one pass, and need no temporaries."""
    size = terms[0].size
    if _is_striped(size):
        return lax.platform_dependent(terms, cpu=_striped_sums, default=_plain_sums)
    return _plain_sums(terms)


def _plain_sums(terms: Sequence[Array]) -> list[Array]:
    return [jnp.sum(term) for term in terms]


def _is_striped(size: int) -> bool:
    fits = size > _LONGEST_SERIAL_SUM and size % _STRIPES == 0
    return fits and uses_on_one_cpu("striped_sums")


def _striped_sums(terms: Sequence[Array]) -> list[Array]:
    """Adding stripes to each other vectorises, and leaves little to sum."""
    stripes = [term.reshape(_STRIPES, -1) for term in terms]
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    # On a CPU, XLA joins reductions only when they are written as one.
    return _plain_sums(
        lax.reduce(stripes, zeros, partial(jax.tree.map, operator.add), [0])
    )


def dot(a: Array, b: Array) -> Array:
    """`a @ b` at full precision. Small products are written out, so that they fuse."""
    rows = _FEW_ROWS if b.shape[-1] <= ONE_KERNEL_SIZE else 2
    if uses("written_out") and b.ndim == 2 and len(b) <= rows:
        terms = (
            a[..., i, None] * jnp.expand_dims(b[i], range(a.ndim - 1))
            for i in range(len(b))
        )
        return reduce(operator.add, terms)
    if uses("written_out") and a.ndim == 2 and len(a) <= 2 and b.ndim == 1:
        return jnp.stack(sums(*(row * b for row in a)))
    return _at_full_precision(jnp.matmul, a, b)


def column_products(a: Array, b: Array) -> Array:
    """`a.T @ b`, as one operation, so that XLA makes no transposed copy."""
    return _at_full_precision(partial(jnp.tensordot, axes=(0, 0)), a, b)


def _at_full_precision(product: Callable[..., Array], a: Array, b: Array) -> Array:
    # TF32 or bfloat16 passes would wreck H.
    highest = partial(product, precision=lax.Precision.HIGHEST)
    if a.ndim == b.ndim == 1 or not uses("default_precision"):
        return highest(a, b)
    # A CPU is exact by default, and asking for more slows it down.
    default = partial(product, precision=lax.Precision.DEFAULT)
    return lax.platform_dependent(a, b, cpu=default, default=highest)


def divided_once(vector: Array, divisor: Array) -> Array:
    """XLA repeats the work behind a vector for each use, unless a vector divides it."""
    return vector / (
        jnp.where(vector == 0, 1, divisor) if uses("divided_once") else divisor
    )


def stack(scalars: list[Array], dtype: DTypeLike) -> Array:
    """`jnp.stack` in one kernel, where XLA would compile one for each scalar."""
    scalars = [jnp.asarray(scalar, dtype) for scalar in scalars]
    if not uses("stack"):
        return jnp.stack(scalars)
    joined = jnp.zeros(len(scalars), dtype)
    for position, scalar in zip(np.eye(len(scalars), dtype=bool), scalars, strict=True):
        joined = jnp.where(position, scalar, joined)
    return joined


def cut(vector: Array, sizes: list[int]) -> list[Array]:
    """Consecutive slices of the last axis.

    XLA compiles a kernel for each static slice, but gathers of one shape share theirs.
    """
    if not (uses("gather") and len(sizes) > _MANY_LEAVES):
        # Unlike that of slices, the transpose of a split is one concatenation.
        rest = vector.shape[-1] - sum(sizes)
        return list(lax.split(vector, [*sizes, rest], vector.ndim - 1)[:-1])
    return [
        vector.at[..., np.arange(stop - size, stop)].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        if 1 < size <= _SMALL_LEAF
        else lax.slice_in_dim(vector, stop - size, stop, axis=vector.ndim - 1)
        for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)
    ]


def repeat_in_place[T](turns: Array, turn: Callable[[Array, T], T], operand: T) -> T:
    """Rare work on large arrays. A loop writes in place, where a branch would copy.

    `turn` must use its index, or XLA does the work ahead of the loop. This is the same
    on every JAX, since the copy would double the memory that a step needs.
    """
    return lax.fori_loop(0, turns.astype(jnp.int32), turn, operand)


def seldom[T](due: Array, turn: Callable[[Array, T], T], operand: T, reads: int) -> T:
    """One `turn`, which changes nothing unless it is `due`, and reads so many numbers.

    An accelerator must wait for the host to skip work, so it does light work anyway.
    """
    if reads <= _LIGHT_WORK:
        due = lax.platform_dependent(due, cpu=lambda x: x, default=jnp.ones_like)
    return repeat_in_place(due, turn, operand)


def computed_once[T](tree: T) -> T:
    """`tree`, with its scalars worked out together, before anything reads them.

    On a CPU, XLA copies cheap scalar logic into every loop that needs its result. It
    cannot copy a reduction with several results, so this takes the larger of each
    scalar and itself. All floats must be of one dtype.
    """
    if not uses("computed_once"):
        return tree
    leaves, structure = jax.tree.flatten(tree)
    scalars = {
        i: x for i, x in enumerate(leaves) if isinstance(x, Array) and not x.ndim
    }
    scalars = lax.platform_dependent(
        scalars, cpu=_larger_of_each_and_itself, default=lambda x: x
    )
    merged = dict(enumerate(leaves)) | scalars
    return jax.tree.unflatten(structure, merged.values())


def _larger_of_each_and_itself(scalars: dict[int, Array]) -> dict[int, Array]:
    doubled = {i: lax.broadcast(x, (2,)) for i, x in scalars.items()}
    lowest = {i: np.array(_LOWEST[x.dtype.kind], x.dtype) for i, x in scalars.items()}
    return lax.reduce(doubled, lowest, partial(jax.tree.map, lax.max), [0])


def as_one_kernel[T](step: Callable[..., T]) -> Callable[..., T]:
    """Compile `step(state, *inputs)`, which gives a new state, to one kernel.

    XLA launches a kernel for nearly every scalar, and hands the launches between
    threads. On small arrays that costs several times the arithmetic. XLA avoids it in
    its own small loops by marking them with an attribute, and we set the same one.

    The attribute is not a stable interface, and marked code cannot hold matrix-matrix
    products, long reductions or collectives. So it is only set on a single device and
    outside vmap. `step` may close over nothing that is traced.
    """
    if not (uses_on_one_cpu("one_kernel") and uses("written_out")):
        return step
    step = jax.jit(step)  # Both platforms then share one trace.

    @jax.jit
    def call(state: T, *inputs: Any) -> tuple[T, Any]:
        def turn(loop: tuple[Any, T]) -> tuple[Any, T]:
            # The barrier hides from XLA that there is only one turn.
            return lax.optimization_barrier(loop[0]) + 1, step(loop[1], *inputs)

        # XLA aborts if marked code leaves an argument unread. A loop reads all of its
        # state, and unlike any other reader lets the step overwrite it in place.
        _, state = lax.while_loop(lambda loop: loop[0] < 1, turn, (0, state))
        firsts = [x[(0,) * x.ndim] for x in jax.tree.leaves(inputs)]
        return state, sum(x.astype("float32") for x in firsts)

    @jax.custom_batching.custom_vmap
    def marked(*args: Any) -> T:
        # The attributes go to the operation that made the value, which is the call.
        (first, *others), structure = jax.tree.flatten(call(*args)[0])
        first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(structure, [first, *others])

    @marked.def_vmap
    def unmarked(size: int, batched: list[Any], *args: Any) -> tuple[T, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        result = jax.vmap(step, axes)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return lambda *args: lax.platform_dependent(*args, cpu=marked, default=step)
