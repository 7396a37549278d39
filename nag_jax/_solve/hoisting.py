"""Take the data out of a jaxpr, so that it can be passed in."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from nag_jax._solve.jaxprs import (
    CUSTOM_DERIVATIVES,
    Atom,
    nested,
    opened,
    primitives,
    remembered,
)

# XLA gains little from knowing these operands, unlike a divisor or an exponent.
_ARITHMETIC = frozenset({"add", "sub", "mul"})
_MOST_SCALARS = 100  # Each is an argument of every call, so more stay in the program.


def hoist(closed: Jaxpr, scalars: bool = True) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr with no custom derivatives, and the values of its first inputs.

    Those are the arrays that it closes over, also inside jitted functions, and if
    `scalars` the numbers in its arithmetic.
    """
    jaxpr, eqns = closed.jaxpr, []
    values: dict[Var, Any] = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    outvars = _splice(jaxpr, {}, eqns, values)
    places = [
        (eqn.invars, i)
        for eqn in eqns
        if scalars and eqn.primitive.name in _ARITHMETIC
        for i, atom in enumerate(eqn.invars)
        if isinstance(atom, Literal)
    ]
    for operands, i in places if len(places) <= _MOST_SCALARS else ():
        literal = operands[i]
        operands[i] = variable = Var(literal.aval)
        values[variable] = np.asarray(literal.val, literal.aval.dtype)
    parts = jaxpr.invars, outvars, eqns, jaxpr.effects, jaxpr.debug_info
    return Jaxpr(list(values), *parts), list(values.values())


def _splice(
    jaxpr: Jaxpr,
    renamed: dict[Any, Atom],
    eqns: list[JaxprEqn],
    values: dict[Var, Any] | None,
) -> list[Atom]:
    """Add copies of its equations to `eqns`, and return its outputs.

    A function with a custom derivative is inlined. Given `values`, so is anything that
    holds a jitted closure, whose arrays are added to them.
    """

    def read(atoms: Sequence[Atom]) -> list[Atom]:
        return [x if isinstance(x, Literal) else renamed.get(x, x) for x in atoms]

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        if eqn.primitive.name in CUSTOM_DERIVATIVES:
            inner = eqn.params["call_jaxpr"]
        elif values is not None and _holds_closure(eqn):
            inner = (
                eqn.params["jaxpr"] if eqn.primitive.name == "jit" else _rebuilt(eqn)
            )
        else:
            outputs = [Var(x.aval) for x in eqn.outvars]
            params = {k: _without_rules(x) for k, x in eqn.params.items()}
            eqns.append(eqn.replace(invars=operands, outvars=outputs, params=params))
            renamed.update(zip(eqn.outvars, outputs, strict=True))
            continue
        body, consts = opened(inner)
        held = [Var(x.aval) for x in body.constvars]
        if values is not None:
            values.update(zip(held, consts, strict=True))
        inputs = zip([*body.constvars, *body.invars], held + operands, strict=True)
        results = _splice(body, dict(inputs), eqns, values)
        renamed.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _without_rules(param: Any) -> Any:
    if all(primitives(x).isdisjoint(CUSTOM_DERIVATIVES) for x in nested([param])):
        return param
    if isinstance(param, tuple):
        return getattr(type(param), "_make", tuple)(map(_without_rules, param))
    jaxpr, eqns = opened(param)[0], []
    new = jaxpr.replace(outvars=_splice(jaxpr, {}, eqns, None), eqns=eqns)
    return new if jaxpr is param else param.replace(jaxpr=new)


def _holds_closure(eqn: JaxprEqn) -> bool:
    """Whether this is, or runs, a jitted closure whose arrays can be taken out."""
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        if any(isinstance(x, jax.sharding.Sharding) for x in shardings):
            return False  # Inlining would lose them.
        if len(params["jaxpr"].consts):
            return True
    elif name == "while":
        if params["cond_jaxpr"].out_avals[0].shape:
            return False  # Only vmap can make such a loop.
    elif (
        name not in ("scan", "cond", *CUSTOM_DERIVATIVES)
        or "branches_platforms" in params
    ):
        return False
    return any(map(_runs_closure, nested(params.values())))


@remembered
def _runs_closure(jaxpr: Jaxpr) -> bool:
    return any(map(_holds_closure, jaxpr.eqns))


def _rebuilt(eqn: JaxprEqn) -> Jaxpr:
    """A loop or a branch, traced again so that JAX passes in what it closes over."""
    params = eqn.params

    def scan(*operands: Any) -> Any:
        n_consts, n_carry, _ = map(len, params["ft_in"].unpack())
        consts, carry, xs = _cut(operands, n_consts, n_carry)

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = _function(params["jaxpr"])(*consts, *carry, *x)
            return outputs[:n_carry], outputs[n_carry:]

        options = {k: params[k] for k in ("length", "reverse", "unroll")}
        return lax.scan(step, carry, xs, **options)

    def while_loop(*operands: Any) -> Any:
        counts = params["cond_nconsts"], params["body_nconsts"]
        for_cond, for_body, carry = _cut(operands, *counts)
        return lax.while_loop(
            lambda carry: _function(params["cond_jaxpr"])(*for_cond, *carry)[0],
            lambda carry: _function(params["body_jaxpr"])(*for_body, *carry),
            carry,
        )

    def cond(index: Any, *operands: Any) -> Any:
        return lax.switch(index, list(map(_function, params["branches"])), *operands)

    function = {"scan": scan, "while": while_loop, "cond": cond}[eqn.primitive.name]
    with eqn.ctx.manager:
        return jax.make_jaxpr(function)(*(x.aval for x in eqn.invars))


def _function(closed: Jaxpr) -> Callable[..., list[Any]]:
    return functools.partial(eval_jaxpr, *hoist(closed, scalars=False))


def _cut(items: Sequence[Any], first: int, second: int) -> tuple[list[Any], ...]:
    items = list(items)
    return items[:first], items[first : first + second], items[first + second :]
