"""The tables and the figure of one `time_to_loss` suite."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from examples.benchmarks import measure
from examples.benchmarks.measure import Curve, SpeedUp
from examples.benchmarks.methods import NAMES, OURS, PEERS, VARIANTS
from examples.benchmarks.record import Record
from examples.benchmarks.tables import markdown_table

Records = dict[str, Record]

# A row's own cells, and the figures that end it and are averaged over problems.
_Row = tuple[list[str], list[SpeedUp]]


def _methods(records: Records) -> list[str]:
    return [name for name in NAMES if any(name in r.curves for r in records.values())]


def _group(record: Record) -> str:
    return "held out" if record.held_out else "tuning"


def _best_peer(record: Record) -> str:
    peers = record.peers()
    return min(peers, key=lambda name: measure.final_loss(peers[name]))


def _format(value: SpeedUp) -> str:
    return f"{'< ' if value.is_bound else ''}{value.factor:,.2f}"


def _speed_up_row(record: Record, method: str) -> _Row:
    def against(gradient_only: bool) -> list[SpeedUp]:
        peers = list(record.peers(gradient_only).values())
        return measure.speed_ups(record.curves[method], peers, record.budget)

    each = against(gradient_only=False)
    means = [measure.geometric_mean(s) for s in (each, against(gradient_only=True))]
    return [_format(value) for value in each], means


def _loss_ratio_row(record: Record, method: str) -> _Row:
    ours = measure.final_loss(record.curves[method])
    theirs = [
        min(map(measure.final_loss, record.peers(gradient_only).values()))
        for gradient_only in (False, True)
    ]
    ratios = [SpeedUp(loss / ours, is_bound=False) for loss in theirs]
    return [f"{theirs[0]:.2e}", f"{ours:.2e}"], ratios


def _comparison(
    records: Records,
    method: str,
    columns: list[str],
    row: Callable[[Record, str], _Row],
) -> str:
    rows, groups = [], {}
    for name, record in records.items():
        cells, figures = row(record, method)
        labels = [name, _group(record), f"{record.size:,}", _best_peer(record)]
        rows.append([*labels, *cells, *map(_format, figures)])
        groups.setdefault(_group(record), []).append(figures)
    groups["all"] = [figures for group in groups.values() for figures in group]
    header = [
        "Problem",
        "Set",
        "Parameters",
        "Best peer",
        *columns,
        "Gradient-only peers",
    ]
    for group, figures in groups.items():
        means = [_format(measure.geometric_mean(f)) for f in zip(*figures, strict=True)]
        rows.append(["**Geometric mean**", group, *[""] * (len(header) - 4), *means])
    return markdown_table(header, rows)


def _final_losses(records: Records) -> str:
    def cell(curves: list[Curve] | None) -> str:
        if curves is None:
            return "not run"
        finals = [curve.final for curve in curves]
        return (
            f"{measure.final_loss(curves):.2e} ({min(finals):.1e}, {max(finals):.1e})"
        )

    names = _methods(records)
    rows = [
        [problem, f"{record.budget:g}", *(cell(record.curves.get(n)) for n in names)]
        for problem, record in records.items()
    ]
    return markdown_table(["Problem", "Seconds", *names], rows)


def tables(records: Records, by_final_loss: bool) -> Iterator[str]:
    """Markdown blocks: each of our methods against the peers, then all final losses."""
    for method in _methods(records):
        compared = {
            name: record
            for name, record in records.items()
            if method in record.curves and record.peers(gradient_only=True)
        }
        if method in PEERS or not compared:
            continue
        if by_final_loss:
            yield f"## {method}: how many times lower the loss is at equal time"
            yield "Each method's best point is evaluated again in float64."
            columns = ["Its loss", "Our loss", "Ratio"]
            yield _comparison(compared, method, columns, _loss_ratio_row)
        else:
            yield f"## {method}: how many times sooner it reaches the peers' best loss"
            yield f'"<" marks a bound: a target not met in {measure.OVERTIME} budgets.'
            columns = [*(f"At {f:.0%}" for f in measure.FRACTIONS), "Speed-up"]
            yield _comparison(compared, method, columns, _speed_up_row)
    yield "## Loss at the budget: median (lowest, highest) over the starts"
    yield _final_losses(records)


def _style(method: str) -> dict:
    if method in PEERS:
        return {"color": PEERS[method].colour, "linewidth": 1.3}
    if method == OURS:
        return {"color": "black", "linewidth": 2.2, "zorder": 3}
    dashes = (1 + 2 * (list(VARIANTS).index(method) - 1), 1.5)
    return {"color": "black", "linewidth": 1.1, "dashes": dashes}


def plot(records: Records, title: str, path: Path) -> None:
    """One panel of median curves for each problem."""
    rows = math.ceil(len(records) / 5)
    columns = math.ceil(len(records) / rows)
    size = (max(3.2 * columns, 8), 3 * rows + 1)
    figure, lines = Figure(figsize=size, layout="constrained"), {}
    for index, (problem, record) in enumerate(records.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        seconds = np.linspace(0, record.budget, 400)
        for method, curves in record.curves.items():
            losses = measure.loss_at(curves, seconds)
            (lines[method],) = axes.semilogy(seconds, losses, **_style(method))
        axes.set_title(
            f"{problem}\n{record.size:,} parameters, {_group(record)}", size=10
        )
        axes.set(xlabel="Seconds", ylabel="Best loss (median)", xlim=(0, record.budget))
        axes.grid(alpha=0.25)
    names = _methods(records)
    handles = [lines[name] for name in names]
    figure.legend(handles, names, loc="outside lower center", ncols=max(columns, 4))
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
