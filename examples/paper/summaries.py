"""Statistics over runs, shared by the tables, the figures and the claims."""

import numpy as np

from examples.paper.training import Run


def values(runs: list[Run], field: str) -> np.ndarray:
    return np.array([getattr(run, field) for run in runs])


def median_curve(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    """Evaluations, and the median over runs of the lowest error recorded by then.

    A run that has ended keeps its final error.
    """
    first = max(run.curve_evals[0] for run in runs)
    evals = np.geomspace(first, max(run.evaluations for run in runs), 500).round()
    curves = []
    for run in runs:
        lowest = np.fmin.accumulate(run.curve)
        curves.append(lowest[np.searchsorted(run.curve_evals, evals, "right") - 1])
    return evals, np.median(curves, axis=0)


def median_run(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.train_error)[len(runs) // 2]
