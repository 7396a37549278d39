import dataclasses

import jax
import numpy as np
import pytest
from matplotlib.image import imread

from examples.networks import apply_mlp, init_mlp
from examples.paper import claims, filters, network, problems, store, training
from examples.paper.__main__ import main
from examples.paper.methods import METHODS, MNAQ, NAQ, optimizer
from examples.paper.summaries import median_curve
from examples.paper.training import LIMIT, Job, Run
from nag_jax import Status, minimize


@pytest.mark.parametrize(
    ("model", "length", "ghz", "expected"),
    [
        (
            filters.waveguide,
            3.96,
            [36.0, 37.0, 38.0],
            [(0.899262, 0.437410), (0.256477, 0.966550), (0.595501, 0.803355)],
        ),
        (
            filters.microstrip,
            16,
            [0.5, 1.3, 3.0],
            [(0.357779, 0.933806), (0.147177, 0.989110), (0.563855, 0.825874)],
        ),
    ],
)
def test_filters_match_their_check_values(model, length, ghz, expected):
    np.testing.assert_allclose(model(length, np.array(ghz)).T, expected, atol=1e-6)


@pytest.mark.parametrize("number", [3, 4])
def test_filters_are_lossless_and_tested_on_new_geometries(number):
    problem = problems.load(number)
    for data in (problem.train, problem.test):
        np.testing.assert_allclose(np.sum(data.targets**2, axis=0), 1, atol=1e-7)
    assert not set(problem.train.inputs[0]) & set(problem.test.inputs[0])


@pytest.mark.parametrize(
    ("number", "sizes", "rows"),
    [
        (1, (1, 7, 1), (400, 10_000)),
        (2, (2, 45, 1), (1_680, 3_380)),
        (3, (2, 8, 2), (1_255, 1_004)),
        (4, (2, 45, 2), (1_105, 884)),
    ],
)
def test_problems_have_the_papers_sizes(number, sizes, rows):
    problem = problems.load(number)
    assert problem.sizes == sizes
    assert (problem.train.inputs.shape[1], problem.test.inputs.shape[1]) == rows
    inputs = problem.scaled(problem.train).inputs
    np.testing.assert_allclose([-inputs.min(1), inputs.max(1)], 1)


def test_the_flat_network_equals_a_plain_one():
    inputs, targets = np.random.default_rng(0).normal(size=(2, 2, 9))
    outputs = apply_mlp(init_mlp(3, (2, 8, 2), limit=0.5), inputs.T, jax.nn.sigmoid)
    expected = np.mean(0.5 * np.sum((targets.T - outputs) ** 2, axis=1))
    error = network.error(network.initial_weights(3, (2, 8, 2)), inputs, targets)
    np.testing.assert_allclose(error, expected, rtol=1e-12)


@pytest.mark.parametrize("method", ["Adam", "BFGS", "mNAQ μ=0.85"])
def test_the_iteration_limit_is_exact_and_resuming_changes_nothing(method):
    run = training.train(Job(1, method, start=0, max_iters=37))
    assert (run.iterations, run.ending) == (37, LIMIT)
    assert run.curve_evals[-1] == run.evaluations

    problem = problems.load(1)
    unbroken = minimize(
        network.error,
        network.initial_weights(0, problem.sizes),
        optimizer(method),
        args=tuple(problem.scaled(problem.train)),
        max_evals=run.evaluations,
        gtol=1e-6,
    )
    assert unbroken.n_iters == 37
    np.testing.assert_allclose(run.weights, unbroken.params, rtol=1e-9)


@pytest.mark.slow
def test_the_command_keeps_finished_runs_across_an_interruption(tmp_path, monkeypatch):
    flags = "--problems 1 --starts 1 --max-iters 20 --jobs 1 --out"
    argv = [*flags.split(), str(tmp_path)]
    used = []

    def interrupt_adam(fun, params, method, **options):
        result = minimize(fun, params, method, **options)
        if method is optimizer("Adam") and options["max_evals"] == 20:
            return dataclasses.replace(result, status=Status.INTERRUPTED)
        return result

    def record(fun, params, method, **options):
        used.extend(name for name in METHODS if optimizer(name) is method)
        return minimize(fun, params, method, **options)

    monkeypatch.setattr(training, "minimize", interrupt_adam)
    with pytest.raises(SystemExit, match="130"):
        main(argv)
    monkeypatch.setattr(training, "minimize", record)
    main(argv)

    names = list(METHODS)
    assert set(used) == set(names[names.index("Adam") :])
    table = (tmp_path / "problem1.md").read_text(encoding="utf-8")
    for name in names:
        run = store.load(tmp_path, Job(1, name, 0, 20))
        assert f"| {name} | {run.train_error:.2e} |" in table
    assert "not reproduced" in (tmp_path / "claims.md").read_text(encoding="utf-8")
    for figure in ("errors", "fit"):
        assert imread(tmp_path / f"problem1_{figure}.png").std() > 0


def test_runs_with_different_settings_are_stored_apart(tmp_path):
    jobs = [Job(1, name, 0, 10) for name in METHODS]
    jobs += [Job(2, "Adam", 0, 10), Job(1, "Adam", 1, 10), Job(1, "Adam", 0, 11)]
    assert len({store.path(tmp_path, job) for job in jobs}) == len(jobs)


def made_up(error=1.0, iterations=1000, ending="CONVERGED"):
    curve = [1, iterations], [100.0, error]
    return [Run(error, error, iterations, iterations, iterations, ending, [], *curve)]


@pytest.mark.parametrize(
    ("number", "best", "others"),
    [(1, 0.85, 20), (2, 0.85, 20), (3, 0.85, 1), (4, 0.8, 2)],
)
def test_claims_hold_for_runs_like_the_papers(number, best, others):
    runs = {name: made_up(others) for name in METHODS}
    runs |= {name: made_up(10, 5, "LINE_SEARCH_FAILED") for name in ("BFGS", *NAQ)}
    runs |= {name: made_up(1, 100) for name in MNAQ}
    runs[f"mNAQ μ={best}"] = made_up(0.9, 100)
    runs["mNAQ μ=0.95"], runs["mBFGS"] = made_up(1, 60), made_up(1, 1000)
    assert claims.claims_table(number, runs).count("| reproduced |") == len(
        claims.CLAIMS[number]
    )


@pytest.mark.parametrize("number", claims.CLAIMS)
def test_no_claim_holds_when_mnaq_is_the_worst(number):
    runs = {name: made_up(5, 2000) if name in MNAQ else made_up() for name in METHODS}
    assert "| reproduced |" not in claims.claims_table(number, runs)


def test_a_finished_run_keeps_its_error_in_the_median_curve():
    evals, errors = median_curve(made_up(1, 10) + made_up(2, 100) + made_up(3, 1000))
    assert set(errors[evals < 100]) == {100}
    assert set(errors[(evals >= 100) & (evals < 1000)]) == {2}
