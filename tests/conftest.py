import inspect
import os
from pathlib import Path

import pytest

# The workers fill the cores, and BLAS threads that wait for a busy core are very slow.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax

pytest.register_assert_rewrite("cases")

jax.config.update("jax_numpy_rank_promotion", "raise")
# The tests spend their time compiling programs that then run for milliseconds.
jax.config.update("jax_disable_most_optimizations", True)


# Each of these compiles a whole fit afresh, or its gradient.
RECOMPILING = (
    "gradients_match",
    "vmap_equals",
    "extreme_counts",
    "idle_masks",
    "leave_rates_unb",
    "float32_agrees",
    "summed_out",
    "units_and_origins",
    "inputs_are_used",
)
# For a variant, these too. They try the driver more than the blocks that make it one.
EXHAUSTIVE = (
    "unrolled",
    "best_lane",
    "vmap_equals",
    "idle_masks",
    "clock_in_other",
    "far from zero",
)
# Each takes a minute or more, and the same test runs on other arguments or models.
LONGEST = (
    "with_and_without_inputs[lfads]",
    "counts-unrolled-gpfa]",
    "exposure-unrolled-gpfa]",
    "inputs-unrolled-gpfa]",
)


def pytest_collection_modifyitems(items):
    """Of the shared suites, `make test` leaves out what compiles the most."""
    for item in items:
        if not (case := getattr(item, "callspec", None) and item.callspec.params.get("case")):
            continue
        recompiles = any(name in item.name for name in RECOMPILING)
        if case.name in ("glm", "gpfa", "plds", "lfads"):
            recompiles |= "differentiated" in inspect.getsource(item.function)
        if case.variant:
            recompiles = "scipy_log_densities" not in item.name
            # A count GPFA's finite differences take half a minute each, so one stands for all.
            repeats = case.name.startswith("gpfa") and "finite_differences[counts" not in item.name
            repeats &= "finite_differences" in item.name
            if repeats or any(name in item.name for name in EXHAUSTIVE):
                item.add_marker(pytest.mark.exhaustive)
        if any(name in item.name for name in LONGEST):
            item.add_marker(pytest.mark.exhaustive)
        if recompiles and case.name not in ("gamma-poisson", "mixture-em"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def room_for_programs():
    """A fit does this itself, but many tests compile with no fit."""
    from jaxneuro.numerics.programs import make_room

    make_room()


@pytest.fixture(scope="session")
def recordings():
    """The folder of real recordings."""
    folder = os.environ.get("JAXNEURO_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("JAXNEURO_DATA does not name a folder of real recordings")
    return Path(folder)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that grows whenever JAX traces, lowers or compiles a function."""
    events = []

    def listen(event, seconds, **details):
        if event.startswith("/jax/core/compile/"):
            events.append((event, details))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
