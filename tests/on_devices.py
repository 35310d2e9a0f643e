"""Checks that need a process of their own. `test_devices.py` runs this file.

on_devices.py CHECK               on three simulated devices
on_devices.py CHECK PORT RANK     as one of two processes, with one device each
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
    trials(check) if check in BY_NAME else globals()[check]()
