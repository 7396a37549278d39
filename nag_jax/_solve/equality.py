"""Compare closures by what they hold, so that an equal one needs no new compilation."""

import dataclasses
import enum
import functools
import types
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.tree_util import PyTreeDef

# Their functions read no global that changes.
_LIBRARIES = ("jax", "optax", "nag_jax")
_CONSTANTS = (
    *(type(None), bool, int, str, bytes, type, enum.Enum, np.dtype),
    *(types.ModuleType, PyTreeDef),
)


class _UnknownError(Exception):
    """Something was reached whose behaviour could have changed unseen."""


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def by_value(value: Any) -> Hashable:
    """A key for something that is used while tracing, such as `optax.adam(0.1).update`.

    A closure goes by its contents if they are all constants and library code.
    """
    if isinstance(value, types.FunctionType | functools.partial):
        try:
            return _contents(value, at_run_time=False)
        except _UnknownError, RecursionError:
            return value
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return type(value), value


class Callback:
    """A key for a function that compiled code calls.

    It reads its variables when it runs, so they are compared as they stand now.
    """

    def __init__(self, function: Any) -> None:
        self.function = function

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Callback):
            return False
        try:
            return self.function is other.function or self._key() == other._key()
        except _UnknownError, RecursionError:
            return False

    def __hash__(self) -> int:
        return 0

    def _key(self) -> Hashable:
        return _contents(self.function, at_run_time=True)


def _is_library(value: Any) -> bool:
    # `functools.wraps` copies `__module__`, but not the globals.
    name = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
    return name.partition(".")[0] in _LIBRARIES


def _contents(value: Any, at_run_time: bool, shared: bool = False) -> Hashable:
    """A list or dict is `shared` if the user's code holds it, and may write to it."""

    def each(items: Any, shared: bool = shared) -> Hashable:
        return type(value), *(_contents(x, at_run_time, shared) for x in items)

    if isinstance(value, _CONSTANTS):
        return type(value), value
    if isinstance(value, float | complex | np.generic):
        return repr(value)  # Unlike ==, it tells -0.0 from 0.0.
    if isinstance(value, tuple) or (type(value) is list and not shared):
        return each(value)
    if type(value) is dict and not shared:
        return each(value.items())
    if isinstance(value, functools.partial):
        held = value.func, value.args, *value.keywords.items()
        return each(held, at_run_time and not _is_library(value.func))
    if isinstance(value, types.MethodType | types.BuiltinMethodType) and at_run_time:
        return value  # Equal if it is the same method of the same object.
    if isinstance(value, types.FunctionType) and (at_run_time or _is_library(value)):
        try:
            cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        except ValueError:  # A variable that is not set.
            raise _UnknownError from None
        held = cells, value.__defaults__, *(value.__kwdefaults__ or {}).items()
        return value.__code__, id(value.__globals__), each(held, not _is_library(value))
    if _is_library(value) and dataclasses.is_dataclass(value):
        return each(getattr(value, x.name) for x in dataclasses.fields(value))
    if at_run_time:
        return _Identity(value)
    if _is_library(value) and (jitted := getattr(value, "__wrapped__", None)):
        return _Identity(value), _contents(jitted, at_run_time)
    raise _UnknownError
