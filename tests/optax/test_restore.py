"""States saved by a release open, whole, and resume."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from numpy.testing import assert_allclose, assert_array_equal

from nag_jax import (
    _backend,
    diagnostics,
    eval_params,
    mnaq,
    nag,
    naq,
    restore,
    ssnaq,
)
from nag_jax._curvature import dense, kinds
from nag_jax._curvature.compressed import Compressed
from nag_jax._curvature.inverse import Inverse
from nag_jax._curvature.root import Root
from nag_jax._optax import states
from nag_jax._search.state import Phase
from tests.optax.saved import (
    FACTORIES,
    FOLDER,
    inverse_hessian,
    load,
    nested,
    problem,
    through_orbax,
)
from tests.problems import eager_steps, first_of, held_inverse_hessian, run_steps
from tests.test_docs import ROOT, blocks

every_fixture = pytest.mark.parametrize("name", FACTORIES)
RESUMED = load("resumed")[0]


@pytest.fixture
def retuned(monkeypatch):
    """For changing constants, which compiled code would remember."""
    jax.clear_caches()
    yield monkeypatch
    jax.clear_caches()


def opened(name, tx=None, start=None):
    saved, answer = load(name)
    start = jnp.zeros_like(answer) if start is None else start
    return restore(list(saved.values()), (start, (tx or FACTORIES[name]()).init(start)))


def assert_whole(name, params, state, same_curvature=True):
    saved, answer = load(name)
    assert_array_equal(params, saved["[0]"], strict=True)
    assert_allclose(eval_params(state, params), answer, rtol=1e-14)
    if name == "nag":
        chex.assert_trees_all_equal(jax.tree.leaves(state), list(saved.values())[1:])
        return
    search, size = states.unpack(jax.device_get(state.search)), answer.size
    w, line, guards, info = search.iterate, search.line, search.safeguards, search.info
    numbers = [
        w.loss,
        w.grad_norm,
        w.norm,
        w.rounding,
        line.loss,
        line.rise,
        line.slope,
    ]
    numbers += [line.length, line.step_size, line.limit, guards.discrepancy]
    numbers += [guards.predicted, guards.noise, guards.first_loss, guards.first_norm]
    assert_array_equal(numbers, saved["[1].search.numbers"][:15])
    assert guards.loss_changes == saved["[1].search.numbers"][-1]
    counters = [line.estimated, line.phase, guards.rejections, guards.mismatches]
    counters += [guards.mismatch, guards.unimproved, guards.failed_tests, info.n_iters]
    counters += [info.n_evals, info.n_restarts, info.status, info.adopted]
    counters += [info.monotone, info.left_at_iterate, info.fell_back]
    expected = saved["[1].search.counters"].copy()
    if expected[1] == Phase.PROBE:  # Format 1's probe is taken for a trial.
        expected[1] = Phase.TRIAL
    assert_array_equal(counters, expected)
    for i, vector in enumerate((w.params, line.origin, line.gradient, line.direction)):
        assert_array_equal(vector[:size], saved[f"[1].search.vectors[{i}]"][:size])
    for path, value in saved.items():
        if ".pace." in path:
            assert (
                search.memory[path.split(".")[-1].replace("streak", "in_a_row")]
                == value
            )
    assert state.count == saved["[1].count"]
    if same_curvature:
        H, tolerance = inverse_hessian(saved, size), np.finfo(answer.dtype).eps * 1e3
        assert_allclose(held_inverse_hessian(state, size), H, atol=tolerance * H.max())


def resume(tx, params, state):
    """The evaluations that reach the minimum, and the tenth point on the way."""
    loss, minimiser = problem(params.size)

    points, iterates = [], []
    for point, new in eager_steps(tx, loss, params, 400, state):
        points.append(point)
        iterates.append(eval_params(new, point))
        if len(points) >= 10 and np.abs(iterates[-1] - minimiser).max() < 1e-7:
            break
    errors = np.abs(np.asarray(iterates) - minimiser).max(axis=1)
    near = errors < (1e-6 if params.dtype == np.float64 else 1e-4)
    return np.argmax(near) + 1 if near.any() else np.inf, np.asarray(points)[9]


def assert_resumes_as_it_would_have(name, tx, params, state):
    evals, tenth = resume(tx, params, state)
    assert evals <= 1.1 * RESUMED[f"{name}/evals"] + 1
    if not name.startswith("ssnaq"):  # The published methods never change.
        # That run takes mNAQ's tiny explicit step, which makes 1e-6 of one rounding,
        # also in the release that saved it.
        tolerance = 1e-5 if name == "mnaq-padded" else 1e-9
        assert_allclose(tenth, RESUMED[f"{name}/tenth"], atol=tolerance)


@every_fixture
def test_a_list_of_leaves_opens_whole_and_resumes(name):
    params, state = opened(name)
    assert_whole(name, params, state)
    assert_resumes_as_it_would_have(name, FACTORIES[name](), params, state)


@every_fixture
@pytest.mark.parametrize("chained", [False, True], ids=["bare", "chain"])
def test_orbax_and_leaves_give_the_same_state(name, chained, tmp_path):
    saved, answer = load(name)
    tx, start = FACTORIES[name](), jnp.zeros_like(answer)
    (params, state), leaves = nested(saved), list(saved.values())
    if chained:
        tx = optax.chain(
            optax.trace(0.0),
            optax.clip(1e9),
            tx,
            optax.scale_by_schedule(lambda _: 1.0),
        )
        state = [{"trace": answer}, None, state, {"count": np.array(7, np.int32)}]
        leaves = [params, answer, *leaves[1:], state[3]["count"]]
    like = {"params": start, "state": tx.init(start)}
    run = restore(through_orbax({"params": params, "state": state}, tmp_path), like)
    chex.assert_trees_all_equal_shapes_and_dtypes(run, like)
    chex.assert_trees_all_equal(run, restore(leaves, like))
    assert_whole(name, run["params"], run["state"][2] if chained else run["state"])
    if chained:
        assert_array_equal(run["state"][0].trace, answer)
        assert run["state"][3].count == 7


@pytest.mark.parametrize("name", first_of(FACTORIES))
@pytest.mark.several_devices
def test_on_four_devices(name):
    size, dtype = (answer := load(name)[1]).size, answer.dtype
    mesh = Mesh(jax.devices("cpu")[:4], ("devices",), axis_types=(AxisType.Auto,))
    # Where four does not divide the parameters, only the state is split.
    split = NamedSharding(mesh, jax.P("devices"))
    whole = NamedSharding(mesh, jax.P()) if size % 4 else split
    start = jax.device_put(jnp.zeros(size, dtype), whole)
    tx = FACTORIES[name]()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nag_jax._optax.adapter.vector_sharding", lambda _: split)
        like = start, tx.init(start)
    params, state = restore(list(load(name)[0].values()), like)
    for new, old in zip(*map(jax.tree.leaves, ((params, state), like)), strict=True):
        assert new.sharding == old.sharding
    assert any(not x.is_fully_replicated for x in jax.tree.leaves(state))
    assert_whole(name, params, state)
    assert_resumes_as_it_would_have(name, tx, params, state)
    alone = jnp.zeros(size, dtype)
    assert_whole(name, *restore((params, state), (alone, tx.init(alone))))


@pytest.mark.parametrize("name", first_of(FACTORIES))
def test_into_another_padding_delay_and_order_of_scalars(name, retuned):
    retuned.setattr(_backend, "length_multiple", lambda size: 7)
    retuned.setattr(dense, "delay", lambda size: 3)
    for group, records in states.TABLE.items():
        turned = {record: names[::-1] for record, names in reversed(records.items())}
        retuned.setitem(states.TABLE, group, turned)
    params, state = opened(name)
    if name != "nag":
        assert state.search.vectors[0].size % 7 == 0
        if "limited" not in name:
            assert len(states.unpack(state.search).curvature.left) == 6
    # H₀ of limited memory counts the parameters, and so must be read without padding.
    assert_whole(name, params, state, same_curvature=name != "ssnaq-limited")
    assert_resumes_as_it_would_have(name, FACTORIES[name](), params, state)
    retuned.undo()
    jax.clear_caches()
    start = jnp.zeros_like(params)
    assert_whole(
        name, *restore((params, state), (start, FACTORIES[name]().init(start)))
    )


@pytest.mark.parametrize("name", [name for name in FACTORIES if name != "nag"])
@pytest.mark.parametrize("memory_size", ["dense", 2, 8])
def test_into_another_storage(name, memory_size):
    tx = FACTORIES[name](memory_size=memory_size)
    params, state = opened(name, tx)
    lossless = memory_size == "dense" or (memory_size == 8 and "limited" in name)
    assert_whole(name, params, state, same_curvature=lossless)
    assert diagnostics(state).memory_size == (
        None if memory_size == "dense" else memory_size
    )

    saved, size = load(name)[0], params.size
    H, gradient = (
        held_inverse_hessian(state, size),
        saved["[1].search.vectors[2]"][:size],
    )
    assert np.linalg.eigvalsh(H).min() > 0
    if "limited" not in name:  # The next direction is the one that dense storage had.
        direction = inverse_hessian(saved, size) @ gradient
        assert_allclose(H @ gradient, direction, atol=1e-5 * np.abs(direction).max())


@pytest.mark.parametrize(
    "name", first_of([name for name in FACTORIES if name != "nag"], 2)
)
def test_a_smaller_storage_still_reaches_the_minimum(name):
    tx = FACTORIES[name](memory_size=2)
    assert resume(tx, *opened(name, tx))[0] < np.inf


@pytest.mark.slow
def test_between_a_root_and_the_matrix_itself(retuned):
    retuned.setattr(kinds, "_LARGEST_FLOAT64_ROOT", 0)
    params, state = opened("ssnaq-delayed")
    assert isinstance(states.unpack(state.search).curvature, Inverse)
    assert_whole("ssnaq-delayed", params, state)
    retuned.undo()
    params, state = restore((params, state), (params, ssnaq().init(params)))
    assert isinstance(states.unpack(state.search).curvature, Root)
    assert_whole("ssnaq-delayed", params, state)
    assert_resumes_as_it_would_have("ssnaq-delayed", ssnaq(), params, state)


@pytest.mark.parametrize(
    ("size", "pairs"), [(4096, None), (4097, 64), (100_000, 41), (10**6, 10)]
)
def test_auto_holds_at_least_what_it_did_in_format_1(size, pairs):
    kind, now = kinds.choose("auto", size, np.dtype("float32"), True, 1)
    room = (now - 2) // 2 if kind is Compressed else now
    assert kind in (Root, Inverse) or room >= (pairs or np.inf)


WRAPPERS = {
    "bare": lambda tx: tx,
    "multi-steps": lambda tx: optax.MultiSteps(tx, 2, accumulator_dtype=jnp.float64),
    "if-finite": lambda tx: optax.apply_if_finite(tx, 3),
    "injected": lambda _: optax.inject_hyperparams(ssnaq)(0.5),
    "partition": lambda tx: optax.partition(
        {"x": tx, "y": nag(0.01), "z": optax.adam(0.1)}, {"a": "z", "b": "x", "c": "y"}
    ),
}


@pytest.mark.parametrize("wrapper", first_of(reversed(WRAPPERS), 2))
def test_todays_states_open_bit_for_bit_in_any_wrapper(wrapper, tmp_path):
    tx = WRAPPERS[wrapper](ssnaq())
    start = {"a": jnp.ones(2), "b": jnp.ones((2, 3)), "c": jnp.ones(())}

    def loss(params):
        return sum(jnp.sum(jnp.cosh(x)) for x in params.values())

    state = run_steps(tx, loss, start, 7)[1]
    for saved in (state, jax.tree.leaves(state), through_orbax(state, tmp_path)):
        for like in (tx.init(start), jax.eval_shape(tx.init, start)):
            chex.assert_trees_all_equal(restore(saved, like), state)


def test_a_flax_optimizers_state():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    old, new = (nnx.Optimizer(model, ssnaq(), wrt=nnx.Param) for _ in range(2))
    old.update(model, nnx.grad(lambda m: m.kernel[...].sum())(model), value=1.0)
    for saved in (old.opt_state, nnx.to_pure_dict(nnx.state(old))["opt_state"]):
        state = restore(saved, new.opt_state)
        assert jax.tree.structure(state) == jax.tree.structure(new.opt_state)
        chex.assert_trees_all_equal(*map(jax.tree.leaves, (state, old.opt_state)))


def test_a_link_with_no_state_may_be_added():
    params, state = opened("ssnaq-dense")
    like = optax.chain(optax.clip(1.0), ssnaq()).init(params)
    chex.assert_trees_all_equal(restore(state, like)[1], state)
    chex.assert_trees_all_equal(restore(((), state), ssnaq().init(params)), state)


def test_the_changelogs_way_to_open_a_pickle():
    namespace = {}
    exec(blocks(ROOT / "docs/changelog.md")[0], namespace)
    with (FOLDER / "chain.pickle").open("rb") as file:
        leaves = namespace["pickled_leaves"](file)
    like = jnp.zeros(4), optax.chain(optax.zero_nans(), ssnaq()).init(jnp.zeros(4))
    params, (_, state) = restore(leaves, like)
    assert_allclose(eval_params(state, params), load("ssnaq-dense")[1])


@pytest.mark.parametrize(
    "form", [lambda x: list(x.values()), nested], ids=["leaves", "orbax"]
)
@pytest.mark.parametrize(
    ("name", "tx", "start", "message"),
    [
        ("mnaq-dense", ssnaq(), np.zeros(4), "another optimizer, mnaq, but .* ssnaq"),
        ("ssnaq-limited", naq(), np.zeros(4), "another optimizer, ssnaq, but .* naq"),
        ("naq-dense", nag(), np.zeros(4), "another optimizer, naq, but .* nag"),
        ("nag", mnaq(), np.zeros(4), "a first-order one, but .* mnaq"),
        ("ssnaq-dense", ssnaq(), np.zeros(5), r"shape \(4,\) .* \(5,\).*sizes differ"),
        ("mnaq-padded", mnaq(), np.zeros(68), r"shape \(67,\) .* \(68,\)"),
        ("nag", nag(), np.zeros(3), "sizes differ"),
        ("ssnaq-float32", ssnaq(), np.zeros(4), "float32 array .* float64"),
        (
            "naq-dense",
            optax.chain(naq(), optax.trace(0.1)),
            np.zeros(4),
            "another optimizer",
        ),
    ],
)
def test_what_cannot_be_taken_is_refused_by_name(name, tx, start, message, form):
    saved = {path[3:]: x for path, x in load(name)[0].items() if path != "[0]"}
    with pytest.raises(ValueError, match=message):
        restore(form(saved), tx.init(start))


def test_a_state_says_its_format_and_a_newer_one_is_refused():
    state = ssnaq().init(jnp.zeros(4))
    text = np.asarray(state.header).tobytes()
    assert json.loads(text)["format"] == states.FORMAT
    newer = np.frombuffer(text.replace(b'"format":2', b'"format":9'), np.uint32)
    for saved in (state._replace(header=newer), [newer], {"header": newer, "else": 1}):
        with pytest.raises(ValueError, match=r"format 9.*upgrade nag_jax"):
            restore(saved, state)


def test_nag_at_the_iterate_is_not_nag_at_the_look_ahead():
    with pytest.raises(ValueError, match="params_at"):
        restore(nag().init(1.0), nag(params_at="iterate").init(1.0))
