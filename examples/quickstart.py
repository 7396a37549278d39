"""Fit 1 + (x + 2x²) sin(−x²) with a 1-7-1 network, and compare the optimizers."""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array
from matplotlib.figure import Figure

import nag_jax

Params = dict[str, Array]


def network(params: Params, x: Array) -> Array:
    hidden = jax.nn.sigmoid(params["w1"] * x + params["b1"])
    return params["w2"] @ hidden + params["b2"]


def loss(params: Params, x: Array, y: Array) -> Array:
    return 0.5 * jnp.mean((network(params, x) - y) ** 2)


def make_data() -> tuple[Array, Array]:
    x = jnp.linspace(-4, 4, 400, endpoint=False)
    y = 1 + (x + 2 * x**2) * jnp.sin(-(x**2))
    # mNAQ is not scale-free, so both go to [-1, 1].
    return x / 4, 2 * (y - y.min()) / jnp.ptp(y) - 1


def make_params(seed: int) -> Params:
    w1, b1, w2, b2 = jax.random.uniform(jax.random.key(seed), (4, 7)) - 0.5
    return {"w1": w1[:, None], "b1": b1[:, None], "w2": w2, "b2": b2[0]}


def plot(results: dict[str, nag_jax.Result], x: Array, y: Array) -> Figure:
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    losses, fits = figure.subplots(1, 2)
    nag_jax.plot_history(results, losses)
    losses.set(title="Training loss", xscale="log")
    losses.legend(loc="upper left", bbox_to_anchor=(1, 1))
    fits.plot(x, y, color="0.8", linewidth=5, label="target")
    colours = {line.get_label(): line.get_color() for line in losses.lines}
    for name, result in results.items():
        best = result.best()
        label = f"{name} {best.lane_names()[0]}".strip()
        fits.plot(x, network(best.params, x), color=colours[label], label=label)
    fits.set(title="Each method's best fit", xlabel="x, scaled", ylabel="y, scaled")
    fits.locator_params(nbins=5)
    fits.legend()
    return figure


def main(argv: Sequence[str] | None = None) -> dict[str, nag_jax.Result]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-evals", type=int, default=50_000, help="for each run")
    parser.add_argument("--seed", type=int, default=0, help="of the initial weights")
    parser.add_argument("--out", default="quickstart.png", help="where the plot goes")
    options = parser.parse_args(argv)

    data, params = make_data(), make_params(options.seed)
    common = {"args": data, "max_evals": options.max_evals, "gtol": 1e-6}
    momenta = [0.0, 0.8, 0.85, 0.9, 0.95]
    results = {
        "NAG": nag_jax.minimize(loss, params, nag_jax.nag(0.1, 0.9), **common),
        "Adam": nag_jax.minimize(loss, params, optax.adam(0.01), **common),
        "mnaq": nag_jax.sweep(loss, params, momenta, nag_jax.mnaq, **common),
        "ssnaq": nag_jax.sweep(loss, params, momenta, nag_jax.ssnaq, **common),
    }
    for name, result in results.items():
        print(f"{name}\n{result}\n")
    plot(results, *data).savefig(options.out)
    print(f"Saved {options.out}")
    return results


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
