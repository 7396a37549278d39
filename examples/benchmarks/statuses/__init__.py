"""Seeded problems with known minima, and a judge of the points that solvers return.

To look into one problem of the table:

    p = problem(seed=0, index=17)
    with p.precision():
        result = nag_jax.minimize(p.fun, p.start, args=p.args)
    print(p, result, judge(p, result.params), sep="\\n")
"""

from examples.benchmarks.statuses.generator import Problem, problem
from examples.benchmarks.statuses.verdict import Verdict, judge

__all__ = ["Problem", "Verdict", "judge", "problem"]
