"""Open a saved state in the shapes and shardings of a fresh one."""

import dataclasses
from collections import deque
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nag_jax._curvature.kinds import KINDS
from nag_jax._optax import formats, states
from nag_jax._optax.formats import Leaves
from nag_jax._optax.inspection import unwrapped
from nag_jax._optax.layout import Layout
from nag_jax._optax.states import NagState, QuasiNewtonState
from nag_jax._trees import Tree, children, is_array, is_traced

_OURS = (NagState, QuasiNewtonState)
_REMEDY = "It was made by another optimizer, or for other parameters."


def restore(saved: Any, like: Tree) -> Tree:
    """What `saved` held, as a state that is shaped and sharded like `like`.

    The devices and the version of nag_jax may differ from those that saved it. With the
    same `memory_size` nothing is lost. A smaller storage keeps the iterate and the
    counters, and approximates the curvature.

    Args:
        saved: A state from any release: as Orbax returns it with no template, as the
            list that `jax.tree.leaves` gave, or as a live object.
        like: A state from the same optimizer's `init`, chains and wrappers included.
            It may be part of a larger tree, such as `(params, state)`, if `saved` is.

    Raises:
        ValueError: If `saved` is of another method, for other parameters, or in a
            newer format than this release can read.
    """
    if is_traced((saved, like)):
        raise TypeError("restore reads its arguments, so call it outside jit and vmap.")
    flat = saved if is_flat(saved) else _ordered(saved, like, "saved")
    leaves = deque(x if is_array(x) else np.asarray(x) for x in flat)
    nodes, structure = jax.tree.flatten_with_path(like, lambda x: isinstance(x, _OURS))
    try:
        restored = [
            _take(leaves, x, "like" + jax.tree_util.keystr(p)) for p, x in nodes
        ]
    except IndexError:
        raise ValueError(f"saved has too few arrays, {len(flat)}. {_REMEDY}") from None
    if leaves:
        raise ValueError(f"saved has {len(leaves)} arrays more than like. {_REMEDY}")
    return jax.tree.unflatten(structure, restored)


def is_flat(saved: Any) -> bool:
    return type(saved) in (list, tuple) and all(map(is_array, saved))


def _children(node: Any) -> dict[str, Any]:
    """The subtrees that hold any leaves, by the names that Orbax gives them."""
    return {k: x for k, x in children(node, True).items() if jax.tree.leaves(x)}


def _ordered(saved: Any, like: Any, where: str) -> list[Any]:
    """The leaves of `saved` in the order that they had when it was a live object."""
    ours, theirs = _children(like), _children(saved)
    if isinstance(like, _OURS) and theirs.keys() & {"header", "search", "velocity"}:
        if (
            isinstance(saved, NagState)
            and isinstance(like, NagState)
            and type(saved) is not type(like)
        ):
            raise ValueError(f"{where} is of a nag with another params_at than like's.")
        return _own_leaves(saved, _parameters(like), where)
    if ours.keys() == theirs.keys():
        parts = (
            _ordered(theirs[name], x, f"{where}.{name}") for name, x in ours.items()
        )
        return (
            [leaf for part in parts for leaf in part]
            if ours
            else jax.tree.leaves(saved)
        )
    # Wrappers that add nothing of their own may differ.
    if len(ours) == 1:
        return _ordered(saved, next(iter(ours.values())), where)
    if len(theirs) == 1:
        return _ordered(next(iter(theirs.values())), like, where)
    raise ValueError(
        f"{where} holds {list(theirs)}, but like holds {list(ours)}. {_REMEDY}"
    )


def _own_leaves(node: Any, parameters: Tree, where: str, parent: str = "") -> list[Any]:
    order = formats.PACE_ORDER if parent == "pace" else formats.FIELD_ORDER
    parts, leaves = _children(node), []

    def place(name: str) -> tuple[int, str]:
        return order.index(name) if name in order else len(order), name

    for name in sorted(parts, key=place):
        if name in ("grad", "velocity"):
            leaves += _ordered(parts[name], parameters, f"{where}.{name}")
        else:
            leaves += _own_leaves(parts[name], parameters, where, name)
    return leaves if parts else [node]


def _parameters(state: Any) -> Tree:
    return state.velocity if isinstance(state, NagState) else state.grad


def _take(leaves: Leaves, like: Any, where: str) -> Any:
    """Take from `leaves` one leaf, or one of our states."""
    if not isinstance(like, _OURS):
        return _placed(_checked(leaves.popleft(), like, where), like)
    parameters = jax.tree.leaves(_parameters(like))
    wanted = "nag" if isinstance(like, NagState) else next(iter(like.search.method))
    found = formats.method_of(leaves, len(parameters))
    if (found or "nag") != wanted:
        raise ValueError(
            f"saved belongs to another optimizer, {found or 'a first-order one'}, but "
            f"{where} is a state of {wanted}; make like with the one that saved it."
        )
    saved = formats.read(leaves, len(parameters)) if found else None
    plain = like if isinstance(like, NagState) else (like.value, like.grad, like.count)
    new = [_checked(leaves.popleft(), x, where) for x in jax.tree.leaves(plain)]
    if saved is not None:
        search = _search(saved, unwrapped(like).search, parameters)
        new = [states.header(search), *jax.tree.leaves(search), *new]
    old, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, map(_placed, new, old, strict=True))


def _checked(leaf: Any, like: Any, where: str) -> Any:
    if np.shape(leaf) != np.shape(like):
        raise ValueError(
            f"saved has an array of shape {np.shape(leaf)} where {where} has one of "
            f"shape {np.shape(like)}, so their sizes differ. {_REMEDY}"
        )
    if (
        hasattr(like, "dtype")
        and leaf.dtype != like.dtype
        and not getattr(like, "weak_type", False)
    ):
        raise ValueError(
            f"saved has a {leaf.dtype} array where {where} has {like.dtype}; use the "
            "dtypes and the jax_enable_x64 setting that it was saved with."
        )
    return leaf


def _placed(leaf: Any, like: Any) -> Any:
    if not hasattr(like, "dtype"):
        return type(like)(leaf)
    if leaf.dtype != like.dtype or leaf.shape != like.shape:
        leaf = np.broadcast_to(np.asarray(leaf, like.dtype), like.shape)
    if getattr(like, "sharding", None) is not None and getattr(like, "committed", True):
        return jax.device_put(leaf, like.sharding, may_alias=False)
    # A state that is tied to its device, unlike `like`, would compile its step again.
    return jnp.array(np.asarray(leaf) if getattr(leaf, "committed", False) else leaf)


def _search(
    saved: formats.Saved, like: states.PackedSearch, parameters: list[Any]
) -> states.PackedSearch:
    lanes, length = like.numbers.shape[:-1], like.vectors[0].shape[-1]
    shapes = [jax.ShapeDtypeStruct(x.shape[len(lanes) :], x.dtype) for x in parameters]
    size = Layout.of(shapes).size

    def group(name: str) -> list[Any]:
        fields = states.TABLE[name].items()
        return [saved.fields[record][x] for record, names in fields for x in names]

    curvature = _curvature(saved, states.unpack_curvature(like), lanes, size, length)
    numbers, counters, vectors = map(group, states.TABLE)
    paddings = [
        int(x == "units") for xs in states.TABLE["vectors"].values() for x in xs
    ]
    return like._replace(
        numbers=np.stack(numbers, -1),
        counters=np.stack(counters, -1),
        # Padding takes the values that it has in a fresh state.
        vectors=tuple(
            np.where(np.arange(length) < size, _resized(x, (-1,), length), padding)
            for x, padding in zip(vectors, paddings, strict=True)
        ),
        basis=saved.fields["basis"]["rows"],
        storage=np.zeros(like.storage.shape, np.int32),
        curvature=(*curvature, *np.zeros(len(like.curvature) - len(curvature))),
        method={saved.method: saved.fields["memory"]},
    )


def _resized(array: Any, axes: tuple[int, ...], length: int) -> Any:
    """Cut off padding, or add it."""
    for axis in axes:
        if array.shape[axis] != length:
            widths = np.zeros((array.ndim, 2), int)
            widths[axis, 1] = max(length - array.shape[axis], 0)
            array = np.pad(np.asarray(array), widths).take(np.arange(length), axis)
    return array


def _curvature(
    saved: formats.Saved, like: Any, lanes: tuple[int, ...], size: int, length: int
) -> list[Any]:
    """The fields of `like`'s kind of storage, holding the saved H."""

    def resized(curvature: Any, length: int) -> Any:
        axes = curvature.PARAMETER_AXES
        fields = vars(curvature).items()
        return type(curvature)(
            *(_resized(x, axes.get(k, ()), length) for k, x in fields)
        )

    def shapes(curvature: Any) -> list[Any]:
        return [type(curvature), *map(np.shape, vars(curvature).values())]

    kind: Any = next(kind for kind in KINDS if kind.__name__ == saved.storage)
    old = kind(*(saved.fields["curvature"][x.name] for x in dataclasses.fields(kind)))
    if shapes(same := resized(old, length)) == shapes(like):
        return list(vars(same).values())

    def convert(lane: tuple[int, ...]) -> list[Any]:
        source = resized(kind(*(np.asarray(x)[lane] for x in vars(old).values())), size)
        gradient = np.asarray(saved.fields["line"]["gradient"], float)[lane][:size]
        new = type(like).holding(source, gradient, length, like.pairs)
        return list(vars(resized(new, length)).values())

    # JAX would otherwise round the conversion to float32.
    with jax.enable_x64(True):
        fields = zip(*map(convert, np.ndindex(lanes)), strict=True)
        return [np.reshape(x, lanes + np.shape(x[0])) for x in fields]
