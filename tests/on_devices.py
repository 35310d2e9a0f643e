"""Checks that need a process of their own. `test_devices.py` runs this file.

on_devices.py CHECK               on three simulated devices
on_devices.py CHECK PORT RANK     as one of two processes, with one device each

A check is a function below, with any argument after a colon. Commas join several.
"""

# ruff: noqa: E402

import itertools
import os
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax

if sys.argv[2:]:
    address = f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(address, 2, int(sys.argv[3]), coordinator_bind_address=address)
else:
    jax.config.update("jax_num_cpu_devices", 3)
jax.config.update("jax_disable_most_optimizations", True)

import numpy as np
from cases import CASES, assert_close, assert_same_fit, awkward

import jaxneuro as jn
from jaxneuro.fitting import interactive

BY_NAME = {case.name: case for case in CASES}
DEVICES = jax.devices()
warnings.simplefilter("error", jn.ConvergenceWarning)


def restarts():
    case = BY_NAME["mixture-em"]
    data = awkward(case).trials()
    alone = jn.fit_restarts(case.model, data, num_restarts=7, tol=1e-3)
    assert len(set(np.asarray(alone.trace[:, 0]))) > 3, "the restarts must differ"
    mesh = jax.make_mesh((len(DEVICES),), ("mine",))
    spread = jn.fit_restarts(case.model, data, num_restarts=7, tol=1e-3, devices=mesh, batch_size=2)
    assert_close(spread, alone, rtol=1e-4)


def gradient():
    case = BY_NAME["mixture-em"]
    data = awkward(case).trials()

    def rate(concentration, devices):
        fits = jn.fit_restarts(case.build(concentration), data, num_restarts=5, devices=devices)
        return jn.best(fits).params.rates[0, 0]

    slopes = [jax.value_and_grad(rate)(2.0, devices) for devices in (DEVICES, None)]
    assert abs(slopes[0][1]) > 1e-3
    assert_close(*slopes, rtol=1e-3)


def population():
    case = BY_NAME["lfads"].briefly
    data = awkward(case).trials()
    spread, alone = (
        jn.fit_population(case.model, data, size=5, num_rounds=2, devices=devices)
        for devices in (DEVICES, None)
    )
    assert (np.asarray(alone.parents[1]) != np.arange(5)).any()
    assert_close(spread, alone, rtol=1e-3, atol=1e-4)


def trials(name):
    case = BY_NAME[name].briefly
    data = awkward(case).trials()[:-1] if len(DEVICES) == 2 else awkward(case).trials()
    sharded = jn.shard(data)
    assert len(sharded) > len(data)
    assert sharded.counts.addressable_shards[0].data.shape[0] == len(sharded) // len(DEVICES)
    assert_same_fit(jn.fit(case.model, sharded), jn.fit(case.model, data))


def batches(name):
    """As on an accelerator. Without inputs, several models have leaves that are empty."""
    case = BY_NAME[name].briefly
    whole = awkward(case).trials()
    for data in [whole.with_inputs(None)] + [whole] * case.model.takes_inputs:
        singly = jn.fit_restarts(case.model, data, num_restarts=5, batch_size=1)
        spread = jn.fit_restarts(case.model, data, num_restarts=5, batch_size=2, devices=DEVICES)
        # A network's four steps may not improve on its start, and then it stalls in both.
        assert_close(spread.status, singly.status)
        assert singly.converged.sum() >= (1 if case.name == "lfads" else 5)
        for lane in np.flatnonzero(singly.converged):
            assert_same_fit(*jax.tree.map(lambda leaf, lane=lane: leaf[lane], (spread, singly)))
        if hasattr(case.model.solver, "search_ranges"):
            options = {"size": 4, "num_rounds": 2}
            batched = jn.fit_population(case.model, data, batch_size=2, devices=DEVICES, **options)
            assert_close(batched, jn.fit_population(case.model, data, **options), 1e-3, 1e-4)


def meshes():
    case = BY_NAME["hmm"]
    model, recording = case.model, awkward(case)
    expected = jn.best(jn.fit_restarts(model, recording.trials(), num_restarts=3))
    score = jn.co_smoothing(model, expected.params, recording.trials(), [1])

    def best(data, devices):
        return jn.best(jn.fit_restarts(model, data, num_restarts=3, devices=devices))

    for placed in (jax.device_put(recording.trials(), DEVICES[1]), jn.shard(recording.trials())):
        assert_same_fit(best(placed, DEVICES[1:]), expected)
    for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
        with jax.set_mesh(mesh := jax.make_mesh((len(DEVICES),), ("mine",), (kind,))):
            data = recording.trials()
            sharded = jn.shard(data)
            fits = [best(data, mesh), best(sharded, DEVICES[:2]), jn.fit(model, sharded)]
            fits.append(jax.jit(best, static_argnums=1)(data, mesh))
            scores = [jn.co_smoothing(model, fit.params, sharded, [1]) for fit in fits]
        for fit in fits:
            assert_same_fit(fit, expected)
        assert_close(scores, [score] * len(fits), rtol=1e-3)


def scores():
    case = BY_NAME["hmm"]
    data = awkward(case).trials()[:-1]
    sharded, params = jn.shard(data), case.truth()
    for score in (
        lambda data: jn.co_smoothing(case.model, params, data, [1, 4]),
        lambda data: jn.bits_per_spike(case.model.predict(params, data), data),
        lambda data: jn.split(data.select_units([0, 2]), test_fraction=0.2)[1].counts[:7],
    ):
        assert_close(score(sharded), score(data), rtol=1e-4)


def checkpoints():
    case, rank = BY_NAME["hmm"], jax.process_index()
    data, folder = awkward(case).trials()[:-1], Path(os.environ["CHECKPOINTS"])
    if rank:  # Its clock races, so that it would want to write after every chunk.
        ticks = itertools.count(step=100.0)
        interactive.time = SimpleNamespace(perf_counter=lambda: next(ticks))
    sharded, path = jn.shard(data), folder / "shared"
    with warnings.catch_warnings(action="ignore"):
        jn.fit(case.model, sharded, max_steps=4, checkpoint=path)
    assert jn.load(path)[1].num_steps == 4
    assert_same_fit(jn.fit(case.model, sharded, checkpoint=path), jn.fit(case.model, data))
    # A fit that only one process makes waits for no other, and keeps its own file.
    if rank:
        own = jn.fit(case.model, data, checkpoint=folder / "own")
        assert jn.load(folder / "own")[1].objective == own.objective


for check in sys.argv[1].split(","):
    name, *arguments = check.split(":")
    globals()[name](*arguments)
