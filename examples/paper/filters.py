"""Lossless circuit models of the paper's two filters.

The paper's simulator data are not public. These models are our own, so errors on them
cannot be compared with the paper's. Lengths are in mm and frequencies in GHz.
"""

import numpy as np
import skrf
from skrf.media import DefinedGammaZ0, MLine

_LIGHT_SPEED = 299.792458
_GUIDE_WIDTH = 7.112  # WR-28
_MM = 1e-3


def waveguide(distance: float, ghz: np.ndarray) -> np.ndarray:
    """(|S11|, |S21|) of a band-pass of three posts, `distance` + 1 mm apart."""
    beta = np.sqrt((2 * np.pi * ghz / _LIGHT_SPEED) ** 2 - (np.pi / _GUIDE_WIDTH) ** 2)
    guide = DefinedGammaZ0(_frequency(ghz), z0=1, gamma=1j * beta / _MM)
    line = guide.line(distance + 1.0, "mm")
    outer, inner = _post(0.8, ghz), _post(1.6, ghz)
    return _magnitudes([outer, line, inner, line, outer])


def microstrip(length: float, ghz: np.ndarray) -> np.ndarray:
    """(|S11|, |S21|) of a low-pass of three open stubs, each `length` long."""
    line = _strip(0.4, ghz).line(10, "mm")
    outer, inner = (
        _strip(width, ghz).shunt_delay_open(length, "mm") for width in (1.0, 2.0)
    )
    return _magnitudes([outer, line, inner, line, outer])


def _post(diameter: float, ghz: np.ndarray) -> skrf.Network:
    """Marcuvitz's T for a centred post: series -j xb, shunt j xa, series -j xb."""
    u = 2 * _GUIDE_WIDTH * ghz / _LIGHT_SPEED
    q, v = np.sqrt(u**2 - 1) / 2, (np.pi * diameter / _GUIDE_WIDTH) ** 2
    n = np.arange(3, 2002, 2)[:, None]
    modes = np.sum(1 / np.sqrt(n**2 - u**2) - 1 / n, axis=0)
    s = np.log(4 * _GUIDE_WIDTH / (np.pi * diameter)) - 2 + 2 * modes
    xb = q * v / (1 + 11 * v / 24)
    xa = xb / 2 + q / 2 * (s - (np.pi * diameter * ghz / (2 * _LIGHT_SPEED)) ** 2)
    impedance = 1j * np.array([[xa - xb, xa], [xa, xa - xb]]).transpose(2, 0, 1)
    return skrf.Network(
        frequency=_frequency(ghz), s=skrf.network.z2s(impedance, 1), z0=1
    )


def _strip(width: float, ghz: np.ndarray) -> MLine:
    return MLine(
        _frequency(ghz),
        z0_port=50,
        w=width * _MM,
        h=1 * _MM,
        t=None,
        ep_r=9.3,
        model="hammerstadjensen",
        disp="kirschningjansen",
        diel="frequencyinvariant",
        rho=0,
        tand=0,
        rough=0,
    )


def _frequency(ghz: np.ndarray) -> skrf.Frequency:
    return skrf.Frequency.from_f(ghz, unit="GHz")


def _magnitudes(sections: list[skrf.Network]) -> np.ndarray:
    return np.abs(skrf.network.cascade_list(sections).s[:, :, 0]).T
