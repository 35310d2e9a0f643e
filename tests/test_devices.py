"""Several devices and several processes give what one device gives."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import awkward, each_case

import jaxneuro as jn
from jaxneuro.fitting.lanes import Layout

COMMAND = [sys.executable, str(Path(__file__).with_name("on_devices.py"))]


def run(*commands):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*COMMAND, *command], **options) for command in commands]
    try:
        for process in processes:
            output = process.communicate(timeout=900)[0]
            assert process.returncode == 0, output[-3000:]
    finally:
        for process in processes:
            with process:
                process.kill()


@pytest.mark.slow
def test_restarts_on_simulated_devices():
    run(["restarts"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "checks",
    [
        "gradient,population,trials:lfads",
        "trials:gamma-poisson,trials:hmm,trials:glm",
        "trials:gpfa,trials:plds",
        "meshes",
    ],
)
def test_gradients_populations_and_trials_on_simulated_devices(checks):
    run([checks])


@pytest.mark.slow
@each_case()
def test_batches_on_simulated_devices_with_and_without_inputs(case):
    run([f"batches:{case.name}"])


@pytest.mark.slow
def test_two_processes_over_loopback(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKPOINTS", str(tmp_path))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    run(*(["restarts,trials:hmm,scores,population,checkpoints", port, rank] for rank in "01"))


@pytest.mark.parametrize(("num_lanes", "batch_size"), [(1, 4), (7, 2), (64, 64), (65, 64)])
def test_batches_cover_every_lane_and_keep_to_their_size(num_lanes, batch_size):
    batches = Layout(batch_size, None).batches(num_lanes)
    np.testing.assert_array_equal(batches.ravel()[:num_lanes], np.arange(num_lanes))
    assert batches.shape[-1] <= batch_size and batches.size < num_lanes + len(batches)


def test_devices_must_be_devices():
    with pytest.raises(TypeError, match=r"such as jax.devices\(\)"):
        jn.fit_restarts(jn.GammaPoisson(), jn.trials([1, 2]), num_restarts=2, devices=2)


@pytest.mark.slow
@each_case()
def test_the_fit_and_its_gradient_lower_for_tpu(case, monkeypatch):
    data = awkward(case).trials()[:3]  # A shape of its own, so that nothing traced is reused.
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")

    def objective(value, data):
        return jn.fit(case.briefly.build(value), data, unroll=case.brief is not None).objective

    export = jax.export.export(jax.jit(jax.value_and_grad(objective)), platforms=["tpu"])
    program = export(case.default, data).mlir_module()
    assert "callback" not in program and "lapack" not in program and "f64" not in program
    if case.name != "lfads":
        products = re.findall(r"stablehlo\.(?:dot|convolution).*", program)
        assert [line for line in products if line.count("HIGHEST") != 2] == []
