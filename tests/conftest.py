import os
import re
from pathlib import Path

import pytest

# The workers fill the cores, and BLAS threads that wait for a busy core are very slow.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax

pytest.register_assert_rewrite("cases")

jax.config.update("jax_numpy_rank_promotion", "raise")
# The tests spend their time compiling programs that then run for milliseconds.
jax.config.update("jax_disable_most_optimizations", True)


LARGE = ("glm", "gpfa", "plds", "lfads")
# Of the shared suites, `make test` gives the large models only these.
BASIC = ("scipy_log_densities", "recovered_from", "a_sample_keeps", "positive_even", "of_format_1")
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
# For a variant, these try the driver more than the blocks that make it one.
OF_THE_DRIVER = (
    "unrolled",
    "best_lane",
    "vmap_equals",
    "idle_masks",
    "clock_in_other",
    "far from zero",
    "does_not_trace",
)
# Each takes about a minute, and the same test runs on other arguments or models.
LONGEST = re.compile(
    r"(best_lane|with_and_without_inputs).*(gpfa|plds|lfads)|unrolled-gpfa"
    r"|(finite_differences|float32_agrees|full_precision).*(gpfa|plds|lfads)-"
)


def pytest_collection_modifyitems(items):
    """Sort the shared suites' tests by how much they compile."""
    for item in items:
        if not (case := getattr(item, "callspec", None) and item.callspec.params.get("case")):
            continue

        def among(names, test=item.name):
            return any(name in test for name in names)

        if case.variant:
            slow = "scipy_log_densities" not in item.name
        elif case.name in LARGE:
            slow = not among(BASIC)
        else:
            slow = among(RECOMPILING) and case.name not in ("gamma-poisson", "mixture-em")
        if slow:
            item.add_marker(pytest.mark.slow)
        if LONGEST.search(item.name) or (case.variant and among(OF_THE_DRIVER)):
            item.add_marker(pytest.mark.exhaustive)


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
