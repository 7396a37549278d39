"""Read a saved state of any released format into today's names.

This is the only module that knows an earlier format.
"""

import json
from collections import defaultdict, deque
from typing import Any, NamedTuple

import numpy as np

from nag_jax._optax.states import FORMAT
from nag_jax._search.state import Phase

Leaves = deque[Any]

# The fields of our states, in the order of their leaves. Orbax forgets that order.
FIELD_ORDER = (
    *("header", "search", "numbers", "counters", "vectors", "storage", "curvature"),
    *("matrix", "left", "right", "diagonal", "scale", "image", "slot"),
    *("basis", "pace", "method", "value", "grad", "count", "velocity", "next_momentum"),
)
PACE_ORDER = ("step_size", "radius", "lipschitz", "streak")

_FORMAT_1 = {
    "numbers": {
        "iterate": "loss grad_norm norm rounding",
        "line": "loss rise slope length step_size limit",
        "safeguards": "discrepancy predicted noise first_loss first_norm steepest "
        "best_loss best_steepness loss_changes",
    },
    "counters": {
        "line": "estimated phase",
        "safeguards": "rejections mismatches mismatch unimproved failed_tests",
        "info": "n_iters n_evals n_restarts status adopted monotone left_at_iterate "
        "fell_back",
    },
    "vectors": {"iterate": "params", "line": "origin gradient direction"},
}
_FORMAT_1_NUMBERS = 19
_FORMAT_1_MEMORY = {
    "naq": [],
    "mnaq": ["lipschitz", "in_a_row"],
    "ssnaq": ["step_size", "radius"],
}
_FORMAT_1_DENSE = ["matrix", "left", "right", "", "scale", "products", "filled"]
_FORMAT_1_LIMITED = [
    "inverse_triangle",
    "steps",
    "changes",
    "rms",
    "scale",
    "slopes",
    "n_pairs",
]


class Saved(NamedTuple):
    """The part of a state before its `value`. `fields` go by record, then by name."""

    method: str
    storage: str
    fields: dict[str, dict[str, Any]]


def method_of(leaves: Leaves, n_params: int) -> str | None:
    """The quasi-Newton method whose state `leaves` start with, if any."""
    description = _describe(leaves, n_params)
    return description["method"] if description else None


def read(leaves: Leaves, n_params: int) -> Saved:
    """Take a quasi-Newton state's own leaves, for parameters with `n_params` leaves."""
    description = _describe(leaves, n_params)
    assert description is not None
    has_header = description["format"] > 1
    if has_header:
        leaves.popleft()
    fields: dict[str, dict[str, Any]] = {}
    for group in ("numbers", "counters", "vectors"):
        packed = (
            None
            if group == "vectors"
            else iter(np.moveaxis(np.asarray(leaves.popleft()), -1, 0))
        )
        for record, names in description[group].items():
            for name in names.split():
                value = leaves.popleft() if packed is None else next(packed)
                fields.setdefault(record, {})[name] = value
    if has_header:
        leaves.popleft()  # The storage's tag, which the header spells out.
    fields["curvature"] = {name: leaves.popleft() for name in description["curvature"]}
    if has_header:
        fields["basis"] = {"rows": leaves.popleft()}
    fields["memory"] = {name: leaves.popleft() for name in description["memory"]}
    if not has_header:
        _complete_format_1(fields)
    # A state that lacks these does not look out for a plateau.
    none = np.zeros_like(fields["line"]["phase"])
    fields["safeguards"].setdefault("first_live", none)
    for name in ("n_idle", "silent"):
        fields["test"].setdefault(name, none)
    return Saved(description["method"], description["storage"], fields)


def _complete_format_1(fields: dict[str, dict[str, Any]]) -> None:
    """Format 1 measured plain lengths, and had another test of convergence."""
    iterate, line = fields["iterate"], fields["line"]
    iterate["units"] = np.ones(iterate["params"].shape, iterate["params"].dtype)
    iterate["steepness"] = iterate["grad_norm"]
    # Its probe, if one is out, is taken for a trial.
    probing = line["phase"] == Phase.PROBE
    line["phase"] = np.where(probing, np.int32(Phase.TRIAL), line["phase"])
    fields["test"] = defaultdict(lambda: np.zeros_like(line["phase"]))
    fields["test"]["lengths"] = iterate["units"]
    fields["safeguards"]["stalled"] = np.ones_like(line["phase"])
    fields["safeguards"]["trusted_norm"] = np.zeros_like(line["loss"])
    fields["basis"] = {"rows": np.zeros(())}
    if "radius" in fields["memory"]:
        none = np.zeros_like(line["phase"])
        fields["memory"] |= {
            "warming": none,
            "held": none,
            "bent": none,
            "reach": iterate["norm"],
        }
        fields["memory"]["progress"] = np.ones_like(line["loss"])


def _describe(leaves: Leaves, n_params: int) -> dict[str, Any] | None:
    first = leaves[0]
    if first.dtype == np.uint32 and first.ndim:
        text = np.asarray(first, "<u4").reshape(-1, first.shape[-1])[0].tobytes()
        if not text.startswith(b'{"format"'):
            return None
        description = json.loads(text)
        if description["format"] > FORMAT:
            raise ValueError(
                f"saved is in format {description['format']}, but this nag_jax reads "
                f"formats up to {FORMAT}; upgrade nag_jax."
            )
        return description
    if first.shape[-1:] == (_FORMAT_1_NUMBERS,) and leaves[1].dtype == np.int32:
        return _describe_format_1(list(leaves), n_params)
    return None


def _describe_format_1(leaves: list[Any], n_params: int) -> dict[str, Any]:
    """Format 1 has no header, so its method and storage show only in its shapes."""
    numbers, _, _, _, _, _, _, _, _, diagonal, _, image, _, *rest = leaves
    # Before the next integer come mnaq's L, or else any step size and radius, then
    # `value` and the gradient.
    floats = [x.dtype for x in rest].index(np.int32)
    method = {1: "mnaq", 1 + n_params: "naq"}.get(floats, "ssnaq")
    if diagonal.ndim < numbers.ndim:
        storage, names = "Root" if image.shape[-2] == 2 else "Inverse", _FORMAT_1_DENSE
    else:
        storage = "ScaledLimited" if method == "ssnaq" else "Limited"
        names = _FORMAT_1_LIMITED
    found = {"format": 1, "method": method, "storage": storage, "curvature": names}
    return _FORMAT_1 | found | {"memory": _FORMAT_1_MEMORY[method]}
