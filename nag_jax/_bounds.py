"""Check `bounds=(lower, upper)`, and spread each side over the leaves of `params`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nag_jax._algebra import clipped
from nag_jax._trees import Tree, children, is_number, is_traced

_FORM = (
    "Each side is None, a number, or a tree like params that may stop early at either."
)


class Bounds(NamedTuple):
    """Each side has an array for each leaf, which broadcasts to it."""

    lower: list[Any]
    upper: list[Any]

    def clip(self, params: Tree) -> Tree:
        return self.map(clipped, params)

    def sides(self, params: Tree) -> Tree:
        """−1 on a lower bound, which includes equal ones; 1 on an upper one; else 0."""

        def side(x: Any, lower: Any, upper: Any) -> Any:
            return jnp.where(x <= lower, -1, jnp.where(x >= upper, 1, 0)).astype(
                x.dtype
            )

        def merged(x: Any) -> Any:
            either = (
                jnp.where(x.real != 0, x.real, x.imag) if jnp.iscomplexobj(x) else x
            )
            return either.astype(jnp.int8)

        return jax.tree.map(merged, self.map(side, params))

    def map(self, function: Any, params: Tree, *others: Tree) -> Tree:
        """`function(x, lower, upper, *others)` for each leaf or complex part."""

        def on_leaf(x: Any, *rest: Any) -> Any:
            x = jnp.asarray(x)
            rest = tuple(jnp.broadcast_to(y, x.shape).astype(x.dtype) for y in rest)
            if not jnp.iscomplexobj(x):
                return function(x, *rest)
            parts = (function(*map(part, (x, *rest))) for part in (jnp.real, jnp.imag))
            return jax.lax.complex(*parts)

        leaves, structure = jax.tree.flatten(params)
        rest = map(jax.tree.leaves, others)
        return jax.tree.unflatten(
            structure, map(on_leaf, leaves, *self, *rest, strict=True)
        )


def check_pair(bounds: Any) -> None:
    if bounds is not None and not (isinstance(bounds, tuple) and len(bounds) == 2):
        raise TypeError(
            f"bounds must be a tuple (lower, upper), got {bounds!r}. Turn a list with "
            "a pair for each parameter into that with tuple(zip(*pairs))."
        )


def spread(
    bounds: Any, params: Tree, wanted: list[bool] | None = None, stacked: bool = False
) -> Bounds | None:
    """For the `wanted` leaves; if `stacked`, for one of their starts."""
    check_pair(bounds)
    if bounds is None:
        return None
    leaves = jax.tree.leaves_with_path(params)
    lowers, uppers = (_per_leaf(side, params, "params") for side in bounds)
    result = Bounds([], [])
    for i, (path, leaf) in enumerate(leaves):
        if wanted is None or wanted[i]:
            name = "params" + jax.tree_util.keystr(path)
            like = jax.ShapeDtypeStruct(np.shape(leaf)[stacked:], jnp.result_type(leaf))
            result.lower.append(_array(lowers[i], -np.inf, like, name))
            result.upper.append(_array(uppers[i], np.inf, like, name))
            _check_order(result.lower[-1], result.upper[-1], name)
    return result


def _per_leaf(side: Any, node: Any, name: str) -> list[Any]:
    count = len(jax.tree.leaves(node))
    if side is None or is_number(side) or jax.tree_util.all_leaves([node]) or not count:
        return [side] * count
    ours, theirs = children(node), children(side)
    if ours.keys() != theirs.keys():
        raise ValueError(
            f"bounds do not match {name}, which holds {', '.join(ours)}; they have "
            f"{', '.join(theirs) or repr(side)}. {_FORM}"
        )
    return [x for k in ours for x in _per_leaf(theirs[k], ours[k], name + k)]


def _array(bound: Any, open_side: float, like: Any, name: str) -> Any:
    if bound is None or isinstance(bound, list | tuple):
        bound = jax.tree.map(
            lambda x: open_side if x is None else x, bound, is_leaf=lambda x: x is None
        )
        bound = (jnp if is_traced(bound) else np).asarray(bound)
    if not is_number(bound) or (jnp.iscomplexobj(bound) and like.dtype.kind != "c"):
        raise TypeError(f"The bound on {name} must be real, got {bound!r}. {_FORM}")
    shape = np.shape(bound)
    ends = zip(shape[::-1], like.shape[::-1], strict=False)
    if len(shape) > like.ndim or any(a not in (1, b) for a, b in ends):
        raise ValueError(
            f"The bound on {name} has shape {shape}, but that leaf has {like.shape}; "
            "pass a number, or an array of the leaf's shape."
        )
    xp: Any = jnp if isinstance(bound, jax.Array) else np
    with np.errstate(over="ignore"):  # A bound beyond the dtype's range is open.
        if like.dtype.kind == "c" and not jnp.iscomplexobj(bound):
            part = jnp.asarray(bound, jnp.finfo(like.dtype).dtype)
            return jax.lax.complex(part, part)
        return xp.asarray(bound).astype(like.dtype)


def _check_order(lower: Any, upper: Any, name: str) -> None:
    if is_traced((lower, upper)):
        return
    lower, upper = np.broadcast_arrays(lower, upper)
    for part in (np.real, np.imag):
        low, high = part(lower), part(upper)
        if (
            bad := np.argwhere(
                np.atleast_1d(~(low <= high) | (low == np.inf) | (high == -np.inf))
            )
        ).size:
            index = tuple(bad[0].tolist())[: lower.ndim]
            raise ValueError(
                f"The bounds on {name}{list(index) or ''} leave no room, got "
                f"({lower[index]}, {upper[index]}). The lower one must be at most the "
                "upper one; for an open side use None or an infinity, not NaN."
            )


def check_inside(bounds: Bounds, params: Tree) -> None:
    if is_traced((bounds, params)) or is_traced(moved := bounds.clip(params)):
        return
    for (path, leaf), inside in zip(
        jax.tree.leaves_with_path(params), jax.tree.leaves(moved), strict=True
    ):
        if not jnp.array_equal(leaf, inside, equal_nan=True):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} starts outside its bounds; clip "
                "it first, as minimize would."
            )
