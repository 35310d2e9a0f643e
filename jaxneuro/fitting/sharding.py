"""Spread work over devices, with JAX's own sharding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxneuro.data.blocks import take_padded
from jaxneuro.data.trials import Trials

type Devices = Mesh | Sequence[Any]
AXIS = "jaxneuro"


def as_mesh(devices: Devices) -> Mesh:
    """All the devices along one axis."""
    flat = np.ravel(devices.devices if isinstance(devices, Mesh) else np.array(devices, object))
    if not flat.size or not all(isinstance(device, jax.Device) for device in flat):
        raise TypeError(f"devices must be a mesh or such as jax.devices(), but is {devices!r}.")
    return Mesh(flat, (AXIS,))


def shard(data: Trials, devices: Devices | None = None) -> Trials:
    """The same data with its trials divided among devices, for one large fit.

    Trials of length 0 are added until they divide evenly. Under `jax.distributed`, every process
    passes the whole data.

    Args:
        devices: A mesh or a list. By default, all.
    """
    mesh = as_mesh(jax.devices() if devices is None else devices)
    if extra := -len(data) % mesh.size:
        data = take_padded(data, np.arange(len(data)), len(data) + extra)

    def placed(leaf: Any, spec: PartitionSpec) -> jax.Array:
        host = np.asarray(leaf)
        return jax.make_array_from_callback(host.shape, NamedSharding(mesh, spec), host.__getitem__)

    by_trial = jax.tree.map(
        lambda leaf: placed(leaf, PartitionSpec(AXIS)), replace(data, mask=None)
    )
    mask = data.mask
    if mask is not None:
        mask = placed(mask, PartitionSpec(AXIS) if mask.ndim == 3 else PartitionSpec())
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
