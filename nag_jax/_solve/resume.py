"""Let the drivers take a saved state with no template."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nag_jax._checks import TreeMismatchError
from nag_jax._optax.restore import is_flat, restore
from nag_jax._solve.loop import Carry, RunState
from nag_jax._trees import is_traced


def begin_from(state: Any, begin: Callable[[Any], Carry]) -> Carry:
    """`begin(state)`, through `restore` if `state` is not shaped like a fresh one."""
    try:
        return begin(state)
    except TreeMismatchError:
        if state is None or is_traced(state):
            raise
    like = begin(None).state
    if isinstance(state, RunState):
        return begin(state._replace(opt_state=restore(state.opt_state, like.opt_state)))
    # A `RunState` ends with the fingerprint of its data.
    whole = is_flat(state) and len(state) > 0 and state[-1].dtype == np.uint32
    whole |= isinstance(state, Mapping) and "opt_state" in state
    return begin(restore(state, like if whole else like.opt_state))
