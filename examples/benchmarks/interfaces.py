"""The cost of an evaluation through each interface, beside its floor and a peer.

    python -m examples.benchmarks.interfaces
    python -m examples.benchmarks.interfaces ssnaq,1500,10,float32 nag,1e6,1,float64

Each case is: optimizer, parameters, leaves, dtype.
"""

import argparse
from functools import partial

import jax
import optax

import nag_jax
from examples.benchmarks import timing
from examples.benchmarks.tables import markdown_table
from examples.benchmarks.timing import in_driver, in_python, in_scan

_CASES = """
ssnaq,20,1,float64 ssnaq,700,10,float32 ssnaq,2500,200,float64 ssnaq,3e5,10,float32
ssnaq,3e5,200,float64 ssnaq,1e7,1,float32 mnaq,700,1,float64 mnaq,3e5,10,float32
naq,20,10,float32 naq,3e5,1,float64 nag,20,1,float32 nag,3e5,200,float64
nag,1e7,10,float32
"""
_COLUMNS = [
    "Floor",
    "Python loop",
    "scan",
    "Whole iteration",
    "minimize",
    "sweep",
    "Peer",
]


def measure(name: str, size: int, leaves: int, dtype: str) -> list[str]:
    work, factory = timing.bowl(size, leaves, dtype), getattr(nag_jax, name)
    tx, first_order = factory(), name == "nag"
    single = timing.single_steps(tx, work)
    if first_order:
        peer = timing.single_steps(optax.sgd(0.01, 0.9, nesterov=True), work)
    else:
        peer = timing.whole_iterations(optax.lbfgs(), work)
    minimize = partial(nag_jax.minimize, work.loss, work.start, tx, progress=False)
    sweep = partial(nag_jax.sweep, work.loss, work.start, [0.8, 0.9], factory)
    trials = {
        "Floor": in_scan(timing.floor(tx, work), work),
        "Python loop": in_python(single, work),
        "scan": in_scan(single, work),
        "minimize": in_driver(minimize, work),
        "sweep": in_driver(partial(sweep, progress=False), work),
        "Peer": in_scan(peer, work),
    }
    if not first_order:
        trials["Whole iteration"] = in_scan(timing.whole_iterations(tx, work), work)
    repeats = 3 if size < 5e6 else 1
    seconds = dict(
        zip(trials, timing.compare(*trials.values(), repeats=repeats), strict=True)
    )
    return [timing.show(seconds[x]) if x in seconds else "" for x in _COLUMNS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=_CASES.split())
    print(markdown_table(["Optimizer", "Parameters", "Leaves", "dtype", *_COLUMNS], []))
    for case in parser.parse_args().cases:
        name, size, leaves, dtype = case.split(",")
        size = int(float(size))
        with jax.enable_x64(dtype == "float64"):
            cells = measure(name, size, int(leaves), dtype)
        print(
            f"| {' | '.join([name, f'{size:,}', leaves, dtype, *cells])} |", flush=True
        )
        jax.clear_caches()


if __name__ == "__main__":
    main()
