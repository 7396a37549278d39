"""Compare `memory_size="auto"` with the best fixed storage, from 1,000 parameters up.

    python -m examples.benchmarks.storage

The targets are the lowest errors of any fixed storage at a quarter, half and all of the
time. Run it on an otherwise idle machine.
"""

import argparse
from collections.abc import Sequence
from functools import partial

import jax

import nag_jax
from examples.benchmarks import measure, problems, runners
from examples.benchmarks.tables import markdown_table
from examples.benchmarks.time_to_error import WARM_UP_EVALS, timed_curve, with_overtime

_BYTES = 2**29  # No storage that needs more takes part.
_PROBLEMS = (
    *("regression_4d", "poisson_2751", "regression_4417", "allen_cahn_7851"),
    *("wide_regression", "wide_pendulum_pinn", "regression_100k"),
)


def _row(name: str, starts: int, scale: float) -> list[str]:
    problem = problems.build(name)
    like, budget = problem.init(0), scale * problem.budget

    def runner(memory_size: int | str) -> runners.Runner:
        optimizer = nag_jax.ssnaq(memory_size=memory_size)
        solve = partial(nag_jax.minimize, problem.loss, optimizer=optimizer)
        run = runners.driver_runner(solve)
        run(like, evals=WARM_UP_EVALS)
        return run

    def curves(run: runners.Runner) -> list[measure.Curve]:
        return [timed_curve(run, problem, seed, budget) for seed in range(starts)]

    rows = {10: 20, 64: 128, 256: 512, "dense": like.size}
    fixed = {x: curves(runner(x)) for x in rows if rows[x] * like.nbytes <= _BYTES}
    auto = runner("auto")
    ours = with_overtime(curves(auto), auto, problem, [*fixed.values()], budget)
    speed_ups = measure.speed_ups(ours, [*fixed.values()], budget)
    best = min(fixed, key=lambda x: measure.error_at(fixed[x], budget))
    errors = (measure.error_at(x, budget) for x in (fixed[best], ours))
    return [
        *(name, f"{like.size:,}", f"{budget:g}", str(best)),
        *(f"{error:.1e}" for error in errors),
        *(f"{'< ' * x.is_bound}{x.factor:.2f}" for x in speed_ups),
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--problems", nargs="+", choices=problems.NAMES, default=_PROBLEMS)
    add("--starts", type=int, default=1)
    add("--budget-scale", type=float, default=1.0, help="multiplies every budget")
    options = parser.parse_args(arguments)
    jax.config.update("jax_enable_x64", True)
    header = ["Problem", "Parameters", "Seconds", "Best fixed", "Its error", "auto's"]
    header += [f"Speed-up at {share:.0%}" for share in measure.FRACTIONS]
    rows = [_row(x, options.starts, options.budget_scale) for x in options.problems]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
