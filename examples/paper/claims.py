"""The paper's claims, each with a criterion that the measured runs meet or miss."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from examples.paper.methods import FIRST_ORDER, MNAQ, NAQ
from examples.paper.summaries import median_curve, values
from examples.paper.tables import markdown
from examples.paper.training import LIMIT, Run, Runs

PREAMBLE = (
    "# The paper's claims\n\n"
    "The criteria are ours. Figures are means over the starts, and mNAQ and NAQ pool "
    "their four momenta. A ratio that the paper gives counts as reproduced from half "
    'its size; "much" means 3 times, and "far" 10 times.\n'
)
_POOLS = {"mNAQ": MNAQ, "NAQ": NAQ}
_WORDS = {
    "train_error": "training error",
    "seconds": "time",
    "iterations": "iterations",
}


class Check(NamedTuple):
    criterion: str
    # Whether the runs meet the criterion, and the figures that decide it.
    measure: Callable[[Runs], tuple[bool, str]]


def _pool(runs: Runs, name: str) -> list[Run]:
    return [run for each in _POOLS.get(name, [name]) for run in runs[each]]


def _mean(runs: Runs, name: str, field: str) -> float:
    return float(values(_pool(runs, name), field).mean())


def _count(runs: Runs, name: str, ending: str) -> tuple[int, int]:
    endings = values(_pool(runs, name), "ending")
    return int(np.sum(endings == ending)), len(endings)


def _fails(runs: Runs, name: str) -> bool:
    failed, total = _count(runs, name, "LINE_SEARCH_FAILED")
    return failed > total / 2


def _at_limit(runs: Runs, names: Iterable[str]) -> str:
    counts = ("{} {} of {}".format(name, *_count(runs, name, LIMIT)) for name in names)
    return f"stopped by the limit: {', '.join(counts)}"


def ratio(field: str, names: Iterable[str], low: float, high: float = np.inf) -> Check:
    """Each of `names` has between `low` and `high` times mNAQ's mean `field`."""

    def measure(runs: Runs) -> tuple[bool, str]:
        def ratios(field: str) -> dict[str, float]:
            return {
                n: _mean(runs, n, field) / _mean(runs, "mNAQ", field) for n in names
            }

        def listed(field: str) -> str:
            return ", ".join(f"{name} {x:.3g}×" for name, x in ratios(field).items())

        if field == "train_error":
            note = f"test error: {listed('test_error')}"
        else:
            note = _at_limit(runs, [*names, "mNAQ"])
        holds = all(low <= x <= high for x in ratios(field).values())
        return holds, f"{listed(field)} ({note})"

    bounds = f"at least {low:g}" if high == np.inf else f"{low:g} to {high:g}"
    return Check(f"{', '.join(names)}: {bounds} times mNAQ's {_WORDS[field]}", measure)


def best_momentum(field: str, momentum: float) -> Check:
    def measure(runs: Runs) -> tuple[bool, str]:
        def winner(field: str) -> str:
            return min(MNAQ, key=lambda name: _mean(runs, name, field))

        means = {name: _mean(runs, name, field) for name in MNAQ}
        best, claimed = winner(field), f"mNAQ μ={momentum}"
        style = ",.0f" if field == "iterations" else ".2e"
        listed = ", ".join(f"{n.split()[1]} {x:{style}}" for n, x in means.items())
        if field == "train_error":
            listed += f" (lowest test error: {winner('test_error').split()[1]})"
        # Runs cut off at one limit tie, and a tie shows nothing.
        alone = list(means.values()).count(means[best]) == 1
        return best == claimed and alone, listed

    return Check(f"μ={momentum} has mNAQ's lowest {_WORDS[field]}", measure)


def line_search_fails(*names: str) -> Check:
    def measure(runs: Runs) -> tuple[bool, str]:
        counts = (
            "{} {} of {}".format(name, *_count(runs, name, "LINE_SEARCH_FAILED"))
            for name in names
        )
        return all(_fails(runs, name) for name in names), ", ".join(counts)

    return Check(f"{', '.join(names)}: most runs end in a failed line search", measure)


def _reaches_sooner(runs: Runs) -> tuple[bool, str]:
    # Counts of iterations say nothing once the limit has cut both methods off.
    curves = [median_curve(_pool(runs, name)) for name in ("mBFGS", "mNAQ")]
    level = 1.01 * max(errors[-1] for _, errors in curves)
    slow, fast = (evals[np.argmax(errors <= level)] for evals, errors in curves)
    figures = f"{slow / fast:.3g}×: {slow:,.0f} against {fast:,.0f} to E = {level:.2e}"
    return slow >= 3 * fast, f"{figures} ({_at_limit(runs, ['mBFGS', 'mNAQ'])})"


def _fewest_iterations(runs: Runs) -> tuple[bool, str]:
    # Stopping early on a plateau is not fast convergence.
    worst = 10 * _mean(runs, "mNAQ", "train_error")
    rivals = ["mBFGS"] + [
        name
        for name in (*FIRST_ORDER, "BFGS", "NAQ")
        if not _fails(runs, name) and _mean(runs, name, "train_error") <= worst
    ]
    rival = min(rivals, key=lambda name: _mean(runs, name, "iterations"))
    ours, theirs = (_mean(runs, name, "iterations") for name in ("mNAQ", rival))
    return ours < theirs, f"mNAQ {ours:,.0f}; best other, {rival}, {theirs:,.0f}"


_MUCH_FASTER = Check(
    "mBFGS's median curve needs at least 3 times mNAQ's evaluations to come within 1% "
    "of the higher of their final errors",
    _reaches_sooner,
)
_FASTEST = Check(
    "Fewer iterations than mBFGS, and than each other published method that does not "
    "mostly fail and ends within 10 times mNAQ's training error",
    _fewest_iterations,
)

CLAIMS = {
    1: {
        "mBFGS matches mNAQ's error": ratio("train_error", ["mBFGS"], 0.5, 2),
        "mNAQ needs many fewer iterations": ratio("iterations", ["mBFGS"], 3),
        "mBFGS takes 9.9 times the iterations": ratio("iterations", ["mBFGS"], 9.9 / 2),
        "mBFGS takes 12 times the time": ratio("seconds", ["mBFGS"], 12 / 2),
        "BFGS's error is 5 to 7 times mNAQ's": ratio("train_error", ["BFGS"], 5 / 2),
        "μ=0.95 is fastest": best_momentum("iterations", 0.95),
        "μ=0.85 is most accurate": best_momentum("train_error", 0.85),
        "NAQ's line search fails": line_search_fails("NAQ"),
    },
    2: {
        "Second-order errors are far lower": ratio("train_error", FIRST_ORDER, 10),
        "mNAQ converges much faster than mBFGS": _MUCH_FASTER,
        "μ=0.85 is most accurate": best_momentum("train_error", 0.85),
        "BFGS and NAQ fail": line_search_fails("BFGS", "NAQ"),
    },
    3: {
        "Adam and RMSProp reach comparable errors": ratio(
            "train_error", ["Adam", "RMSProp"], 0.5, 2
        ),
        "mNAQ converges fastest": _FASTEST,
        "μ=0.85 is best": best_momentum("train_error", 0.85),
        "BFGS and NAQ fail": line_search_fails("BFGS", "NAQ"),
    },
    4: {
        "Second-order errors are lower": ratio("train_error", FIRST_ORDER, 1),
        "mNAQ converges much faster than mBFGS": _MUCH_FASTER,
        "μ=0.8 is best": best_momentum("train_error", 0.8),
    },
}


def claims_table(problem: int, runs: Runs) -> str:
    rows = []
    for claim, check in CLAIMS[problem].items():
        holds, figures = check.measure(runs)
        rows.append(
            {
                "Claim": claim,
                "Criterion": check.criterion,
                "Measured": figures,
                "Verdict": "reproduced" if holds else "not reproduced",
            }
        )
    return markdown(rows)
