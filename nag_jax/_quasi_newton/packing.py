"""The Optax state of `mnaq`, `naq` and `ssnaq`, which users checkpoint.

A jitted step pays for every buffer that it is handed, so the iteration's many scalars
travel in two short vectors.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nag_jax._quasi_newton.state import (
    Accepted,
    Counter,
    Curvature,
    Flag,
    Line,
    Number,
    Search,
    Tally,
    Watch,
)
from nag_jax._trees import Tree

_RECORDS = (Accepted, Line, Watch, Tally)


class PackedSearch(NamedTuple):
    numbers: Array
    counters: Array  # And flags.
    vectors: tuple[Array, ...]
    curvature: Curvature
    pace: Any


class QuasiNewtonState(NamedTuple):
    """Optax's L-BFGS loops find `value`, `grad` and `count` by name."""

    search: PackedSearch
    value: Array  # With `grad`, for `optax.value_and_grad_from_state`; inf if stale.
    grad: Tree
    # Calls of `update`, as in Optax.
    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]


def pack(search: Search) -> PackedSearch:
    numbers, counters, vectors = [], [], []
    group = {Number: numbers, Counter: counters, Flag: counters, Array: vectors}
    for record in (search.accepted, search.line, search.watch, search.tally):
        for kind, field in zip(
            type(record).__annotations__.values(), record, strict=True
        ):
            group[kind].append(field)
    return PackedSearch(
        _join(numbers, vectors[0].dtype),
        _join(counters, jnp.int32),
        tuple(vectors),
        search.curvature,
        search.pace,
    )


def _join(scalars: list[Array], dtype: DTypeLike) -> Array:
    """`jnp.stack` in one kernel, where XLA would compile one for each scalar."""
    joined = jnp.zeros(len(scalars), dtype)
    for position, scalar in zip(np.eye(len(scalars), dtype=bool), scalars, strict=True):
        joined = jnp.where(position, jnp.asarray(scalar, dtype), joined)
    return joined


def unpack(packed: PackedSearch) -> Search:
    """The inverse of `pack`, also for a state with leading axes of lanes."""
    counters = iter(jnp.unstack(packed.counters, axis=-1))
    group = {
        Number: iter(jnp.unstack(packed.numbers, axis=-1)),
        Counter: counters,
        Flag: (counter != 0 for counter in counters),
        Array: iter(packed.vectors),
    }
    records: list[Any] = [
        record._make(next(group[kind]) for kind in record.__annotations__.values())
        for record in _RECORDS
    ]
    accepted, line, watch, tally = records
    return Search(accepted, line, packed.curvature, packed.pace, watch, tally)
