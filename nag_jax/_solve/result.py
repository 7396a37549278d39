"""What `minimize` and `sweep` return."""

import dataclasses
from collections.abc import Iterator
from typing import Any, cast

import jax
import numpy as np

from nag_jax._solve import history
from nag_jax._solve.history import History
from nag_jax._solve.loop import Carry, reading
from nag_jax._solve.task import Task
from nag_jax._status import Status
from nag_jax._trees import Tree, is_array, is_traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """The outcome of a run. It prints as a table.

    From `sweep`, every field has leading axes for the lanes: `result[i]` is one lane,
    and `result.best()` the best one.

    Attributes:
        params: The last accepted iterate. For a method whose loss can rise it is the
            best finite point, and with a `monitor` the one with the lowest score.
        value: The loss at `params`.
        grad_norm: The Euclidean norm of the gradient at `params`.
        aux: The loss's `aux` at `params`, or None.
        status: A `Status`; an integer array in a sweep or under jit.
        n_iters: The iterations made by this call.
        n_evals: The evaluations of loss and gradient made by this call.
        history: The `History` of this call.
        state: Pass it as `state=` to resume. Its `opt_state` is the optimizer's own.
        momentum: Each lane's momentum in a sweep; otherwise None.
    """

    params: Tree
    value: Any
    grad_norm: Any
    aux: Tree
    status: Any
    n_iters: Any
    n_evals: Any
    history: History
    state: Any
    momentum: Any = None

    @property
    def converged(self) -> Any:
        """Whether the run found a stationary point, or met `gtol` or `target`."""
        return (self.status == Status.CONVERGED) | (
            self.status == Status.TARGET_REACHED
        )

    @property
    def message(self) -> Any:
        """What happened and what to do next; an array of strings in a sweep."""
        describe = np.frompyfunc(lambda code: Status(code).message, 1, 1)
        return describe(np.asarray(self.status))

    @property
    def shape(self) -> tuple[int, ...]:
        """The lanes' axes: (momentum,), (momentum, start), or () for a single run."""
        return np.shape(self.value)

    def __getitem__(self, index: Any) -> "Result":
        np.empty(self.shape)[index]  # JAX would clamp an index that is out of range.
        return _tidy(jax.tree.map(lambda x: _take(x, index), self))

    def __iter__(self) -> Iterator["Result"]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A single run has no lanes; read its fields instead.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def best(self) -> "Result":
        """The lane with the lowest monitor score or, with no monitor, loss."""
        if not self.shape:
            return self
        scores = np.nan_to_num(np.asarray(self.state.best.score), nan=np.inf)
        return self[np.unravel_index(np.argmin(scores), self.shape)]

    def lane_names(self) -> list[str]:
        """A label for each lane, in row-major order."""
        momentum = None if self.momentum is None else np.asarray(self.momentum)
        names = []
        for index in np.ndindex(self.shape):
            if momentum is None:
                names.append(", ".join(map(str, index)))
            else:
                start = f", start {index[1]}" if len(index) > 1 else ""
                names.append(f"mu={momentum[index]:g}{start}")
        return names

    def __repr__(self) -> str:
        if not is_array(self.value) or is_traced(self.value):
            return f"Result(value={self.value!r}, ...)"
        statuses = [Status(code) for code in np.ravel(self.status)]
        columns = {
            "run": self.lane_names(),
            "loss": [f"{x:.3e}" for x in np.ravel(self.value)],
            "monitor": [f"{x:.3e}" for x in np.ravel(self.state.best.score)],
            "grad norm": [f"{x:.1e}" for x in np.ravel(self.grad_norm)],
            "iterations": [f"{x:,}" for x in np.ravel(self.n_iters)],
            "evaluations": [f"{x:,}" for x in np.ravel(self.n_evals)],
            "status": [status.name for status in statuses],
        }
        if not any(columns["run"]):
            del columns["run"]
        if self.history.monitor is None:
            del columns["monitor"]
        padded = [
            [cell.rjust(max(map(len, (name, *cells)))) for cell in (name, *cells)]
            for name, cells in columns.items()
        ]
        rows = ["  ".join(row) for row in zip(*padded, strict=True)]
        notes = [f"{s.name}: {s.message}" for s in dict.fromkeys(statuses)]
        return "\n".join(rows + notes)


def make_result(task: Task, carry: Carry) -> Result:
    best, lanes = carry.state.best, carry.status.ndim
    one_lane = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[lanes:], x.dtype),
        reading(task, carry.n_evals, best),
    )
    return _tidy(
        Result(
            params=task.with_static_leaves(best.params),
            value=best.value,
            grad_norm=best.grad_norm,
            aux=best.aux,
            status=carry.status,
            n_iters=carry.n_iters,
            n_evals=carry.n_evals,
            history=history.read(carry.log, carry.n_steps, one_lane),
            state=carry.state,
        )
    )


def _take(leaf: Any, index: Any) -> Any:
    if isinstance(leaf, jax.Array) and jax.typeof(leaf).sharding.mesh.explicit_axes:
        # JAX refuses to guess where part of an explicitly sharded axis should live.
        return leaf.at[index].get(
            out_sharding=jax.NamedSharding(cast(Any, leaf.sharding).mesh, jax.P())
        )
    return leaf[index] if is_array(leaf) else leaf


def _tidy(result: Result) -> Result:
    """Give a single concrete run plain counts and a named status."""
    if result.shape or is_traced(result):
        return result
    return dataclasses.replace(
        result,
        status=Status(int(result.status)),
        n_iters=int(result.n_iters),
        n_evals=int(result.n_evals),
        history=history.trim(result.history),
    )
