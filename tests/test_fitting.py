"""The driver, on a user's own model that defines only `init` and `step`."""

import ast
import gc
import graphlib
import itertools
import pickle
import subprocess
import sys
from collections import Counter
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from scipy.special import lambertw

import jaxneuro as jn
from jaxneuro.fitting import interactive
from jaxneuro.numerics import programs

pytestmark = pytest.mark.xdist_group("fitting")

DATA = jn.trials([2, 4, 3])
KEY = jax.random.key(0)


def number(default):
    return eqx.field(converter=lambda value: jnp.asarray(value, float), default=default)


class Climber(jn.Model):
    """Gradient ascent from (−2, 0) on mean(counts) x − exp(x) − penalty x² / 2.

    Below `floor` and above `ceiling`, values and gradients are NaN.
    """

    penalty: jax.Array = number(1.0)
    step_size: jax.Array = number(0.1)
    floor: jax.Array = number(-10.0)
    ceiling: jax.Array = number(10.0)
    reports_gain: bool = eqx.field(static=True, default=True)

    def init(self, data, *, key):
        return jn.State(jax.random.uniform(key, (), jnp.float32, -2, 0).astype(float))

    def step(self, state, data):
        x, mean = state.params, data.counts.mean()
        penalty = self.penalty * (1 + 0 * jnp.sqrt((x - self.floor) * (self.ceiling - x)))
        objective = mean * x - jnp.exp(x) - penalty * x**2 / 2
        slope = mean - jnp.exp(x) - penalty * x
        gain = self.step_size * slope**2 if self.reports_gain else None
        return jn.State(x + self.step_size * slope), jn.Info(objective, gain)


def optimum(penalty=1.0):
    return 3 / penalty - lambertw(np.exp(3 / penalty) / penalty).real


def optimum_slope(penalty=1.0):
    return -optimum(penalty) / (np.exp(optimum(penalty)) + penalty)


def objective_at(x):
    return 3 * float(x) - np.exp(float(x)) - float(x) ** 2 / 2


def lane(fits, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], fits)


@pytest.fixture
def press_ctrl_c(monkeypatch):
    """Interrupt one call of a function of the eager loop, counting from 0."""

    def press(name, call):
        original, calls = getattr(interactive, name), itertools.count()

        def interrupted(*args):
            if next(calls) == call:
                raise KeyboardInterrupt
            return original(*args)

        monkeypatch.setattr(interactive, name, interrupted)

    return press


with_and_without_gain = pytest.mark.parametrize("reports_gain", [True, False])
both_gradients = pytest.mark.parametrize("unroll", [False, True], ids=["implicit", "unrolled"])


@with_and_without_gain
@pytest.mark.parametrize("step_size", [0.1, 0.005])
@pytest.mark.parametrize("tol", [1e-3, 1e-6])
def test_tol_bounds_the_remaining_gain(reports_gain, step_size, tol):
    fit = jn.fit(Climber(step_size=step_size, reports_gain=reports_gain), DATA, tol=tol)
    assert fit.converged and "CONVERGED" in repr(fit)
    assert tol / 1000 < (objective_at(optimum()) - objective_at(fit.params)) / 3 <= tol


@with_and_without_gain
def test_a_tol_of_zero_means_to_rounding(reports_gain):
    fit = jn.fit(Climber(reports_gain=reports_gain), DATA, tol=0)
    assert fit.params == pytest.approx(optimum(), abs=1e-6)


@pytest.mark.parametrize("max_steps", [0, 3])
def test_an_unconverged_fit_warns_and_its_trace_follows_the_steps(max_steps):
    with pytest.warns(jn.ConvergenceWarning, match="max_steps") as caught:
        fit = jn.fit(Climber(), DATA, max_steps=max_steps)
    assert caught[0].filename == __file__
    assert (fit.status, fit.num_steps) == (jn.Status.MAX_STEPS, max_steps)
    path = [float(Climber().init(DATA, key=KEY).params)]
    for _ in range(max_steps):
        path.append(path[-1] + 0.1 * (3 - np.exp(path[-1]) - path[-1]))
    assert_close(fit.params, path[-1], atol=1e-6)
    assert_close(fit.trace, np.array([objective_at(x) for x in path]), atol=1e-5)


@with_and_without_gain
def test_an_oscillation_is_not_convergence(reports_gain):
    with pytest.warns(jn.ConvergenceWarning, match="stopped rising"):
        fit = jn.fit(Climber(step_size=0.7, reports_gain=reports_gain), DATA)
    assert fit.status == jn.Status.STALLED


def test_a_failed_fit_raises_with_its_last_good_state():
    with pytest.raises(jn.FitError, match="NaN or infinite") as caught:
        jn.fit(Climber(ceiling=0.5), DATA)
    fit = pickle.loads(pickle.dumps(caught.value)).fit  # As from a worker process.
    assert fit.status == jn.Status.NON_FINITE and fit.failed
    assert 0.35 < fit.params < 0.5
    assert fit.objective == fit.trace[-1] == pytest.approx(objective_at(fit.params), abs=1e-6)


def test_a_bad_start_is_told_apart():
    with pytest.raises(jn.FitError, match="from the start") as caught:
        jn.fit(Climber(floor=0.0), DATA)
    assert caught.value.fit.status == jn.Status.INVALID_START


def test_nothing_raises_under_jit_even_with_no_traced_argument():
    assert jax.jit(lambda: jn.fit(Climber(ceiling=0.5), DATA))().status == jn.Status.NON_FINITE


def test_one_bad_lane_affects_no_other():
    def fit(counts, ceiling):
        return jn.fit(Climber(ceiling=ceiling), jn.trials(counts))

    counts = np.array([[2, 4, 3], [2, 4, 3], [2, np.nan, 3]])
    fits = jax.vmap(fit)(counts, np.array([10, 0.5, 10]))
    assert [jn.Status(int(status)).name for status in fits.status] == [
        "CONVERGED",
        "NON_FINITE",
        "INVALID_START",
    ]
    assert_close(lane(fits, 0), jn.fit(Climber(), DATA), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": Climber}, TypeError, "model must be a model"),
        ({"data": np.ones(3)}, TypeError, r"jn\.trials"),
        ({"data": jn.trials([np.nan, np.nan])}, ValueError, "no observed entry"),
        ({"max_steps": -1}, ValueError, "max_steps must be"),
        ({"max_steps": 2.5}, ValueError, "max_steps must be"),
        ({"tol": np.nan}, ValueError, "tol must be finite"),
        ({"tol": np.ones(2)}, ValueError, "tol must be one number"),
        ({"key": 0}, TypeError, "key must be one key"),
        ({"key": jnp.array(0)}, TypeError, "key must be one key"),
        ({"key": jax.random.split(KEY)}, TypeError, "key must be one key"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jn.fit(**{"model": Climber(), "data": DATA, **options})


def test_keys_may_be_typed_raw_or_left_out():
    fit = jn.fit(Climber(), DATA)
    assert_close(jn.fit(Climber(), DATA, key=KEY), fit)
    assert_close(jn.fit(Climber(), DATA, key=jax.random.PRNGKey(0)), fit)
    assert jn.fit(Climber(), DATA, key=jax.random.key(1)).trace[0] != fit.trace[0]


def test_a_warm_start_continues_from_a_fit_or_from_parameters(compilations):
    rough, whole = jn.fit(Climber(), DATA, tol=1e-2), jn.fit(Climber(), DATA)
    continued = jn.fit(Climber(), DATA, init=rough)
    assert continued.trace[0] == rough.objective
    assert rough.num_steps + continued.num_steps == whole.num_steps
    assert continued.params == whole.params
    compilations.clear()
    for params in (rough.params, float(rough.params)):
        assert_close(jn.fit(Climber(), DATA, init=params), continued)
    assert not compilations


@pytest.mark.slow
def test_a_thousand_fits_compile_once_and_keep_no_arrays(compilations):
    def fit_each(seeds):
        for seed in seeds:
            jn.fit(Climber(penalty=1 + seed / 1000), DATA, key=jax.random.key(seed))
        gc.collect()
        return len(jax.live_arrays())

    jax.jit(lambda: 0)()
    assert compilations, "the listener hears nothing"
    num_arrays = fit_each([0])
    compilations.clear()
    assert fit_each(range(1000)) <= num_arrays
    assert not compilations


@pytest.mark.skipif(not programs._MAPS.exists(), reason="only Linux limits mappings")
def test_a_new_kind_of_fit_compiles_each_of_its_programs_once(compilations):
    data = jn.trials(np.arange(173) % 7)
    jn.fit(jn.PoissonMixture(2), data)
    built = [details["fun_name"] for event, details in compilations if "backend_compile" in event]
    assert [sum(name in each for each in built) for name in ("_run_until", "_finish")] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("call", ["jn.fit", "jax.jit(jn.fit)"])
def test_fits_of_many_shapes_do_not_use_up_the_memory_mappings(tmp_path, call):
    script = """
import sys, pathlib, jax, numpy as np, jaxneuro as jn
from jaxneuro.numerics import programs

def after_fit(size):
    CALL(jn.PoissonMixture(2), jn.trials(np.arange(size) % 7))
    return len(programs._MAPS.read_text().splitlines())

first, second = after_fit(20), after_fit(21)
programs._LIMIT = pathlib.Path(sys.argv[1])
programs._LIMIT.write_text(str(int(0.9 * first / 0.6)))
assert max(map(after_fit, range(22, 25))) < second
"""
    script = script.replace("CALL", call)
    subprocess.run([sys.executable, "-c", script, tmp_path / "limit"], check=True)


def test_ctrl_c_keeps_the_state_so_far(press_ctrl_c):
    whole = jn.fit(Climber(step_size=0.01), DATA)
    press_ctrl_c("_run_until", 2)
    with pytest.warns(jn.ConvergenceWarning, match="interrupted"):
        fit = jn.fit(Climber(step_size=0.01), DATA)
    assert fit.status == jn.Status.INTERRUPTED and 0 < fit.num_steps < whole.num_steps
    assert fit.objective == whole.trace[fit.num_steps]
    assert fit.objective == pytest.approx(objective_at(fit.params), abs=1e-6)


def test_ctrl_c_before_there_is_any_state_is_passed_on(press_ctrl_c):
    press_ctrl_c("_run_until", 0)
    with pytest.raises(KeyboardInterrupt):
        jn.fit(Climber(), DATA)


def test_ctrl_c_keeps_the_restarts_that_had_begun(press_ctrl_c):
    whole = jn.fit_restarts(Climber(), DATA, num_restarts=5, batch_size=1)
    press_ctrl_c("_begin", 2)
    with pytest.warns(jn.ConvergenceWarning, match="The 2 that had begun"):
        fits = jn.fit_restarts(Climber(), DATA, num_restarts=5, batch_size=1)
    assert_close(fits.params, whole.params[:2])
    assert fits.status[-1] == jn.Status.INTERRUPTED


def test_the_progress_bar_shows_when_asked_for_and_not_in_a_log(capsys):
    quiet = jn.fit(Climber(), DATA)
    assert capsys.readouterr() == ("", "")
    assert_close(jn.fit(Climber(), DATA, progress=True), quiet)
    bar = capsys.readouterr().err
    assert f"Climber: {quiet.num_steps} steps" in bar and f"{quiet.objective:.7g}" in bar


@pytest.fixture(scope="module")
def five_lanes():
    """Restarts of which some fail."""
    keys = jax.random.split(KEY, 5)
    return jax.vmap(lambda key: jn.fit(Climber(floor=-1.0), DATA, key=key))(keys)


@pytest.mark.parametrize(
    ("batch_size", "jit"), [(None, False), (2, False), (64, False), (1, True), (2, True)]
)
def test_restarts_equal_vmap_of_fit(five_lanes, batch_size, jit):
    def restarts(key):
        model = Climber(floor=-1.0)
        return jn.fit_restarts(model, DATA, key=key, num_restarts=5, batch_size=batch_size)

    fits = (jax.jit(restarts) if jit else restarts)(KEY)
    for actual, desired in zip(jax.tree.leaves(fits), jax.tree.leaves(five_lanes), strict=True):
        np.testing.assert_allclose(actual, desired, atol=2e-6)


def test_a_batch_of_restarts_says_what_it_is(five_lanes):
    num_converged = int(five_lanes.converged.sum())
    assert 0 < num_converged < 5
    assert f"{num_converged} of 5 converged" in repr(five_lanes)
    assert f"{num_converged} of 5 restarts: The fit converged." in five_lanes.message
    with pytest.raises(ValueError, match=r"init holds 5 restarts.*jn\.best"):
        jn.fit(Climber(), DATA, init=five_lanes)
    with pytest.raises(ValueError, match="one axis of restarts"):
        jn.best(jn.best(five_lanes))


@pytest.mark.parametrize(
    ("objectives", "statuses", "winner"),
    [
        ([np.nan, 9, 1, 2], "INVALID_START NON_FINITE CONVERGED CONVERGED", 3),
        ([1, 3, 2, 0], "CONVERGED MAX_STEPS CONVERGED STALLED", 1),
        ([1 + 1e-7, 1, 0, 0], "MAX_STEPS CONVERGED CONVERGED CONVERGED", 1),
        ([np.nan, 1, 2, np.nan], "INVALID_START NON_FINITE NON_FINITE INVALID_START", 2),
    ],
    ids=["never a failed lane", "the highest", "converged wins a tie", "the best of failures"],
)
def test_best(objectives, statuses, winner):
    objectives = np.array(objectives, np.float32)
    statuses = np.array([jn.Status[name] for name in statuses.split()])
    fit = jn.best(jn.Fit(np.arange(4), objectives, objectives[:, None], np.zeros(4), statuses))
    assert (fit.params, fit.status) == (winner, statuses[winner])


def test_restarts_that_all_fail_warn_and_give_a_failed_fit():
    with pytest.warns(jn.ConvergenceWarning, match="failed"):
        assert jn.best(jn.fit_restarts(Climber(ceiling=0.5), DATA, num_restarts=5)).failed


@both_gradients
def test_a_failed_restart_leaves_the_gradient_of_best_right(unroll):
    def solution(penalty):
        model = Climber(penalty, floor=-1.0)
        fits = jn.fit_restarts(model, DATA, num_restarts=5, batch_size=5, unroll=unroll)
        return jn.best(fits).params, fits.failed

    slope, failed = jax.jit(jax.grad(solution, has_aux=True))(1.0)
    assert failed.any()
    assert slope == pytest.approx(optimum_slope(), rel=3e-3)


@both_gradients
def test_gradients_under_vmap_are_right_or_nan(unroll):
    def solution(penalty, step_size):
        return jn.fit(Climber(penalty, step_size), DATA, max_steps=60, unroll=unroll).params

    slopes = jax.vmap(jax.grad(solution))(np.array([0.5, 2, 1]), np.array([0.1, 0.1, 0.001]))
    assert_close(slopes[:2], optimum_slope(np.array([0.5, 2])), rtol=3e-3)
    # The last lane is far from its fixed point, so only the steps taken have a derivative.
    assert np.isfinite(slopes[2]) == unroll


def test_only_unrolling_differentiates_the_trace():
    def early(penalty, unroll):
        return jn.fit(Climber(penalty), DATA, unroll=unroll).trace[0]

    start = Climber().init(DATA, key=KEY).params
    assert jax.grad(early)(1.0, True) == pytest.approx(-(start**2) / 2)
    assert np.isnan(jax.grad(early)(1.0, False))


@both_gradients
def test_second_derivatives(unroll, float64):
    def solution(penalty):
        return jn.fit(Climber(penalty), DATA, max_steps=99, unroll=unroll).params

    curvature = (optimum_slope(1 + 1e-5) - optimum_slope(1 - 1e-5)) / 2e-5
    assert jax.jit(jax.grad(jax.grad(solution)))(1.0) == pytest.approx(curvature, rel=1e-4)


# Each imports only from itself and from those before it.
LAYERS = [
    "numerics",
    "data",
    "spike_times",
    "features",
    "likelihoods",
    "solvers",
    "latents",
    "regression",
    "models",
    "io",
    "datasets",
    "fitting",
    "evaluation",
    "plot",
    "cli",
]
SOURCE = {
    ".".join(path.relative_to(Path(jn.__file__).parent).with_suffix("").parts): ast.parse(
        path.read_text("utf-8")
    )
    for path in Path(jn.__file__).parent.rglob("*.py")
}


def imports_of(module):
    """Ours, that run when it is imported."""
    nodes = [node for node in SOURCE[module].body if isinstance(node, ast.ImportFrom)]
    assert all(node.level == 0 for node in nodes), f"{module} has a relative import"
    names = {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}
    names = {name.removeprefix("jaxneuro.") for name in names if name.startswith("jaxneuro.")}
    return {name if name in SOURCE else name.rpartition(".")[0] for name in names}


def test_imports_run_one_way():
    graph = {module: imports_of(module) for module in SOURCE.keys() - {"__init__"}}
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a cycle.
    for module, imported in graph.items():
        own, *others = (LAYERS.index(name.split(".")[0]) for name in (module, *imported))
        assert max(others, default=0) <= own, module
    of_models = {
        name for m in graph if m.startswith("fitting") for name in graph[m] if "models" in name
    }
    assert of_models <= {"models.protocol", "models.ensemble"}


def test_a_class_name_means_one_thing():
    names = Counter(
        node.name.lstrip("_")
        for tree in SOURCE.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
