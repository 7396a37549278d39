"""What each workaround in `nag_jax._backend` buys.

    python -m examples.benchmarks.workarounds

Each row switches one off, on the case that needs it most. Run it on an idle machine.
The case for `groups` and `due_lanes` is `curve_fits`.
"""

import argparse
from collections.abc import Callable
from time import perf_counter
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

import nag_jax
from examples.benchmarks import timing
from examples.benchmarks.tables import markdown_table
from examples.benchmarks.timing import Trial, Workload, bowl, compare, show
from nag_jax import _backend
from nag_jax._curvature import dense

# name: (parameters, leaves, memory_size)
CASES = {
    "one_kernel": (22, 1, "dense"),
    "computed_once": (1_000_001, 1, 10),
    "striped_sums": (1_000_001, 1, 10),
    "written_out": (301, 1, "dense"),
    "default_precision": (2_023, 1, "dense"),
    "padding": (1_000_001, 1, 10),
    "gather": (3_000, 500, 10),
    "stack": (1_001, 1, 10),
    "divided_once": (1_000_001, 1, 10),
    "repeat_in_place": (2_023, 1, "dense"),
}


def _branch(turns: Any, turn: Callable[..., Any], operand: Any) -> Any:
    def loop(operand: Any) -> Any:
        return lax.fori_loop(1, turns.astype(int), turn, turn(0, operand))

    return lax.cond(turns > 0, loop, lambda same: same, operand)


def _without(name: str) -> Any:
    if name == "repeat_in_place":
        return mock.patch.object(dense, name, _branch)
    return mock.patch.object(_backend, "WORKAROUNDS", _backend.WORKAROUNDS - {name})


def _compile(work: Workload, memory_size: Any) -> tuple[float, Trial]:
    """The seconds that compiling takes, and a trial of the steps."""
    jax.clear_caches()
    loop = timing.single_steps(nag_jax.ssnaq(memory_size=memory_size), work)
    carry = loop.init(work.start)

    def steps(carry: Any) -> Any:
        return lax.scan(lambda c, _: (loop.step(c), None), carry, length=work.steps)[0]

    began = perf_counter()
    run = jax.jit(steps, donate_argnums=0).lower(carry).compile()
    compiling = perf_counter() - began

    def trial() -> float:
        fresh = jax.block_until_ready(jax.tree.map(jnp.copy, carry))
        began = perf_counter()
        jax.block_until_ready(run(fresh))
        return (perf_counter() - began) / work.steps

    return compiling, trial


def _memory(work: Workload, memory_size: Any) -> int:
    """The bytes that one jitted step uses, as in a user's Python loop."""
    jax.clear_caches()
    loop = timing.single_steps(nag_jax.ssnaq(memory_size=memory_size), work)
    step = jax.jit(loop.step, donate_argnums=0).lower(loop.init(work.start))
    use = step.compile().memory_analysis()
    return use.argument_size_in_bytes + use.temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", choices=CASES, default=list(CASES))
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name in parser.parse_args().names:
        size, leaves, memory_size = CASES[name]
        work, compiling = bowl(size, leaves), []
        for _ in range(3):
            seconds, tuned = _compile(work, memory_size)
            with _without(name):
                plain_seconds, plain = _compile(work, memory_size)
            compiling.append(plain_seconds / seconds)
        with _without(name):
            plain_memory = _memory(work, memory_size)
        memory = _memory(work, memory_size)
        step, plain_step = compare(tuned, plain, repeats=5 if size > 10**5 else 101)
        case = f"n = {size:,}, leaves = {leaves}, memory_size = {memory_size}"
        ratios = plain_step / step, sorted(compiling)[1], plain_memory / memory
        rows.append([f"`{name}`", case, show(step), *(f"{x:.2f}" for x in ratios)])
    header = ["Workaround", "Case", "Step", "Step without", "Compiling", "Memory"]
    print(f"jax {jax.__version__}\n\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
