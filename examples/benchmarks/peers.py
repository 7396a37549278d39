"""The JAX peers, each as an `init` and a `step` that can run in a compiled loop.

No tolerance ever stops one: their termination tests are not called.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import optax
import optimistix
from jax import Array

from examples.benchmarks.case import VectorFn
from examples.benchmarks.terms import Terms


class Objective(Protocol):
    """A loss of a flat vector, and the residuals whose squares sum to it, if any."""

    @property
    def loss(self) -> VectorFn: ...

    @property
    def residuals(self) -> VectorFn | None: ...

    @property
    def terms(self) -> Terms | None: ...


class Carry(NamedTuple):
    params: Array
    state: Any
    evals: Array


class Stepper(NamedTuple):
    """`step` returns the next carry and the loss at that carry's `params`."""

    init: Callable[[Array], Carry]
    step: Callable[[Carry], tuple[Carry, Array]]


def _optimistix(
    solver: Any, function: VectorFn, like: Array, loss_of: Callable[[Any], Array]
) -> Stepper:
    """Each step of an Optimistix solver evaluates one trial point."""
    output, tags = jax.eval_shape(function, like), frozenset()

    def with_aux(params: Array, _: None) -> tuple[Array, None]:
        return function(params), None

    def solver_init(params: Array) -> Any:
        return solver.init(with_aux, params, None, {}, output, None, tags)

    # States hold jaxprs, which a loop cannot carry, so only their arrays travel.
    shapes, static = eqx.partition(
        eqx.filter_eval_shape(solver_init, like),
        lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct),
    )
    structure = jax.tree.structure(shapes)

    def arrays(state: Any) -> list[Array]:
        return jax.tree.leaves(eqx.filter(state, eqx.is_array))

    def init(params: Array) -> Carry:
        return Carry(params, arrays(solver_init(params)), jnp.int32(0))

    def step(carry: Carry) -> tuple[Carry, Array]:
        state = eqx.combine(jax.tree.unflatten(structure, carry.state), static)
        params, state, _ = solver.step(with_aux, carry.params, None, {}, state, tags)
        return Carry(params, arrays(state), carry.evals + 1), loss_of(state.f_info)

    return Stepper(init, step)


def minimiser(solver: Any, objective: Objective, like: Array) -> Stepper:
    return _optimistix(solver, objective.loss, like, lambda info: info.f)


def ssbroyden(objective: Objective, like: Array, first_trial: str = "one") -> Stepper:
    """Self-scaled Broyden. `first_trial` is where each line search starts.

    The package's default is "keep", the last step size. "one" ends lower on the
    tuning problems, so it is the one to beat.
    """
    # Importing the package would otherwise turn x64 on for the whole process.
    os.environ["SSBROYDEN_ENABLE_X64"] = "0"
    from ssbroyden_optimistix import SSBroyden, Zoom

    search = Zoom(initial_guess_strategy=first_trial)
    return minimiser(SSBroyden(rtol=0, atol=0, search=search), objective, like)


def optimistix_bfgs(objective: Objective, like: Array) -> Stepper:
    return minimiser(optimistix.BFGS(rtol=0, atol=0), objective, like)


def optimistix_lbfgs(objective: Objective, like: Array, pairs: int = 10) -> Stepper:
    solver = optimistix.LBFGS(rtol=0, atol=0, history_length=pairs)
    return minimiser(solver, objective, like)


def optimistix_lm(objective: Objective, like: Array, qr: bool = False) -> Stepper:
    """Levenberg-Marquardt. A whole Jacobian counts as one evaluation.

    Cholesky is the faster solver, and a failed one is only a rejected step. QR suits
    ill-conditioned fits. The default forward-mode Jacobian is the faster one here.
    """
    assert objective.residuals is not None
    linear_solver = lineax.QR() if qr else lineax.Normal(lineax.Cholesky())
    solver = optimistix.LevenbergMarquardt(rtol=0, atol=0, linear_solver=linear_solver)
    return _optimistix(
        solver, objective.residuals, like, lambda info: jnp.sum(info.residual**2)
    )


def optax_lbfgs(objective: Objective, like: Array, pairs: int = 10) -> Stepper:
    """Each step is a whole line search, whose last evaluation the next step reuses."""
    del like
    optimizer = optax.lbfgs(memory_size=pairs)
    value_and_grad = optax.value_and_grad_from_state(objective.loss)

    def step(carry: Carry) -> tuple[Carry, Array]:
        params, state, evals = carry
        evals += jnp.int32(~jnp.isfinite(optax.tree.get(state, "value")))
        value, grad = value_and_grad(params, state=state)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=objective.loss
        )
        evals += jnp.int32(optax.tree.get(state, "num_linesearch_steps"))
        return Carry(params + updates, state, evals), optax.tree.get(state, "value")

    return Stepper(lambda x: Carry(x, optimizer.init(x), jnp.int32(0)), step)


def adam(objective: Objective, like: Array) -> Stepper:
    """Adam with a rate that decays as 1/t, which needs no horizon."""
    del like
    optimizer = optax.adam(lambda count: 1e-2 / (1 + count / 2000))

    # An update is applied on the next step, so that the loss belongs to `params`.
    def init(params: Array) -> Carry:
        state = (jnp.zeros_like(params), optimizer.init(params))
        return Carry(params, state, jnp.int32(0))

    def step(carry: Carry) -> tuple[Carry, Array]:
        updates, state = carry.state
        params = carry.params + updates
        value, grad = jax.value_and_grad(objective.loss)(params)
        return Carry(params, optimizer.update(grad, state), carry.evals + 1), value

    return Stepper(init, step)
