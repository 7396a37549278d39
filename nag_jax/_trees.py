"""Pytree and compilation helpers that every layer shares."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

Tree = Any


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.number)


def is_numeric(leaf: Any) -> bool:
    """Arrays and Python floats. Python integers are usually sizes, so stay static."""
    return is_array(leaf) or isinstance(leaf, float | complex)


def is_number(leaf: Any) -> bool:
    return is_numeric(leaf) or (isinstance(leaf, int) and not isinstance(leaf, bool))


def is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def is_flattened(vector: Tree, tree: Tree) -> bool:
    """Whether `vector` is what `optax.flatten` would make of some other `tree`."""
    if not is_array(vector) or (is_array(tree) and tree.ndim == 1):
        return False
    return vector.shape == (sum(map(np.size, jax.tree.leaves(tree))),)


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def zeros_like(tree: Tree) -> Tree:
    """Strongly typed zeros: a weak type would compile the second step again."""
    return jax.tree.map(lambda x: jnp.zeros_like(x, jnp.result_type(x)), tree)


def strongly_typed(tree: Tree) -> Tree:
    """A weak type that turned strong after one chunk would compile the next again."""
    return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype), tree)


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """For our own arithmetic, whatever rules the user has set for theirs."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@standard_promotion()
def combine(a: ArrayLike, x: Tree, b: ArrayLike, y: Tree) -> Tree:
    """ax + by, in the dtypes of x."""
    return jax.tree.map(
        lambda x, y: jnp.asarray(a * x + b * y, jnp.result_type(x)), x, y
    )


def select[T](condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def first_match(cases: Sequence[tuple[Any, Any]], default: Any) -> Array:
    """The integer code of the first (condition, code) whose condition holds."""
    code = jnp.asarray(default, jnp.int32)
    for condition, value in reversed(cases):
        code = jnp.where(condition, jnp.asarray(value, jnp.int32), code)
    return code


def find(kinds: Any, tree: Tree) -> list[Any]:
    """The subtrees that are instances of `kinds`, however deeply they are wrapped."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def children(node: Tree, simple: bool = False) -> dict[str, Tree]:
    """The subtrees one level down, by their `keystr`. A leaf has none."""
    found = jax.tree.leaves_with_path(node, lambda x: x is not node)
    return {jax.tree_util.keystr(path, simple=simple): x for path, x in found if path}


def working_dtype(tree: Tree) -> np.dtype:
    """The widest real dtype among the leaves, and at least float32."""
    wide = any(jnp.finfo(jnp.result_type(x)).bits > 32 for x in jax.tree.leaves(tree))
    return np.dtype(np.float64 if wide else np.float32)


@dataclass(frozen=True)
class Skeleton:
    """The hashable part of a pytree: its structure and its static leaves."""

    structure: Any
    static: tuple[Any, ...]  # None where a dynamic leaf was taken out.

    def fill(self, dynamic: Sequence[Any]) -> Tree:
        remaining = iter(dynamic)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.static]
        return jax.tree.unflatten(self.structure, leaves)


def split(
    tree: Tree, is_dynamic: Callable[[Any], bool] = is_numeric
) -> tuple[list[Any], Skeleton]:
    """The leaves that can be traced, and the rest, which `Skeleton.fill` rejoins."""
    leaves, structure = jax.tree.flatten(tree)
    static = tuple(None if is_dynamic(leaf) else leaf for leaf in leaves)
    dynamic = [leaf for leaf, kept in zip(leaves, static, strict=True) if kept is None]
    return dynamic, Skeleton(structure, static)


def jit_when_eager[T](function: Callable[..., T]) -> Callable[..., T]:
    """Compile direct calls once, with functions, strings and integers as static."""

    @functools.partial(jax.jit, static_argnums=1)
    def compiled(dynamic: list[Any], skeleton: Skeleton) -> T:
        return function(*skeleton.fill(dynamic))

    @functools.wraps(function)
    def call(*args: Any) -> T:
        # Under a trace, a static closure could hold tracers and outlive them.
        return function(*args) if is_traced(args) else compiled(*split(args))

    return call


@jax.custom_batching.custom_vmap
def in_any_lane(flag: Array) -> Array:
    """`flag`, or under vmap whether any lane's is set.

    A branch on a batched flag runs both sides, and a loop on one copies its whole
    state. Use this where extra work is harmless to the lanes that did not ask for it.
    """
    return flag


@in_any_lane.def_vmap
def _reduce_lanes(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return in_any_lane(jnp.any(flag)), False
