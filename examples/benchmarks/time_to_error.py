"""Measure how soon each method reaches a given error on unseen points.

    python -m examples.benchmarks.time_to_error --suite dense

The targets are the best peer's median errors at a quarter, half and all of the budget.
Run it on an otherwise idle machine. Neither compilation nor the errors are timed.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from examples.benchmarks import measure, methods, problems, record, report
from examples.benchmarks.measure import Curve
from examples.benchmarks.methods import OURS, OURS_FOR_SQUARES, PEERS
from examples.benchmarks.problems import Problem
from examples.benchmarks.record import Record
from examples.benchmarks.runners import Runner

WARM_UP_EVALS = 12  # Past the first chunk of `minimize`, after which more compiles.


class Suite(NamedTuple):
    problems: Sequence[str]
    methods: Sequence[str]
    float64: bool


_SHARED = (OURS, "optimistix-lbfgs", "optax-lbfgs", "scipy-lbfgsb", "adam")
_GAUSS_NEWTON = (
    "optimistix-lm",
    "nlls-gram",
    "randngd",
    "randngd-nystrom",
    "scipy-trf",
    "scipy-trf-lsmr",
)
_DENSE = (
    OURS_FOR_SQUARES,
    *_SHARED,
    "ssbroyden",
    "optimistix-bfgs",
    "scipy-bfgs",
    *_GAUSS_NEWTON,
)
_LIMITED = (*_SHARED, "optax-lbfgs-50", "scipy-lbfgsb-50")
# The peers that lead on any of these problems.
_SQUARES = (
    OURS_FOR_SQUARES,
    OURS,
    "ssbroyden",
    "nlls-gram",
    "randngd",
    "randngd-nystrom",
)
SUITES = {
    "dense": Suite(problems.DENSE, _DENSE, float64=True),
    "float32": Suite(problems.DENSE, _DENSE, float64=False),
    "squares": Suite(problems.SMALL_SQUARES, _SQUARES, float64=True),
    "large-squares": Suite(problems.LARGE_SQUARES, _SQUARES, float64=True),
    "limited": Suite(problems.LARGE, _LIMITED, float64=True),
}


def _applies(method: str, problem: Problem, like: jax.Array) -> bool:
    if method not in PEERS:
        return method not in methods.SQUARES or problem.terms is not None
    peer = PEERS[method]
    return (
        like.size <= peer.max_size
        and (problem.terms is not None or not peer.needs_jacobian)
        and (like.dtype == np.float64 or not peer.needs_float64)
    )


def timed_curve(run: Runner, problem: Problem, seed: int, seconds: float) -> Curve:
    start = jax.block_until_ready(problem.init(seed))
    result = run(start, seconds=seconds)
    readings = [(0, float(problem.error(start))), *result.errors(problem.error)]
    evals, errors = map(list, zip(*readings, strict=True))
    times = np.interp(evals, np.append(0, result.evals), np.append(0, result.seconds))
    return Curve(times.tolist(), evals, np.fmin(errors, np.inf).tolist())  # No NaN.


def with_overtime(
    curves: list[Curve],
    run: Runner,
    problem: Problem,
    peers: list[list[Curve]],
    budget: float,
) -> list[Curve]:
    """Our `curves`, or longer ones if they miss the peers' last target."""
    if np.isfinite(measure.cost_to(curves, measure.targets(peers, budget)[-1])):
        return curves
    longer = measure.OVERTIME * budget
    return [timed_curve(run, problem, seed, longer) for seed in range(len(curves))]


def _run_problem(
    name: str, chosen: Sequence[str], saved: Record | None, options: argparse.Namespace
) -> Record:
    problem = problems.build(name)
    like, seeds = problem.init(0), range(options.starts)
    budget = problem.budget * options.budget_scale
    if saved and saved.budget != budget:
        sys.exit(f"--reuse: {name} was saved with {saved.budget:g} s, not {budget:g} s")

    runners = {
        method: methods.runner(method, problem, like)
        for method in chosen
        if _applies(method, problem, like)
    }
    for run in runners.values():
        run(like, evals=WARM_UP_EVALS)

    # Methods take turns, so that a slow spell of the machine falls on all of them.
    curves = {method: [] for method in runners}
    for seed in seeds:
        for method, run in runners.items():
            curves[method].append(timed_curve(run, problem, seed, budget))
    kept = saved.curves if saved else {}
    result = Record(like.size, problem.held_out, budget, kept | curves)

    peers = list(result.peers().values())
    for method, run in runners.items():
        if peers and method not in PEERS:
            result.curves[method] = with_overtime(
                curves[method], run, problem, peers, budget
            )
    return result


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--suite", choices=SUITES, default="dense")
    add("--problems", nargs="+", choices=problems.NAMES)
    add("--methods", nargs="*", choices=methods.NAMES)
    add("--starts", type=int, default=5)
    add("--budget-scale", type=float, default=1.0, help="multiplies every budget")
    add("--out", type=Path, default=Path("results"), help="folder for JSON and figure")
    add(
        "--reuse",
        action="store_true",
        help="take methods not named from the saved JSON; for tuning only, since "
        "times from different runs are not comparable enough to publish",
    )
    options = parser.parse_args(arguments)
    if options.starts < 1 or options.budget_scale <= 0:
        parser.error("--starts and --budget-scale must be positive")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    suite, path = SUITES[options.suite], options.out / f"{options.suite}.json"
    jax.config.update("jax_enable_x64", suite.float64)
    chosen = suite.methods if options.methods is None else options.methods
    saved = record.load(path) if options.reuse and path.exists() else {}

    records = {}
    for name in options.problems or suite.problems:
        print(f"Running {name}", file=sys.stderr)
        records[name] = _run_problem(name, chosen, saved.get(name), options)
        record.save(path, saved | records)

    print(*report.tables(records), sep="\n\n")
    title = f"Error on unseen points against wall time: {options.suite} suite"
    report.plot(records, title, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
