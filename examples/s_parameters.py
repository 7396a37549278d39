"""Fit a stable pole-residue model to measured S-parameters.

S(s) = constant + Σ r / (s − p) + conj(r) / (s − conj(p)), with poles shared by all
ports. Every fourth frequency is held out, to show whether the model fits noise.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import skrf
from jax import Array

import nag_jax


class Model(NamedTuple):
    """Frequencies are in units of the highest one measured."""

    resonance: Array
    log_damping: Array  # A logarithm keeps each pole in the left half-plane.
    residues: Array  # (real or imaginary, pole, entry of S)
    constant: Array

    @property
    def poles(self) -> Array:
        return -jnp.exp(self.log_damping) + 1j * self.resonance


class Fit(NamedTuple):
    poles_hz: np.ndarray
    train_rms: float
    held_out_rms: float


def initial_model(frequency: np.ndarray, pairs: int, entries: int) -> Model:
    """Poles spread evenly over the band, each as wide as its share of it."""
    width = np.ptp(frequency) / pairs
    return Model(
        resonance=frequency.min() + width * (jnp.arange(pairs) + 0.5),
        log_damping=jnp.log(width / 2 * jnp.ones(pairs)),
        residues=jnp.zeros((2, pairs, entries)),
        constant=jnp.zeros(entries),
    )


def response(model: Model, frequency: Array) -> Array:
    s, poles = 1j * frequency[:, None], model.poles
    residues = model.residues[0] + 1j * model.residues[1]
    mirrored = (1 / (s - poles.conj())) @ residues.conj()
    return model.constant + (1 / (s - poles)) @ residues + mirrored


def loss(model: Model, frequency: Array, measured: Array) -> Array:
    misfit = response(model, frequency) - measured
    return jnp.mean(misfit.real**2 + misfit.imag**2)


def main(argv: Sequence[str] | None = None) -> Fit:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("touchstone", nargs="?", type=Path, help="default: scikit-rf's ring slot")
    add("--pairs", type=int, default=2, help="conjugate pairs of poles")
    add("--max-evals", type=int, default=5_000)
    options = parser.parse_args(argv)
    if options.pairs < 1:
        parser.error(f"--pairs must be at least 1, got {options.pairs}")

    if options.touchstone is None:
        network = skrf.data.ring_slot_meas
    else:
        # Network(path) would first try to unpickle the file.
        network = skrf.Network()
        network.read_touchstone(str(options.touchstone))
    unit = network.f.max()
    frequency, measured = network.f / unit, network.s.reshape(len(network.f), -1)
    held_out = np.arange(len(frequency)) % 4 == 2

    result = nag_jax.minimize(
        loss,
        initial_model(frequency, options.pairs, measured.shape[1]),
        args=(frequency[~held_out], measured[~held_out]),
        max_evals=options.max_evals,
    )
    fit = Fit(
        np.asarray(result.params.poles) * unit,
        float(result.value) ** 0.5,
        float(loss(result.params, frequency[held_out], measured[held_out])) ** 0.5,
    )
    print(result)
    for pole in fit.poles_hz:
        hz, half_width = abs(pole.imag), -pole.real
        if network.f.min() <= hz <= network.f.max():
            print(f"Pole at {hz / 1e9:.5g} GHz, half-width {half_width / 1e9:.3g} GHz")
        else:
            print(f"Pole at {hz / 1e9:.3g} GHz: out of band, so only a background")
    print(f"RMS error {fit.train_rms:.2e} in training, {fit.held_out_rms:.2e} held out")
    return fit


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
