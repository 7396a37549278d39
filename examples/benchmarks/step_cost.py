"""The cost of a step against its floor and its peers, case by case.

    python -m examples.benchmarks.step_cost
    python -m examples.benchmarks.step_cost --dense 20000 --lanes 1000  # On a GPU.

Run it on an otherwise idle machine.
"""

import argparse
import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax

import nag_jax
from examples.benchmarks import peers, problems, timing
from examples.benchmarks.tables import markdown_table
from examples.benchmarks.timing import Loop, Workload, bowl, compare, in_scan, show
from examples.networks import apply_mlp, init_mlp

Rows = Iterator[list[str]]
Options = argparse.Namespace


def _row(case: str, ours: float, other: str, theirs: float) -> list[str]:
    return [case, show(ours), other, show(theirs), f"{ours / theirs:.2f}"]


def _peer(make: Callable[..., peers.Stepper], work: Workload) -> Loop:
    stepper = make(work, work.start)
    return Loop(stepper.init, lambda carry: stepper.step(carry)[0])


def _network(size: int, steps: int) -> Workload:
    """The paper's first problem, with as many hidden units as make `size` weights."""
    x = np.arange(-200, 200)[:, None] / 50
    y = 1 + (x + 2 * x**2) * np.sin(-(x**2))
    y = 2 * (y - y.min()) / np.ptp(y) - 1
    layers = init_mlp(0, (1, round((size - 1) / 3), 1), limit=0.5)
    start, unravel = jax.flatten_util.ravel_pytree(layers)

    def loss(w: jax.Array) -> jax.Array:
        return jnp.mean((apply_mlp(unravel(w), x / 4, jax.nn.sigmoid) - y) ** 2) / 2

    return Workload(loss, start, steps)


def mnaq(options: Options) -> Rows:
    for size, steps in ((22, 500), (200, 200), (2000, 32)):
        work = _network(size, steps)
        others = {
            "value_and_grad": timing.bare_gradient(work),
            "optax.lbfgs step": timing.whole_iterations(optax.lbfgs(), work),
            "Optimistix BFGS step": _peer(peers.optimistix_bfgs, work),
        }
        loops = (timing.single_steps(nag_jax.mnaq(), work), *others.values())
        ours, *theirs = compare(*(in_scan(loop, work) for loop in loops))
        for name, seconds in zip(others, theirs, strict=True):
            yield _row(f"mnaq evaluation, n = {work.start.size:,}", ours, name, seconds)


def dense(options: Options) -> Rows:
    for dtype in ("float64", "float32"):
        with jax.enable_x64(dtype == "float64"):
            work = bowl(options.dense, dtype=dtype)._replace(steps=48)
            tx = nag_jax.ssnaq(memory_size="dense")
            loops = timing.single_steps(tx, work), timing.floor(tx, work)
            loops += (_peer(peers.ssbroyden, work),)
            ours, floor, peer = compare(*(in_scan(x, work) for x in loops), repeats=3)
        case = f"Dense ssnaq, n = {options.dense:,}, {dtype}"
        yield _row(case, ours, "ssbroyden-optimistix", peer)
        yield _row(case, ours, "matrix-vector product", floor)


def limited(options: Options) -> Rows:
    work = bowl(10**6)
    loops = {
        factory.__name__: timing.single_steps(factory(memory_size=10), work)
        for factory in (nag_jax.ssnaq, nag_jax.naq)
    }
    lbfgs = timing.whole_iterations(optax.lbfgs(), work)
    peer, *ours = compare(
        *(in_scan(x, work) for x in (lbfgs, *loops.values())), repeats=3
    )
    for name, seconds in zip(loops, ours, strict=True):
        yield _row(
            f"{name}, 10 pairs, n = 1,000,000", seconds, "optax.lbfgs step", peer
        )


def nag(options: Options) -> Rows:
    work = bowl(10**7)._replace(steps=16)
    both = nag_jax.nag(), optax.sgd(0.01, 0.9, nesterov=True)
    ours, peer = compare(*(in_scan(timing.single_steps(x, work), work) for x in both))
    yield _row("nag, n = 10,000,000", ours, "optax.sgd(nesterov=True)", peer)


def small(options: Options) -> Rows:
    work = _network(22, 500)
    loops = (
        timing.single_steps(nag_jax.ssnaq(), work),
        _peer(peers.optimistix_bfgs, work),
    )
    ours, peer = compare(*(in_scan(loop, work) for loop in loops), repeats=21)
    yield _row("Dense ssnaq, n = 22", ours, "Optimistix BFGS step", peer)


def driver(options: Options) -> Rows:
    for name, steps in (("paper_1", 2000), ("regression_1d", 2000)):
        problem, tx = problems.build(name), nag_jax.ssnaq()
        work = Workload(problem.loss, problem.init(1), steps)
        call = partial(nag_jax.minimize, work.loss, work.start, tx, progress=True)
        scan = in_scan(timing.single_steps(tx, work), work)
        with contextlib.redirect_stderr(io.StringIO()):
            ours, bare = compare(timing.in_driver(call, work), scan, repeats=9)
        yield _row(
            f"minimize with a bar, n = {work.start.size}", ours, "bare scan", bare
        )


def _seconds(call: Callable[[], object]) -> timing.Trial:
    def trial() -> float:
        began = perf_counter()
        jax.block_until_ready(call())
        return perf_counter() - began

    return trial


def sweep(options: Options) -> Rows:
    problem, lanes, steps = problems.build("regression_2d"), options.lanes, 300
    work = Workload(problem.loss, problem.init(0), steps)
    starts = jnp.stack([problem.init(seed) for seed in range(lanes)])
    run = partial(
        nag_jax.sweep, work.loss, momentum=[0.9], stacked=True, progress=False
    )

    def vmapped(make: Callable[..., peers.Stepper]) -> Callable:
        init, step = make(work, work.start)
        scan = partial(jax.lax.scan, lambda carry, _: step(carry), length=steps)
        return partial(jax.jit(jax.vmap(lambda x: scan(init(x))[1])), starts)

    # The target is the lowest median loss that any peer ends with.
    makers = (peers.ssbroyden, peers.optimistix_bfgs, peers.optax_lbfgs)
    calls = {make.__name__: vmapped(make) for make in makers}
    finals = {name: np.median(np.nanmin(call(), 1)) for name, call in calls.items()}
    best = min(finals, key=finals.__getitem__)
    history = run(starts, max_evals=512).history
    reached = np.median(history.loss[0], 0) <= finals[best]
    evals = int(reached.nonzero()[0][0]) + 1
    trials = _seconds(lambda: run(starts, max_evals=evals)), _seconds(calls[best])
    ours, peer = compare(*trials, repeats=3)
    yield _row(
        f"sweep of {lanes:,} to equal median loss", ours, f"vmapped {best}", peer
    )

    # All lanes but two start where the target is already met.
    trained = run(starts, max_evals=steps).best()
    early = starts.at[2:].set(trained.params)
    mostly_done = {"max_evals": steps, "target": 1.01 * float(trained.value)}
    for case, first, limits in (
        ("all lanes busy", starts, {"max_evals": steps}),
        ("two lanes busy", early, mostly_done),
    ):
        one = partial(nag_jax.minimize, work.loss, progress=False, **limits)
        sample = list(first[:64])  # Further lanes cost what the last of these does.
        ours, looped, last = compare(
            _seconds(partial(run, first, **limits)),
            _seconds(lambda one=one, sample=sample: [one(x) for x in sample]),
            _seconds(partial(one, sample[-1])),
            repeats=1 if lanes > 64 else 3,
        )
        looped += last * (lanes - len(sample))
        yield _row(f"sweep of {lanes:,}, {case}", ours, "a loop over minimize", looped)


def first_call(options: Options) -> Rows:
    layers = init_mlp(0, (2, 16, 16, 1))
    x = np.random.default_rng(0).normal(size=(200, 2))
    work = Workload(
        lambda p: jnp.mean((apply_mlp(p, x) - x[:, :1] ** 2) ** 2), layers, 1
    )

    def cold(loop: Loop) -> timing.Trial:
        def trial() -> float:
            jax.clear_caches()
            return _seconds(lambda: jax.jit(loop.step)(loop.init(work.start)))()

        return trial

    peer, single, whole = compare(
        cold(timing.whole_iterations(optax.lbfgs(), work)),
        cold(timing.single_steps(nag_jax.ssnaq(), work)),
        cold(timing.whole_iterations(nag_jax.ssnaq(), work)),
        repeats=3,
    )
    yield _row("First call, single steps", single, "optax.lbfgs", peer)
    yield _row("First call, whole iterations", whole, "optax.lbfgs", peer)


def memory(options: Options) -> Rows:
    """XLA's own account of a donated step: its arguments and its temporaries."""
    for size, pairs in ((2000, "dense"), (20_000, "dense"), (10**6, 10), (10**7, 10)):
        work = bowl(size)
        loop = timing.single_steps(nag_jax.ssnaq(memory_size=pairs), work)
        carry = jax.eval_shape(loop.init, work.start)
        use = (
            jax.jit(loop.step, donate_argnums=0)
            .lower(carry)
            .compile()
            .memory_analysis()
        )
        peak = use.argument_size_in_bytes + use.temp_size_in_bytes
        peak += use.output_size_in_bytes - use.alias_size_in_bytes
        stored = 8 * size * (size if pairs == "dense" else 2 * pairs)
        what, result = "H", f"{peak / stored:.2f}"
        if pairs != "dense":
            what, result = "history", f"+{(peak - stored) / (8 * size):.1f} vectors"
        case = f"Peak memory, memory_size={pairs}, n = {size:,}"
        yield [case, f"{peak / 1e6:,.0f} MB", what, f"{stored / 1e6:,.0f} MB", result]


CASES = {
    case.__name__: case
    for case in (dense, limited, nag, small, sweep, driver, first_call, memory, mnaq)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dense", type=int, default=4000, help="dense parameters")
    parser.add_argument("--lanes", type=int, default=64)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print(markdown_table(["Case", "Ours", "Against", "Theirs", "Ours / theirs"], []))
    for name in options.cases:
        for row in CASES[name](options):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
