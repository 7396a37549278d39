"""When ssnaq takes over from Gauss-Newton, and when it hands back.

Gauss-Newton is slow where large residuals bend the loss, where J is singular, and where
JᵀJ has too few digits. Only losses and counts decide, so runs are reproducible.
"""

import jax.numpy as jnp
from jax import Array

from nag_jax._records import Evaluation
from nag_jax._search.state import Phase, Search
from nag_jax._status import FIRST_STOP
from nag_jax._trees import select

_WINDOW = 16  # Iterations, in which the loss must fall by one of the shares below.
_LEAST_FALL_IF_FEW = 0.01  # A small fit may have a long, bent valley to follow.
# With many parameters, slower progress is mostly that of weights which run away or fit
# noise, and ssnaq damps those. Healthy progress slows too, so these windows grow.
_LEAST_FALL, _GROWTH = 0.5, 1.5
_LEAST_FALL_IF_ROUNDED = 0.75  # Where rounding damps the step more than λ does.
_MOST_GROWTH = 10  # Of their norm. Beyond it, only steps that are all but linear go on.
_MOST_FAILURES = 8  # Iterations in a row. λ has by then grown by 1e12.
# Gauss-Newton is tried again when ssnaq has cut the loss so many times, and after that
# when it has done so twice, four times, and so on.
_RETURN = 4


def yielded_if_due(
    search: Search, gained: Array, rounded: Array, exact: Array, stuck: Array, few: bool
) -> Search:
    """After a Gauss-Newton iteration. `rounded`: rounding damped it more than λ did."""
    memory, loss = search.memory, search.memory["proposed"]
    age, failures = memory["age"] + 1, jnp.where(gained, 0, memory["failures"] + 1)
    fall, growth = (_LEAST_FALL_IF_FEW, 1.0) if few else (_LEAST_FALL, _GROWTH)
    fall = jnp.where(rounded, _LEAST_FALL_IF_ROUNDED, fall)
    ends = age >= _WINDOW * growth ** memory["windows"].astype(loss.dtype)
    slow = ends & (loss > (1 - fall) * memory["mark"])
    if not few:
        slow |= (search.growth > _MOST_GROWTH) & ~exact
    due = (memory["settled"] == 0) & (stuck | slow | (failures >= _MOST_FAILURES))
    memory = memory | {
        "age": jnp.where(ends, 0, age),
        "windows": memory["windows"] + ends,
        "mark": jnp.where(ends, loss, memory["mark"]),
        "failures": failures,
    }

    # ssnaq keeps its H if Gauss-Newton has done little since it last had the lead.
    keeps = (memory["handover"] > 0) & (2 * loss > memory["handover"])
    phase = jnp.where(
        due, jnp.where(keeps, Phase.REFRESH, Phase.RESET), search.line.phase
    )
    yielded = memory | {"leads": jnp.int32(0), "handover": search.iterate.loss}
    if not few:  # The steps of ssnaq may be too short to show the bend that these have.
        yielded["bent"] = memory["bent"] | (~exact).astype(jnp.int32)
    return search._replace(
        line=search.line._replace(phase=phase), memory=select(due, yielded, memory)
    )


def leading(memory: dict[str, Array], loss: Array) -> dict[str, Array]:
    """The memory with which Gauss-Newton starts again, at this loss."""
    cleared = "streak", "damping", "age", "windows", "failures"
    fresh = {name: jnp.zeros_like(memory[name]) for name in cleared}
    return memory | fresh | {"leads": jnp.int32(1), "mark": loss}


def resumed_if_due(
    before: Search, search: Search, evaluation: Evaluation, few: bool
) -> Search:
    """After a step of ssnaq: lead again if the loss is new, or has fallen well."""
    memory, line, loss = search.memory, search.line, search.iterate.loss
    new = evaluation.loss_changed
    new |= search.safeguards.loss_changes > before.safeguards.loss_changes
    cuts = 2 ** memory["returns"].astype(loss.dtype)
    fallen = loss < memory["handover"] * _RETURN**-cuts
    if not few:
        fallen &= search.growth <= _MOST_GROWTH
    due = search.info.adopted & (line.phase != Phase.PROBE) & (new | fallen)
    due &= search.info.status < FIRST_STOP
    fresh = leading(memory, loss) | {
        "handover": jnp.where(new, 0, loss),
        "returns": jnp.where(new, 0, memory["returns"] + 1),
    }
    memory = select(due, fresh, memory)
    phase = jnp.where(due, Phase.REFRESH, line.phase)
    return search._replace(line=line._replace(phase=phase), memory=memory)
