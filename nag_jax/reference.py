"""NAG and mNAQ in NumPy alone: short, literal, and independent of the JAX code."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


def _check_momentum(momentum: float) -> None:
    if not 0 <= momentum < 1:
        raise ValueError(f"momentum must be in [0, 1), got {momentum}; try 0.9.")


def nag_step(
    w: ArrayLike, v: ArrayLike, grad: ArrayLike, lr: float = 0.01, momentum: float = 0.9
) -> tuple[np.ndarray, np.ndarray]:
    """One NAG step, given the gradient at `w - momentum * v`, to the new (w, v)."""
    w, v, grad = (np.asarray(x) for x in (w, v, grad))
    _check_momentum(momentum)
    if not lr > 0:
        raise ValueError(f"lr must be positive, got {lr}; try 0.01.")
    if not w.shape == v.shape == grad.shape:
        raise ValueError(
            f"w, v and grad have shapes {w.shape}, {v.shape} and {grad.shape}; "
            "pass arrays of one shape."
        )
    new_v = momentum * v + lr * grad
    return w - new_v, new_v


class MnaqState(NamedTuple):
    """The iterate w, velocity v, inverse Hessian H and Lipschitz estimate L."""

    w: np.ndarray
    v: np.ndarray
    H: np.ndarray
    L: float


def mnaq_init(w: ArrayLike) -> MnaqState:
    """The state in which mNAQ starts from the vector `w`."""
    w = np.asarray(w, dtype=float)
    return MnaqState(w, np.zeros_like(w), np.eye(w.size), 100.0)


def mnaq_step(
    fun: Callable[[np.ndarray], float],
    grad_fun: Callable[[np.ndarray], np.ndarray],
    state: MnaqState,
    momentum: float,
) -> MnaqState:
    """One iteration of the published mNAQ, which `mnaq(restart=False)` follows."""
    _check_momentum(momentum)
    w, v, H, L = state
    norm = np.linalg.norm

    y = w + momentum * v
    g = grad_fun(y)
    d = -H @ g
    if fun(y + d) <= fun(y) + 1e-3 * (g @ d):
        alpha = 1.0
    else:
        delta = 1e-7 if norm(d) > 1000 else 1e-4
        alpha = -delta * (g @ d) / (L * (d @ d))
    p = alpha * d
    new_w = y + p

    q = grad_fun(new_w) - g
    grad_norm = norm(grad_fun(w))
    omega = 2 if grad_norm > 1e-2 else 100
    xi = omega * grad_norm + max(-(p @ q) / (p @ p), 0)
    q = q + xi * p

    V = np.eye(w.size) - np.outer(p, q) / (p @ q)
    new_H = V @ H @ V.T + np.outer(p, p) / (p @ q)
    return MnaqState(new_w, new_w - w, new_H, float(100 * norm(q) / norm(p)))
