"""The Markdown tables."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from examples.paper.methods import METHODS
from examples.paper.problems import Problem
from examples.paper.protocol import GTOL, Protocol
from examples.paper.summaries import values
from examples.paper.training import Run, Runs

_STATISTICS = {"mean": np.mean, "median": np.median, "best": np.min, "worst": np.max}


def markdown(rows: Sequence[dict[str, str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def heading(problem: Problem, protocol: Protocol) -> str:
    return (
        f"## {problem.title}\n\n"
        f"Network {'-'.join(map(str, problem.sizes))}; {protocol.starts} starts, each "
        f"stopped at ‖∇E‖ ≤ {GTOL:g} or {protocol.max_iters:,} iterations.\n\n"
    )


def results_table(runs: Runs) -> str:
    return markdown([_row(name, each) for name, each in runs.items()]) + (
        "\nErrors are E on the scaled data, at the point that `minimize` returns: the "
        "best one seen, if the error can rise and the run did not converge. Counts "
        "and times are means, and times exclude compilation.\n"
    )


def methods_table() -> str:
    return markdown(
        [{"Method": name, "Call": f"`{each.call}`"} for name, each in METHODS.items()]
    )


def _row(name: str, runs: list[Run]) -> dict[str, str]:
    errors = {
        f"{split.title()} {label}": f"{statistic(values(runs, f'{split}_error')):.2e}"
        for split in ("train", "test")
        for label, statistic in _STATISTICS.items()
    }
    endings = Counter(run.ending.lower().replace("_", " ") for run in runs)
    return {
        "Method": name,
        **errors,
        "Iterations": f"{values(runs, 'iterations').mean():,.0f}",
        "Evaluations": f"{values(runs, 'evaluations').mean():,.0f}",
        "Time (s)": f"{values(runs, 'seconds').mean():.3f}",
        "Endings": ", ".join(f"{n} {ending}" for ending, n in endings.most_common()),
    }
