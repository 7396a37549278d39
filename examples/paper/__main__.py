"""Rerun the paper's experiments, and write their tables, figures and claims.

Finished runs are kept under OUT/runs and are not repeated. Delete that folder after
changing the library or the problems.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from examples.paper import claims, figures, problems, store, tables, workers
from examples.paper.methods import METHODS
from examples.paper.protocol import FULL, QUICK, Protocol
from examples.paper.training import Job, Runs


def collect(number: int, protocol: Protocol, out: Path, train: workers.Trainer) -> Runs:
    """Train whichever of a problem's runs are not yet saved, and return them all."""
    jobs = [
        Job(number, method, start, protocol.max_iters)
        for start in range(protocol.starts)
        for method in METHODS
    ]
    missing = [job for job in jobs if not store.path(out, job).exists()]
    done = len(jobs) - len(missing)
    for job, run in tqdm(
        train(missing), f"Problem {number}", len(jobs), initial=done, unit="run"
    ):
        store.save(out, job, run)
    return {
        method: [store.load(out, job) for job in jobs if job.method == method]
        for method in METHODS
    }


def reproduce(protocols: dict[int, Protocol], out: Path, processes: int) -> None:
    def write(name: str, text: str) -> None:
        (out / name).write_text(text, encoding="utf-8")

    out.mkdir(parents=True, exist_ok=True)
    write("methods.md", tables.methods_table())
    verdicts = [claims.PREAMBLE]
    with workers.trainer(processes) as train:
        for number, protocol in protocols.items():
            runs, problem = collect(number, protocol, out, train), problems.load(number)
            heading, name = tables.heading(problem, protocol), f"problem{number}"
            table = heading + tables.results_table(runs)
            print(table)
            write(f"{name}.md", table)
            figures.error_curves(problem, runs).savefig(out / f"{name}_errors.png")
            figures.fitted_curves(problem, runs).savefig(out / f"{name}_fit.png")
            verdicts.append(heading + claims.claims_table(number, runs))
            write("claims.md", "\n".join(verdicts))
    print(*verdicts, f"The tables and figures are in {out}.", sep="\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.paper", description=__doc__)
    add = parser.add_argument
    add("--full", action="store_true", help="the whole protocol, not a quick look")
    add("--problems", type=int, nargs="+", choices=list(FULL), default=list(FULL))
    add("--out", type=Path, default=Path("results/paper"), help="default: %(default)s")
    add("--starts", type=_positive, help="replaces the mode's number of starts")
    add("--max-iters", type=_positive, help="replaces the mode's iteration limits")
    add(
        "--jobs",
        type=_positive,
        default=min(len(workers.available_cores()), 8),
        help="processes, each pinned to a core (default: %(default)s)",
    )
    options = parser.parse_args(argv)
    mode = FULL if options.full else QUICK
    protocols = {
        number: Protocol(
            options.starts or mode[number].starts,
            options.max_iters or mode[number].max_iters,
        )
        for number in options.problems
    }
    try:
        reproduce(protocols, options.out, options.jobs)
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from here.", file=sys.stderr)
        raise SystemExit(130) from None


if __name__ == "__main__":
    workers.configure_jax()
    main()
