"""A GLM's settings, and the regression that they make of some data."""

import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.data.checks import MAX_SIDE, check_size, positions_of, refuse_entries
from jaxneuro.data.trials import Trials
from jaxneuro.features.bases import Basis
from jaxneuro.features.terms import ON_GRID, lags_within
from jaxneuro.models.glm.params import GLMParams
from jaxneuro.models.glm.placement import Group, Priors, as_priors, place, with_rows
from jaxneuro.models.glm.priors import WeakRidge
from jaxneuro.models.glm.sizes import bounds_of_inputs, sizes_of_filters, sizes_of_inputs
from jaxneuro.models.protocol import Model
from jaxneuro.numerics.tracing import as_float, is_traced, to_host
from jaxneuro.regression.design import ChunkedDesign
from jaxneuro.regression.families import FAMILIES, LINKS, Family
from jaxneuro.regression.history import History
from jaxneuro.regression.objective import Regression, mean_counts
from jaxneuro.regression.suppression import Refractory

type Filters = Basis | Float[Array, "lag function"] | None


def _as_filters(filters: Any) -> Filters:
    if filters is None or isinstance(filters, Basis):
        return filters
    if isinstance(filters, numbers.Integral):
        check_size("The number of lags", filters, at_most=MAX_SIDE)
        return as_float(np.eye(int(filters)))
    if np.ndim(filters) != 2 or np.size(filters) == 0:
        raise ValueError(
            "history and coupling each take a basis over seconds, a whole number of lags, or a "
            f"(lag, function) array, but one is {filters!r}."
        )
    return as_float(filters)


def spike_lags(basis: Basis, bin_width: float) -> Int[np.ndarray, " lag"]:
    """Those of `jn.Filter` that lie in the past."""
    low, high = basis.bounds
    if high / bin_width + ON_GRID < 1:
        raise ValueError(f"{basis} ends within one bin of {bin_width} s. Lengthen it.")
    lags_within((0, high), bin_width)  # The filter holds every lag, so all count towards its limit.
    return lags_within((max(low, bin_width), high), bin_width)


def _as_groups(groups: Any) -> tuple[tuple[str, int], ...] | None:
    return (
        None if groups is None else tuple(groups.items() if isinstance(groups, Mapping) else groups)
    )


def _as_sources(sources: Any) -> tuple | None:
    return None if sources is None else tuple(np.ravel(sources).tolist())


class GLMStructure(Model):
    """See `GLM`."""

    prior: Priors = eqx.field(converter=as_priors, default_factory=lambda: [WeakRidge()])
    link: str = eqx.field(static=True, default="exp", kw_only=True)
    family: str = eqx.field(static=True, default="poisson", kw_only=True)
    groups: tuple[tuple[str, int], ...] | None = eqx.field(
        static=True, converter=_as_groups, default=None, kw_only=True
    )
    history: Filters = eqx.field(converter=_as_filters, default=None, kw_only=True)
    coupling: Filters = eqx.field(converter=_as_filters, default=None, kw_only=True)
    sources: tuple | None = eqx.field(
        static=True, converter=_as_sources, default=None, kw_only=True
    )

    _RESERVED: ClassVar = ("", "coupling", "history")

    def __check_init__(self) -> None:
        for name, choices in (("link", LINKS), ("family", FAMILIES)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        for name, size in self.groups or ():
            check_size(f"groups[{name!r}]", size)
            if name in self._RESERVED:
                raise ValueError(f"groups has the reserved name {name!r}. Choose another.")
        if self.sources is not None and self.coupling is None:
            raise ValueError("sources has no effect without coupling=, such as coupling=1.")

    @property
    def has_history(self) -> bool:
        return self.history is not None or self.coupling is not None

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        groups = self.feature_groups(data)
        with_rows(self.prior, groups)
        check_size("The number of features", groups[-1].stop if groups else 0, 0, MAX_SIDE)
        if self.family == "bernoulli" and not is_traced(data.counts):
            mend = "The bernoulli family needs 0 or 1. Use shorter bins, or clip the counts."
            counts = to_host(data.counts)
            refuse_entries("counts", counts, counts > 1, mend)
        if params is None:
            return
        shape = (groups[-1].stop if groups else 0, data.num_neurons)
        if params.weights.shape != shape:
            sizes = {group.name: group.stop - group.start for group in groups}
            raise ValueError(
                f"params.weights has shape {params.weights.shape}, but this model and data need "
                f"{shape}, for features {sizes}. Give data the inputs of the fit, with with_inputs."
            )

    def check_params(self, params: Any) -> None:
        super().check_params(params)
        needs = {"dispersion": self.family == "negative_binomial", "mean_counts": self.has_history}
        for name, needed in needs.items():
            if (getattr(params, name) is not None) != needed:
                raise ValueError(
                    f"This model {'needs' if needed else 'has no use for'} params.{name}."
                )
        own, coupled = self.bases(params.bin_width)
        least = sum(size for _, size in self.groups or ()) + (0 if own is None else own.shape[1])
        if coupled is not None:
            least += coupled.shape[1] * len(self.source_positions(params.num_neurons))
        rows = params.weights.shape[-2]
        if rows < least or (rows > least and self.groups is not None):
            raise ValueError(
                f"params.weights has {rows} rows, but the groups and filters make {least}. "
                "Give each model its own fit."
            )

    def feature_groups(self, data: Trials) -> tuple[Group, ...]:
        """The name and rows of each group of `params.weights`."""
        num_inputs = 0 if data.inputs is None else data.inputs.shape[-1]
        sizes = [("inputs", num_inputs)] if self.groups is None else self.groups
        if (named := sum(size for _, size in sizes)) != num_inputs:
            raise ValueError(f"groups names {named} columns, but data.inputs has {num_inputs}.")
        blocks = [(name, size, 1) for name, size in sizes if size]
        own, coupled = self.bases(data.bin_width)
        if coupled is not None:
            blocks.append(
                ("coupling", coupled.shape[1], len(self.source_positions(data.num_neurons)))
            )
        if own is not None:
            blocks.append(("history", own.shape[1], 1))
        groups, start = [], 0
        for name, size, count in blocks:
            groups.append(Group(name, start, start + size * count, size))
            start += size * count
        return tuple(groups)

    def bases(self, bin_width: float) -> list[Any]:
        """The `(lag, function)` matrices of own history and of coupling. Row 0 is one bin back."""

        def at_lags(filters: Filters) -> Any:
            if not isinstance(filters, Basis):
                return filters
            lags = spike_lags(filters, bin_width)
            return np.pad(filters(bin_width * lags), ((lags[0] - 1, 0), (0, 0)))

        return [at_lags(self.history), at_lags(self.coupling)]

    def source_positions(self, num_neurons: int) -> np.ndarray:
        return positions_of(
            "sources", slice(None) if self.sources is None else self.sources, num_neurons
        )

    def feature_sizes(self, data: Trials) -> Float[Array, "feature #neuron"] | None:
        """What a `WeakRidge` measures the weights by, if there is one."""
        if not self._weakly_held(data).any():
            return None
        own, coupled = self.bases(data.bin_width)
        rows = [] if data.inputs is None else [sizes_of_inputs(data)[:, None]]
        means = mean_counts(*_totals(data), data.bin_width)
        if coupled is not None:
            of_sources = sizes_of_filters(coupled, means[self.source_positions(len(means))])
            rows.append(of_sources.T.reshape(-1, 1))
        if own is not None:
            rows = [jnp.broadcast_to(each, (len(each), len(means))) for each in rows]
            rows.append(sizes_of_filters(own, means))
        return jnp.vstack(rows)

    def input_bounds(self, data: Trials) -> Float[Array, "2 input"] | None:
        held = self._weakly_held(data)[: 0 if data.inputs is None else data.inputs.shape[-1]]
        if not held.any():
            return None
        # Finite, so that a fit's parameters are, yet beyond any input.
        beyond = np.finfo(np.float32).max * np.array([[-0.5], [0.5]])
        return jnp.where(held[None], bounds_of_inputs(data), beyond)

    def _weakly_held(self, data: Trials) -> Bool[np.ndarray, " feature"]:
        groups = self.feature_groups(data)
        held = np.zeros(groups[-1].stop if groups else 0, bool)
        for prior, rows in with_rows(self.prior, groups):
            held[slice(*rows)] |= isinstance(prior, WeakRidge)
        return held

    def regression(
        self, data: Trials, params: GLMParams | None = None, sizes: Array | None = None
    ) -> Regression:
        """The numerical problem. Unknown counts stand at the means of `params`, or of `data`.

        `sizes` spares working out `feature_sizes` again.
        """

        def rows(values: Array) -> Array:
            return values.reshape(data.num_trials * data.num_bins, values.shape[-1])

        (entries, observed), (spikes, exposed) = data.exposure_factors(), _totals(data)
        inputs = jnp.zeros((*data.shape[:2], 0)) if data.inputs is None else data.inputs
        if params is not None and params.input_bounds is not None:
            low, high = params.input_bounds[:, None, None]
            inputs = jnp.where(inputs < low, low, jnp.where(inputs > high, high, inputs))
        history, free = None, None
        if self.has_history:
            own, coupled = (None if b is None else as_float(b) for b in self.bases(data.bin_width))
            sources = jnp.asarray(self.source_positions(data.num_neurons))
            means = (
                mean_counts(spikes, exposed, data.bin_width)
                if params is None
                else params.mean_counts
            )
            history = History(own, coupled, sources, as_float(means), data.num_bins)
            if own is not None and coupled is not None:  # Own history replaces self-coupling.
                others = (
                    jnp.arange(data.num_neurons)[:, None] != sources.repeat(coupled.shape[1])[None]
                )
                free = jnp.pad(
                    others, ((0, 0), (inputs.shape[-1], own.shape[1])), constant_values=True
                )

        refractory = Refractory.of(history) if self.link == "exp" else None
        arrays = rows(inputs), rows(data.counts), rows(entries), observed
        design = ChunkedDesign(*arrays, history, refractory)
        family = Family(self.family, self.link, data.bin_width)
        sizes = self.feature_sizes(data) if sizes is None else sizes
        prior = place(self.prior, self.feature_groups(data), data.num_neurons, sizes)
        num_coefficients = design.num_features + 1 + family.has_dispersion
        sparsity = None if prior is None else prior.sparsity(num_coefficients)
        return Regression(design, family, spikes, exposed, prior, sparsity, free)


def _totals(data: Trials) -> tuple[Float[Array, " neuron"], Float[Array, " neuron"]]:
    """Each neuron's spikes and exposure."""
    entries, observed = data.exposure_factors()
    return data.counts.sum((0, 1)), entries.sum((0, 1)) * observed
