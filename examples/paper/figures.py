"""The error curves and the fitted curves."""

import jax.numpy as jnp
from matplotlib.figure import Figure

from examples.paper import network
from examples.paper.methods import FAMILIES
from examples.paper.problems import Problem
from examples.paper.summaries import median_curve, median_run
from examples.paper.training import Runs

_FITTED = {"Adam": ":", "mNAQ μ=0.85": "--", "ssnaq": "-"}


def error_curves(problem: Problem, runs: Runs) -> Figure:
    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(f"{problem.title}\nLowest error so far, median over starts")
    axes = figure.subplots(2, 2, sharex=True, sharey=True)
    for ax, (family, names) in zip(axes.flat, FAMILIES.items(), strict=True):
        for name in names:
            # The dot marks the end, and shows a method that failed at once.
            ax.loglog(*median_curve(runs[name]), "o-", markevery=[-1], label=name)
        ax.set(title=family, xlabel="Evaluations", ylabel="Training error E")
        ax.label_outer()
        ax.grid(alpha=0.3)
        ax.legend()
    return figure


def fitted_curves(problem: Problem, runs: Runs) -> Figure:
    rows, columns = len(problem.y_labels), len(problem.views)
    figure = Figure(figsize=(10, 2 + 2.5 * rows), layout="constrained")
    figure.suptitle(f"{problem.title}\nEach method's run of median training error")
    axes = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    for column, (title, view) in zip(axes.T, problem.views.items(), strict=True):
        x, inputs = view.inputs[-1], problem.scaled(view).inputs
        column[0].set_title(title)
        for ax, truth, label in zip(
            column, view.targets, problem.y_labels, strict=True
        ):
            ax.plot(x, truth, color="0.8", linewidth=4, label="True")
            ax.set(xlabel=problem.x_label, ylabel=label)
            ax.label_outer()
        for name, style in _FITTED.items():
            weights = jnp.array(median_run(runs[name]).weights)
            fits = problem.target_scale.undo(network.predict(weights, inputs, rows))
            for ax, fit in zip(column, fits, strict=True):
                ax.plot(x, fit, style, linewidth=1.3, label=name)
    figure.legend(handles=list(axes[0, 0].lines), loc="outside lower center", ncols=4)
    return figure
