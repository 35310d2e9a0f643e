import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The workers fill the cores, and BLAS threads that wait for a busy core are very slow.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax

pytest.register_assert_rewrite("cases")

jax.config.update("jax_numpy_rank_promotion", "raise")


def compile_cheaply():
    """The tests spend their time compiling programs that then run for milliseconds."""
    jax.config.update("jax_disable_most_optimizations", True)
    if "XLA_FLAGS" in os.environ:
        return
    # XLA aborts on a flag that it does not know, so another process tries it first.
    flags = {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"}
    trial = [sys.executable, "-c", "import jax; jax.numpy.ones(2).sum()"]
    if subprocess.run(trial, env=os.environ | flags, capture_output=True).returncode == 0:
        os.environ.update(flags)


compile_cheaply()


def pytest_collection_modifyitems(items):
    """Compiling the gradient of a whole GLM, GPFA, PLDS or LFADS fit takes up to a minute."""
    for item in items:
        case = getattr(item, "callspec", None) and item.callspec.params.get("case")
        if (
            case
            and case.name in ("glm", "gpfa", "plds", "lfads")
            and "differentiated" in inspect.getsource(item.function)
        ):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def room_for_programs():
    """An eager fit does this itself, but many tests compile only under `jit`."""
    from jaxneuro.numerics.programs import Programs

    Programs.release_if_crowded()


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
