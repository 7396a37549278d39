"""The progress bar."""

import sys

import numpy as np
from jax.typing import ArrayLike
from tqdm import tqdm


class Progress:
    """A bar over the budget of evaluations.

    With `wanted=None` it shows only in a terminal or a notebook, after a second.
    """

    def __init__(self, wanted: bool | None) -> None:
        # Under pythonw or a service, stderr may be None, closed or a bare writer.
        usable = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
        terminal = usable and getattr(sys.stderr, "isatty", bool)()
        watched = terminal or "ipykernel" in sys.modules
        self._shown = usable and (watched if wanted is None else wanted)
        self._delay = 1 if wanted is None else 0
        self._bar: tqdm | None = None

    def show(self, n_evals: ArrayLike, max_evals: ArrayLike, loss: ArrayLike) -> None:
        if not self._shown:
            return
        # NumPy would hand a reduction of a JAX array back to JAX, which compiles it.
        n_evals, loss = np.asarray(n_evals), np.asarray(loss)
        if self._bar is None:
            self._bar = tqdm(
                total=int(np.max(max_evals)), unit="eval", delay=self._delay
            )
        self._bar.set_postfix_str(
            f"loss {np.fmin.reduce(loss, None):.3e}", refresh=False
        )
        self._bar.update(int(np.max(n_evals)) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
