import numpy as np
import pytest
import skrf
from matplotlib.image import imread

from examples import digits, pinn, quickstart, s_parameters


@pytest.mark.slow
def test_quickstart_beats_the_first_order_methods(tmp_path, capsys):
    picture = tmp_path / "quickstart.png"
    results = quickstart.main(["--max-evals", "5000", "--out", str(picture)])
    best = {name: result.best().value for name, result in results.items()}
    assert max(best["mnaq"], best["ssnaq"]) < min(best["NAG"], best["Adam"])
    assert "mu=0.85" in capsys.readouterr().out
    assert imread(picture).std() > 0


def test_pinn_approaches_the_exact_solution():
    after_adam, *rounds = pinn.main(
        ["--width", "8", "--points", "600", "--rounds", "3", "--evals", "400"]
    )
    assert rounds[-1] < min(0.01, after_adam / 10)


def test_s_parameters_recovers_a_resonator_from_a_touchstone_file(tmp_path):
    resistance, inductance, capacitance, noise = 5.0, 40e-9, 0.1e-12, 1e-3
    hz = np.linspace(1e9, 4e9, 121)
    s = 2j * np.pi * hz
    series = resistance + s * inductance + 1 / (s * capacitance)
    through = 100 / (series + 100)  # Between two ports of 50 ohms.
    matrix = np.array([[1 - through, through], [through, 1 - through]]).T
    matrix += noise * np.random.default_rng(0).normal(size=matrix.shape)
    frequency = skrf.Frequency.from_f(hz, unit="Hz")
    skrf.Network(frequency=frequency, s=matrix).write_touchstone("rlc", tmp_path)

    fit = s_parameters.main([str(tmp_path / "rlc.s2p"), "--pairs", "1"])

    roots = np.roots([inductance, resistance + 100, 1 / capacitance]) / (2 * np.pi)
    np.testing.assert_allclose(fit.poles_hz, roots[roots.imag > 0], rtol=1e-3)
    assert fit.held_out_rms < 1.3 * noise


@pytest.mark.slow
def test_s_parameters_fits_the_measured_ring_slot():
    fit = s_parameters.main(["--max-evals", "500"])
    assert fit.held_out_rms < 0.1 * np.std(skrf.data.ring_slot_meas.s)


def test_digits_are_classified():
    assert digits.main(["--epochs", "8"]) > 0.93
