"""`Trials`: binned activity, as every model takes it."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jaxneuro.data import operations
from jaxneuro.data.checks import positions_of
from jaxneuro.data.inputs import Origin, aligned_inputs
from jaxneuro.data.labels import Labels, Table
from jaxneuro.data.overlap import noting_overlap
from jaxneuro.data.packing import ExposurePattern
from jaxneuro.data.resampling import on_bins
from jaxneuro.data.signals import to_pynapple
from jaxneuro.numerics.tracing import (
    array_module,
    as_float,
    is_divided,
    is_traced,
    to_device,
    to_host,
)

_LEAVES = ("counts", "inputs", "mask", "ragged_lengths", "partial_exposure", "overlap_starts")
_STATIC = ("bin_width", "real_valued", "exposure_pattern", "input_origin", "standardized_inputs")


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, repr=False)
class Trials:
    """Binned counts, with what is known of how they were observed. Build one with `jn.trials`.

    A missing entry loses its likelihood term while time passes. Padding, the bins past a trial's
    length, does not exist at all. Both read as 0 in `counts` and as False in `observed`.

    `mask`, `ragged_lengths` and `partial_exposure` are the compact forms of `observed`, `lengths`
    and `exposure`. Each is None when it has nothing to say, so complete data pays nothing for it.
    `exposure_pattern` is "steady" if each neuron's exposure never changes, and "ends" if only the
    last bins of long trials are partial.
    `overlap_starts` places the trials in time if any of them overlap, for splits under `jit`.
    A column of `inputs` that float32 could not resolve, such as Unix times, is held as its
    difference from `input_origin`. `standardized_inputs` says that a design chose their scales.
    Labels are no part of the pytree: after a JAX transformation they read as None.
    """

    counts: Float[Array, "trial time neuron"]
    inputs: Float[Array, "trial time feature"] | None
    mask: Bool[Array, " neuron"] | Bool[Array, "trial time neuron"] | None
    ragged_lengths: Int[Array, " trial"] | None
    partial_exposure: Float[Array, "trial time #neuron"] | None
    bin_width: float
    real_valued: bool
    labels: Labels | None = None
    exposure_pattern: ExposurePattern = "any"
    overlap_starts: Int[Array, " trial"] | None = None
    input_origin: Origin = ()
    standardized_inputs: bool = False
    links: ClassVar[Any] = None  # Only the rows of `folding.py` have any.

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        return leaves, tuple(getattr(self, name) for name in _STATIC)

    @classmethod
    def tree_unflatten(cls, static: tuple, leaves: Any) -> "Trials":
        return cls(**dict(zip(_LEAVES + _STATIC, (*leaves, *static), strict=True)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.counts.shape

    @property
    def num_trials(self) -> int:
        return self.shape[-3]

    @property
    def num_bins(self) -> int:
        """The length of the time axis, padding included."""
        return self.shape[-2]

    @property
    def num_neurons(self) -> int:
        return self.shape[-1]

    @property
    def lengths(self) -> Int[Array, " trial"]:
        """The number of bins in each trial."""
        if self.ragged_lengths is None:
            return to_device(np.full(self.num_trials, self.num_bins), np.int32)
        return self.ragged_lengths

    @property
    def in_trial(self) -> Bool[Array, "trial time"]:
        """False at padding."""
        if self.ragged_lengths is None:
            # The barrier stops XLA from folding sums of this constant at compile time, slowly.
            return jnp.broadcast_to(jax.lax.optimization_barrier(jnp.array(True)), self.shape[:2])
        return jnp.arange(self.num_bins)[None] < self.ragged_lengths[:, None]

    @property
    def observed(self) -> Bool[Array, "trial time neuron"]:
        """False at missing entries and at padding."""
        observed = jnp.broadcast_to(self.in_trial[..., None], self.shape)
        if self.partial_exposure is not None:  # Traced zeros cannot be moved into the mask.
            observed &= self.partial_exposure != 0
        return observed if self.mask is None else observed & jnp.broadcast_to(self.mask, self.shape)

    @property
    def exposure(self) -> Float[Array, "trial time neuron"]:
        """The observed fraction of each bin: 0 at missing entries and at padding."""
        entries, neurons = self.exposure_factors()
        return entries * neurons[None, None]

    def exposure_factors(
        self,
    ) -> tuple[Float[Array, "trial time #neuron"], Float[Array, " neuron"]]:
        """Two arrays whose product is `exposure`. The first has one column where one will do."""
        dtype = self.counts.dtype
        entries = self.in_trial[..., None].astype(dtype)
        neurons = jnp.ones(self.num_neurons, dtype)
        if self.partial_exposure is not None:
            entries = entries * self.partial_exposure
        if self.mask is not None and self.mask.ndim == 1:
            neurons = self.mask.astype(dtype)
        elif self.mask is not None:
            entries = jnp.where(self.mask, entries, 0)
        return entries, neurons

    @property
    def num_observed(self) -> Float[Array, ""]:
        """The number of observed entries."""
        entries, neurons = self.exposure_factors()
        per_column = (entries > 0).sum((0, 1), dtype=neurons.dtype)
        return (per_column * neurons).sum()

    @property
    def unit_ids(self) -> Shaped[np.ndarray, " neuron"] | None:
        return None if self.labels is None else self.labels.unit_ids

    @property
    def unit_info(self) -> Table | None:
        return None if self.labels is None else self.labels.unit_info

    @property
    def trial_info(self) -> Table | None:
        return None if self.labels is None else self.labels.trial_info

    @property
    def times(self) -> Float[np.ndarray, "trial time"] | None:
        """The left edge of each bin: in seconds from the event after `align=`, or else as below."""
        if self.labels is None or not self.labels.aligned:
            return self.recording_times
        # Rounded, so that the event's bin is at exactly 0.
        return (self.labels.offsets[:, None] + self.bin_width * np.arange(self.num_bins)).round(
            12
        ) + 0.0

    @property
    def recording_times(self) -> Float[np.ndarray, "trial time"] | None:
        """The left edge of each bin, in seconds on the recording's clock."""
        if self.labels is None:
            return None
        return self.labels.start_times[:, None] + self.bin_width * np.arange(self.num_bins)

    def known_labels(self) -> Labels:
        if self.labels is None:
            raise ValueError(
                "These trials have lost their times and labels in a JAX transformation. "
                "Do this before it."
            )
        return self.labels

    def __len__(self) -> int:
        return self.num_trials

    def __getitem__(self, index: Any) -> "Trials":
        """Select trials by position, slice or boolean mask. The trial axis always stays."""
        if isinstance(index, tuple):
            raise IndexError("Indexing selects trials only. Use select_units for neurons.")
        traced = is_traced(index)
        rows = (jnp if traced else np).arange(self.num_trials)[index].reshape(-1)
        if rows.size == 0:
            raise ValueError("The index selects no trials.")
        per_entry = self.mask is not None and self.mask.ndim == 3
        taken = replace(
            self,
            counts=_take(self.counts, rows, 0),
            inputs=_take(self.inputs, rows, 0),
            mask=_take(self.mask, rows, 0) if per_entry else self.mask,
            ragged_lengths=_take(self.ragged_lengths, rows, 0),
            partial_exposure=_take(self.partial_exposure, rows, 0),
            overlap_starts=_take(self.overlap_starts, rows, 0),
            labels=None if traced or self.labels is None else self.labels.take_trials(rows),
        )
        return taken if traced or len(np.unique(rows)) == len(rows) else noting_overlap(taken)

    def select_units(self, units: Any) -> "Trials":
        """Keep these columns, given as positions, a slice or a boolean mask."""
        columns = positions_of("units", units, self.num_neurons)
        exposure = self.partial_exposure
        if exposure is not None and exposure.shape[-1] > 1:
            exposure = _take(exposure, columns, -1)
        return replace(
            self,
            counts=_take(self.counts, columns, -1),
            mask=_take(self.mask, columns, -1),
            partial_exposure=exposure,
            labels=None if self.labels is None else self.labels.take_units(columns),
        )

    def select_trials(self, **columns: Any) -> "Trials":
        """Keep trials by columns of `trial_info`. Each takes a value, a list, or a test.

        For example, `select_trials(side="left", contrast=[0.5, 1], delay=lambda d: d > 0.4)`.
        """
        return operations.select_trials(self, columns)

    def window(self, start: Any = None, stop: Any = None) -> "Trials":
        """The whole bins between two times: from the event, or else from each trial's start."""
        return operations.window(self, self.known_labels().offsets, start, stop)

    def between(self, start: Any = None, stop: Any = None) -> "Trials":
        """The whole bins between two times on the recording's clock, and the trials with any."""
        part = operations.window(self, self.known_labels().start_times, start, stop)
        return part[np.asarray(part.lengths) > 0]

    def rebin(self, bin_width: Any) -> "Trials":
        """Coarser bins, as binning would give. Counts add up; inputs and real values average."""
        return operations.rebin(self, bin_width)

    def hide(self, hidden: Any) -> "Trials":
        """Mark more entries as missing: `(trial, time)`, or what broadcasts against `counts`."""
        return operations.hide(self, hidden)

    def to_pynapple(self, values: Any = None) -> Any:
        """The counts, or any `(trial, time, ...)` result, as a series at the bins' centres.

        The trials are its time support. It is on the recording's clock, also after `align=`.
        """
        return to_pynapple(self, values)

    def hide_units(self, hidden: Bool[ArrayLike, " neuron"]) -> "Trials":
        """Mark whole neurons as missing and erase their counts. Every column keeps its place."""
        xp = jnp if is_divided(self.counts) else array_module(self.counts, self.mask, hidden)
        visible = ~xp.asarray(hidden, bool)
        mask = visible
        if self.mask is not None:
            mask = xp.asarray(self.mask) & xp.broadcast_to(visible, self.mask.shape)
        counts = xp.where(visible[None, None], self.counts, 0)
        return replace(self, counts=as_float(counts), mask=to_device(mask, bool))

    def with_inputs(self, inputs: Any) -> "Trials":
        """Replace the inputs: `(trial, time, feature)`, `(time, feature)`, or a list by trial.

        A series of pynapple, NWB or Neo is resampled onto the bins.
        """
        origin: Origin = ()
        if inputs is not None:
            inputs = on_bins(inputs, self)
            inputs, origin = aligned_inputs(inputs, self.shape, self.lengths, self.mask)
        return replace(self, inputs=inputs, input_origin=origin, standardized_inputs=False)

    def with_input_origin(self, origin: Origin) -> "Trials":
        """The same inputs, held as their differences from another origin, such as a fit's."""
        if origin == self.input_origin or self.inputs is None:
            return self
        shift = np.zeros((1, 1, self.inputs.shape[-1])) + (self.input_origin or 0) - (origin or 0)
        inputs = jnp.where(self.in_trial[..., None], self.inputs + as_float(shift), 0)
        return replace(self, inputs=inputs, input_origin=origin)

    def with_counts(self, counts: Shaped[ArrayLike, "trial time neuron"]) -> "Trials":
        """The same trials with other counts, unchecked. Missing entries stay missing."""
        return replace(self, counts=jnp.where(self.observed, as_float(counts), 0))

    def __repr__(self) -> str:
        if np.ndim(self.counts) != 3:
            return f"Trials(counts={type(self.counts).__name__}{np.shape(self.counts)})"
        parts = ["{} trials × {} bins × {} neurons".format(*self.shape)]
        parts.append(f"bin_width={self.bin_width:g}")
        if self.inputs is not None:
            parts.append(f"{self.inputs.shape[-1]} inputs")
        notes = {
            "ragged": self.ragged_lengths is not None,
            "masked": self.mask is not None,
            "partly exposed": self.partial_exposure is not None,
            "real-valued": self.real_valued,
        }
        return f"Trials({', '.join(parts + [note for note, holds in notes.items() if holds])})"


def _take(values: Any, positions: Any, axis: int) -> Any:
    if values is None:
        return None
    xp = array_module(values, positions)
    return jax.device_put(xp.take(values if xp is jnp else to_host(values), positions, axis))
