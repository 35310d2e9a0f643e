"""Many fits of one problem, laid out over batches and devices."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from jaxneuro.data.checks import check_size
from jaxneuro.fitting.loop import Problem
from jaxneuro.fitting.sharding import Devices, as_mesh
from jaxneuro.models.protocol import Model


class Layout(NamedTuple):
    """Each device runs up to `batch_size` lanes side by side, and further ones after them."""

    batch_size: int
    mesh: Mesh | AbstractMesh | None

    @property
    def num_devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def batches(self, num_lanes: int) -> np.ndarray:
        """Lanes by batch, device and place. Equal batches share a compilation, so a few repeat."""
        each = math.ceil(num_lanes / self.num_devices)
        num_batches = math.ceil(each / self.batch_size)
        shape = num_batches, self.num_devices, math.ceil(each / num_batches)
        return np.resize(np.arange(num_lanes), shape)


def layout_of(problem: Problem, batch_size: int | None, devices: Devices | None) -> Layout:
    """On a CPU a batch gains nothing and waits for its slowest lane, so lanes run one by one."""
    mesh = None if devices is None else as_mesh(devices)
    device = mesh.local_devices[0] if isinstance(mesh, Mesh) else jax.local_devices()[0]
    if batch_size is None and device.platform == "cpu":
        batch_size = 1
    elif batch_size is None:
        budget = (device.memory_stats() or {}).get("bytes_limit", 2**32) // 2
        batch_size = max(1, budget // problem.model.restart_bytes(problem.data))
    check_size("batch_size", batch_size)
    return Layout(batch_size, mesh)


class Lanes(eqx.Module):
    """A problem, and the hyperparameters in which its lanes differ. No layout means one fit."""

    problem: Problem
    layout: Layout | None = eqx.field(static=True, default=None)
    settings: dict[str, Float[Array, " lane"]] = eqx.field(default_factory=dict)

    def map(self, function: Callable[[Problem, Any], PyTree], values: PyTree) -> PyTree:
        """`function(problem, value)` in each lane. Every device gets the whole result."""
        if self.layout is None:
            return function(self.problem, values)

        arrays, rest = eqx.partition(self.problem, eqx.is_array)

        def of_lane(arrays: Problem, lane: tuple) -> PyTree:
            (settings, value), problem = lane, eqx.combine(arrays, rest)
            return function(replace(problem, model=with_settings(problem.model, settings)), value)

        return _mapped(of_lane, arrays, (self.settings, values), self.layout)


def with_settings(model: Model, settings: dict[str, Array]) -> Model:
    return eqx.tree_at(lambda m: [getattr(m, name) for name in settings], model, settings.values())


def _mapped(
    function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, values: PyTree, layout: Layout
) -> PyTree:
    """`shared` is an argument, since `shard_map` cannot close over arrays that lie on its mesh."""
    num_lanes = len(jax.tree.leaves(values)[0])
    batches = layout.batches(num_lanes)
    order, width = batches.ravel(), batches.shape[-1]

    def on_device(shared: PyTree, values: PyTree) -> PyTree:
        of_lane = functools.partial(function, shared)
        if width == 1:
            return jax.lax.map(of_lane, values)
        # Sizes are spelt out, since a leaf may be empty, as the inputs' weights often are.
        shape = len(batches), width
        values = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), values)
        results = jax.lax.map(jax.vmap(of_lane), values)
        return jax.tree.map(lambda leaf: leaf.reshape(math.prod(shape), *leaf.shape[2:]), results)

    if len(order) > num_lanes:
        values = jax.tree.map(lambda leaf: leaf[order], values)
    if layout.mesh is None:
        return jax.tree.map(lambda leaf: leaf[:num_lanes], on_device(shared, values))
    # Within a compiled function, the axes of a mesh that the user has set are automatic.
    mesh = layout.mesh if isinstance(layout.mesh, Mesh) else jax.sharding.get_abstract_mesh()
    split = PartitionSpec(mesh.axis_names)
    specs: dict[str, Any] = {"in_specs": (PartitionSpec(), split), "out_specs": split}
    results = jax.shard_map(on_device, mesh=mesh, check_vma=False, **specs)(shared, values)
    results = jax.tree.map(lambda leaf: leaf[:num_lanes], results)
    return jax.lax.with_sharding_constraint(results, NamedSharding(mesh, PartitionSpec()))
