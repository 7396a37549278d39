"""The checkpoints of released versions, in the forms that users hold them.

Never rewrite a file in `checkpoints/`. `resumed.npz` records how each run went on under
the release that saved it: the evaluations that it still needed, and its tenth point.
"""

import re
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from nag_jax import mnaq, nag, ssnaq
from tests.problems import QUASI_NEWTON, quadratic

FOLDER = Path(__file__).parents[1] / "checkpoints" / "format1"
FACTORIES = QUASI_NEWTON | {
    "nag": partial(nag, 0.05),
    "ssnaq-delayed": QUASI_NEWTON["ssnaq-dense"],
    "ssnaq-float32": ssnaq,
    "mnaq-padded": mnaq,
}


def problem(size):
    if size < 10:
        return quadratic(size, condition=10)
    minimiser, weights = np.cos(np.arange(size)), np.linspace(1, 10, size)
    return lambda x: jnp.sum(weights * (x - minimiser) ** 2), minimiser


def load(name):
    """The leaves by their paths, in their original order, and the iterate."""
    with np.load(FOLDER / f"{name}.npz") as file:
        saved = dict(file)
    return saved, saved.pop("answer", None)


def through_orbax(tree, folder):
    with ocp.StandardCheckpointer() as saver:
        saver.save(folder / "run", tree)
        saver.wait_until_finished()
        return saver.restore(folder / "run")


def nested(by_path):
    """The same arrays in dicts, as Orbax stores named tuples."""
    tree = {}
    for path, leaf in by_path.items():
        *parents, last = re.findall(r"\w+", path)
        node = tree
        for name in parents:
            node = node.setdefault(name, {})
        node[last] = leaf

    def with_lists(node):
        if not isinstance(node, dict):
            return node
        node = {name: with_lists(child) for name, child in node.items()}
        return list(node.values()) if "0" in node else node

    return with_lists(tree)


def inverse_hessian(saved, size):
    """H of a format 1 state, by the textbook recursion where it holds pairs."""
    part = {
        k.split(".")[-1]: np.float64(x) for k, x in saved.items() if "curvature" in k
    }
    count, left, right = int(part["slot"]), part["left"], part["right"]
    if part["diagonal"].ndim == 0:
        matrix = part["scale"] * (part["matrix"] + left[:count].T @ right[:count])
        matrix = matrix[:size, :size]
        return matrix @ matrix.T if len(part["image"]) == 2 else matrix
    rms, H = part["diagonal"], part["scale"] * np.eye(size)
    if rms.any():
        H = np.diag(20 / (rms.sum() * (rms + 1e-3 * rms.mean())))
    for row in np.arange(max(count - len(left), 0), count) % len(left):
        p, q = left[row], right[row]
        shear = np.eye(size) - np.outer(p, q)
        H = shear @ H @ shear.T + np.outer(p, p)
    return H
