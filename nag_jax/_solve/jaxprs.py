"""Take the data out of a jaxpr, and say when two jaxprs compute the same."""

import enum
import hashlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from nag_jax._solve.equality import Callback, by_value

CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
# XLA gains little from knowing these operands, unlike an exponent or a fill value.
_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
# JAX raises to a traced integer by shifting through its bits.
_POWERS = frozenset({"integer_pow", "shift_left", "shift_right_logical"})
_MOST_SCALARS = 100  # Each is an argument of every call, so more stay in the program.

Atom = Var | Literal


class Summary(NamedTuple):
    """Equal for jaxprs that compute the same."""

    digest: bytes  # Of all that can be written down; the same in any process.
    objects: tuple[Any, ...]  # The rest, such as shardings and callbacks.


def _remembered(function: Callable[[Jaxpr], Any]) -> Callable[[Jaxpr], Any]:
    """The jaxprs of jitted functions, such as `jnp.where`, recur in every trace."""
    known: weakref.WeakKeyDictionary[Jaxpr, Any] = weakref.WeakKeyDictionary()

    def lookup(jaxpr: Jaxpr) -> Any:
        if jaxpr not in known:
            known[jaxpr] = function(jaxpr)
        return known[jaxpr]

    return lookup


def _open(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def _nested(values: Any) -> Iterator[Jaxpr]:
    for value in values:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            yield _open(value)[0]
        elif isinstance(value, tuple):
            yield from _nested(value)


@_remembered
def primitives(jaxpr: Jaxpr) -> frozenset[str]:
    """The names of the operations, at any depth."""
    inner = (primitives(x) for eqn in jaxpr.eqns for x in _nested(eqn.params.values()))
    return frozenset(eqn.primitive.name for eqn in jaxpr.eqns).union(*inner)


def has_integer_powers(jaxpr: Jaxpr) -> bool:
    """Of Python integers. Traced, 2 ** -3 is an integer and 10 ** 20 overflows."""
    results = (x.outvars[0].aval for x in jaxpr.eqns if x.primitive.name in _POWERS)
    return any(
        x.weak_type and x.dtype.kind == "i" for x in cast(Iterator[Any], results)
    )


def hoist(closed: ClosedJaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr with no custom derivatives, and the values of its `constvars`.

    Those are the arrays that it closes over, also inside jitted functions, and the
    numbers in its arithmetic.
    """
    values: dict[Var, Any] = dict(
        zip(closed.jaxpr.constvars, closed.consts, strict=True)
    )
    eqns, outvars = _inline(closed.jaxpr, values)

    places = [
        (eqn.invars, i)
        for eqn in eqns
        if eqn.primitive.name in _ARITHMETIC
        for i, atom in enumerate(eqn.invars)
        if isinstance(atom, Literal)
    ]
    for operands, i in places if len(places) <= _MOST_SCALARS else ():
        literal: Any = operands[i]
        operands[i] = variable = Var(literal.aval)
        values[variable] = np.asarray(literal.val, literal.aval.dtype)
    jaxpr = Jaxpr(
        list(values),
        closed.jaxpr.invars,
        outvars,
        eqns,
        closed.jaxpr.effects,
        closed.jaxpr.debug_info,
    )
    return jaxpr, list(values.values())


def _inline(
    jaxpr: Jaxpr, values: dict[Var, Any] | None
) -> tuple[list[JaxprEqn], list[Atom]]:
    """New equations and outputs, with each custom derivative's function in its place.

    Given `values`, jitted closures are inlined too, and their arrays are added to it.
    """
    eqns: list[JaxprEqn] = []

    def splice(jaxpr: Jaxpr, renamed: dict[Any, Atom]) -> list[Atom]:
        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [x if isinstance(x, Literal) else renamed.get(x, x) for x in atoms]

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, read(eqn.invars)
            if name in CUSTOM_DERIVATIVES or (values is not None and _has_closure(eqn)):
                body, consts = _open(
                    eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]
                )
                held = [Var(x.aval) for x in body.constvars]
                if values is not None:
                    values.update(zip(held, consts, strict=True))
                inputs = [*body.constvars, *body.invars], held + operands
                outputs = splice(body, dict(zip(*inputs, strict=True)))
            else:
                outputs = [Var(x.aval) for x in eqn.outvars]
                params = {k: _without_rules(x) for k, x in eqn.params.items()}
                eqns.append(
                    eqn.replace(invars=operands, outvars=outputs, params=params)
                )
            renamed.update(zip(eqn.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    return eqns, splice(jaxpr, {})


def _has_closure(eqn: JaxprEqn) -> bool:
    """Whether this calls a jitted closure, and loses no sharding by being inlined."""
    if eqn.primitive.name != "jit":
        return False
    body, consts = _open(eqn.params["jaxpr"])
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    if any(isinstance(x, jax.sharding.Sharding) for x in shardings):
        return False
    return len(consts) > 0 or any(map(_has_closure, body.eqns))


def _without_rules(param: Any) -> Any:
    if all(primitives(x).isdisjoint(CUSTOM_DERIVATIVES) for x in _nested([param])):
        return param
    if isinstance(param, tuple):
        return getattr(type(param), "_make", tuple)(map(_without_rules, param))
    jaxpr = _open(param)[0]
    eqns, outvars = _inline(jaxpr, None)
    new = jaxpr.replace(eqns=eqns, outvars=outvars)
    return new if jaxpr is param else param.replace(jaxpr=new)


@_remembered
def summarise(jaxpr: Jaxpr) -> Summary:
    words: list[Any] = []
    objects: list[Any] = []

    def write(value: Any) -> None:
        if value is None or type(value) in (bool, int, float, str):
            words.append(value)
        elif isinstance(value, tuple | list):
            words.append(("sequence", len(value)))
            for item in value:
                write(item)
        elif isinstance(value, np.dtype | enum.Enum):
            words.append(repr(value))
        elif isinstance(value, Jaxpr | ClosedJaxpr):
            body, consts = _open(value)
            words.append((inner := summarise(body)).digest)
            objects.extend(inner.objects)
            write(list(consts))
        elif _is_readable_array(value):
            array = np.asarray(value)
            digest = hashlib.sha256(array.tobytes()).digest()
            words.append((array.shape, array.dtype.name, digest))
        else:
            words.append(...)
            objects.append(by_value(value))

    def write_type(aval: Any) -> None:
        words.append((getattr(aval, "shape", None), str(getattr(aval, "dtype", None))))
        objects.append(aval)

    numbers = {x: i for i, x in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def write_atoms(atoms: Sequence[Atom]) -> None:
        words.append([None if isinstance(x, Literal) else numbers[x] for x in atoms])
        for atom in atoms:
            if isinstance(atom, Literal):
                write_type(atom.aval)
                write(np.asarray(atom.val))

    for variable in numbers:
        write_type(variable.aval)
    for position, eqn in enumerate(jaxpr.eqns):
        words.append((eqn.primitive.name, *eqn.params))
        objects += [eqn.primitive, eqn.ctx]
        write_atoms(eqn.invars)
        for name, value in eqn.params.items():
            if name == "callback":
                objects.append(Callback(value))
            else:
                write(value)
        numbers |= {x: (position, i) for i, x in enumerate(eqn.outvars)}
    write_atoms(jaxpr.outvars)
    return Summary(hashlib.sha256(repr(words).encode()).digest(), tuple(objects))


def _is_readable_array(value: Any) -> bool:
    if isinstance(value, jax.Array):
        opaque = jnp.issubdtype(value.dtype, jax.dtypes.extended)
        return not opaque and value.is_fully_addressable
    return hasattr(type(value), "__array__")
