"""Spread work over devices, with JAX's own sharding."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxneuro.data.blocks import take_padded
from jaxneuro.data.trials import Trials
from jaxneuro.numerics.tracing import is_transformed, to_host

type Devices = Mesh | Sequence[Any]


def as_mesh(devices: Devices) -> Mesh | AbstractMesh:
    """All the devices along one axis or, inside `jax.set_mesh`, that mesh: JAX allows no other."""
    flat = np.ravel(devices.devices if isinstance(devices, Mesh) else np.array(devices, object))
    if not flat.size or not all(isinstance(device, jax.Device) for device in flat):
        raise TypeError(f"devices must be a mesh or such as jax.devices(), but is {devices!r}.")
    if (current := jax.sharding.get_abstract_mesh()).empty:
        return Mesh(flat, ("jaxneuro",))
    if current.size != flat.size:
        raise ValueError(
            f"There are {flat.size} devices to use, but jax.set_mesh has set {current.size}, and "
            "JAX runs on no others inside it. Give that mesh as devices."
        )
    return current if is_transformed() else jax.sharding.get_mesh()


def choosing_devices[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Let an eager call's `devices=` overrule any mesh that is set, and where its data lie."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if kwargs.get("devices") is None or is_transformed(args, kwargs):
            return function(*args, **kwargs)
        with jax.set_mesh(None):
            args, kwargs = _uncommitted((args, kwargs))
            return _uncommitted(function(*args, **kwargs))

    return call


def _uncommitted(tree: Any) -> Any:
    """The same arrays, free to move to whichever devices a program runs on."""

    def freed(leaf: Any) -> Any:
        if isinstance(leaf, Trials):
            return replace(jax.tree.map(freed, leaf), labels=leaf.labels)
        if not (isinstance(leaf, jax.Array) and leaf.committed):
            return leaf
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            bits = freed(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
        return jax.device_put(to_host(leaf))

    return jax.tree.map(freed, tree, is_leaf=lambda leaf: isinstance(leaf, Trials))


def shard(data: Trials, devices: Devices | None = None) -> Trials:
    """The same data with its trials divided among devices, for one large fit.

    Trials of length 0 are added until they divide evenly. Under `jax.distributed`, every process
    passes the whole data.

    Args:
        devices: A mesh or a list. By default, those of `jax.set_mesh`, or else all.
    """
    if is_transformed(data):
        raise TypeError("shard places arrays on devices. Call it outside jit, vmap or grad.")
    if devices is None:
        devices = jax.devices() if (current := jax.sharding.get_mesh()).empty else current
    mesh = as_mesh(devices)
    if extra := -len(data) % mesh.size:
        data = take_padded(data, np.arange(len(data)), len(data) + extra)

    def placed(leaf: Any, spec: PartitionSpec) -> jax.Array:
        host = to_host(leaf)
        return jax.make_array_from_callback(host.shape, NamedSharding(mesh, spec), host.__getitem__)

    by_trial = jax.tree.map(
        lambda leaf: placed(leaf, PartitionSpec(mesh.axis_names)), replace(data, mask=None)
    )
    mask = data.mask
    if mask is not None:
        mask = placed(mask, PartitionSpec(mesh.axis_names) if mask.ndim == 3 else PartitionSpec())
    return replace(by_trial, mask=mask, labels=data.labels)


def spans_processes(tree: Any) -> bool:
    """Whether other processes hold parts of these arrays. They may instead fit on their own."""
    leaves = jax.tree.leaves(tree) if jax.process_count() > 1 else []
    return any(isinstance(leaf, jax.Array) and not leaf.is_fully_addressable for leaf in leaves)


def of_each_process(number: float, tree: Any) -> np.ndarray:
    """The numbers of all processes that share these arrays. Each waits here for the others."""
    if not spans_processes(tree):
        return np.array([number])
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(np.float32(number))
