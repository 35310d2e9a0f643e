"""A GLM's settings, and the regression that they make of some data."""

import numbers
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.data.checks import MAX_SIDE, check_size, positions_of
from jaxneuro.data.trials import Trials
from jaxneuro.features.bases import Basis
from jaxneuro.features.sizes import bounds_of_inputs, sizes_of_filters, sizes_of_inputs
from jaxneuro.features.terms import ON_GRID, lags_within
from jaxneuro.likelihoods import Family, Likelihood, likelihood_of
from jaxneuro.likelihoods.base import LINKS
from jaxneuro.likelihoods.gaussian import Units
from jaxneuro.models.checks import Axes, check_family
from jaxneuro.models.classical import DISPERSIONS, FAR_FROM_ZERO, ClassicalModel, dispersion_of
from jaxneuro.models.glm.params import GLMParams
from jaxneuro.models.glm.placement import Group, Priors, as_priors, place, with_rows
from jaxneuro.models.glm.priors import WeakRidge
from jaxneuro.numerics.tracing import as_float
from jaxneuro.regression.design import ChunkedDesign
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


class Totals(NamedTuple):
    """What a regression needs to know of all its data. See `Regression`.

    Attributes:
        scale: Each neuron's standard deviation, if its values are fitted in that unit.
        sizes: Of the features, for a `WeakRidge`.
    """

    spikes: Float[Array, " neuron"]
    exposed: Float[Array, " neuron"]
    mean_counts: Float[Array, " neuron"]
    scale: Float[Array, " neuron"] | None
    sizes: Float[Array, "feature #neuron"] | None


class GLMStructure(ClassicalModel):
    """See `GLM`."""

    prior: Priors = eqx.field(converter=as_priors, default_factory=lambda: [WeakRidge()])
    link: str = eqx.field(static=True, default="exp", kw_only=True)
    family: Family = eqx.field(static=True, default="poisson", kw_only=True)
    groups: tuple[tuple[str, int], ...] | None = eqx.field(
        static=True, converter=_as_groups, default=None, kw_only=True
    )
    history: Filters = eqx.field(converter=_as_filters, default=None, kw_only=True)
    coupling: Filters = eqx.field(converter=_as_filters, default=None, kw_only=True)
    sources: tuple | None = eqx.field(
        static=True, converter=_as_sources, default=None, kw_only=True
    )

    parameters: ClassVar = {"weights": Axes("weight neuron"), "bias": Axes("neuron")} | DISPERSIONS
    _RESERVED: ClassVar = ("", "coupling", "history")

    def __check_init__(self) -> None:
        if self.link not in LINKS:
            raise ValueError(f"link must be one of {LINKS}, not {self.link!r}.")
        if self.likelihood().real_valued and self.link != "exp":
            raise ValueError(
                "The mean of real values is the linear predictor itself. Leave out link."
            )
        for name, size in self.groups or ():
            check_size(f"groups[{name!r}]", size)
            if name in self._RESERVED:
                raise ValueError(f"groups has the reserved name {name!r}. Choose another.")
        if self.sources is not None and self.coupling is None:
            raise ValueError("sources has no effect without coupling=, such as coupling=1.")

    @property
    def has_history(self) -> bool:
        return self.history is not None or self.coupling is not None

    @property
    def accepts_real_values(self) -> bool:  # type: ignore[override]
        return self.likelihood().real_valued

    def likelihood(self, bin_width: float = 1.0) -> Likelihood:
        return likelihood_of(self.family, bin_width, self.link)

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        groups = self.feature_groups(data)
        with_rows(self.prior, groups)
        shape = (groups[-1].stop if groups else 0, data.num_neurons)
        check_size("The number of features", shape[0], 0, MAX_SIDE)
        check_family(self.likelihood(), data, params)
        if "bias" in self.frozen and data.input_origin:
            raise ValueError(FAR_FROM_ZERO)
        for owner, arrays in {
            "frozen": self.frozen,
            "params": vars(params) if params else {},
        }.items():
            if "weights" in arrays and arrays["weights"].shape != shape:
                sizes = {group.name: group.stop - group.start for group in groups}
                raise ValueError(
                    f"{owner}.weights has shape {arrays['weights'].shape}, but this model and data "
                    f"need {shape}, for features {sizes}. Give data the inputs of the fit, with "
                    "with_inputs."
                )

    def freeze(self, params: Any, *names: str) -> Self:
        """This model, with the named parameters held at their values in `params`."""
        if "bias" in names and params.input_origin:
            raise ValueError(FAR_FROM_ZERO)
        return super().freeze(params, *names)

    def check_params(self, params: Any) -> None:
        super().check_params(params)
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

    @property
    def _optional(self) -> dict[str, bool]:
        return dispersion_of(self.likelihood()) | {"mean_counts": self.has_history}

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

    def totals(self, data: Trials, *, in_own_units: bool = False) -> Totals:
        entries, observed = data.exposure_factors()
        spikes, exposed, scale = data.counts.sum((0, 1)), entries.sum((0, 1)) * observed, None
        if self.accepts_real_values:
            means, scale, varies = Units.of(data.counts, data.exposure)
            spikes = exposed * varies
            means, scale = (means, None) if in_own_units else (means / scale, scale)
        else:
            means = mean_counts(spikes, exposed, data.bin_width)
        return Totals(spikes, exposed, means, scale, self._feature_sizes(data, means))

    def _feature_sizes(self, data: Trials, means: Array) -> Float[Array, "feature #neuron"] | None:
        if not self._weakly_held(data).any():
            return None
        (own, coupled), of_counts = self.bases(data.bin_width), not self.accepts_real_values
        rows = [] if data.inputs is None else [sizes_of_inputs(data)[:, None]]
        variances = means if of_counts else jnp.ones_like(means)
        if coupled is not None:
            of_sources = sizes_of_filters(
                coupled, variances[self.source_positions(len(means))], of_counts
            )
            rows.append(of_sources.T.reshape(-1, 1))
        if own is not None:
            rows = [jnp.broadcast_to(each, (len(each), len(means))) for each in rows]
            rows.append(sizes_of_filters(own, variances, of_counts))
        return jnp.vstack(rows)

    def input_bounds(self, data: Trials) -> Float[Array, "2 input"] | None:
        held = self._weakly_held(data)[: 0 if data.inputs is None else data.inputs.shape[-1]]
        if not held.any() or "weights" in self.frozen:  # Those were not learned from these inputs.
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
        self, data: Trials, params: GLMParams | None = None, totals: Totals | None = None
    ) -> Regression:
        """The numerical problem. Unknown counts stand at the means of `params`, or of `data`."""

        def rows(values: Array) -> Array:
            return values.reshape(data.num_trials * data.num_bins, values.shape[-1])

        spikes, exposed, means, scale, sizes = totals or self.totals(data)
        gain = jnp.ones(data.num_neurons) if scale is None else 1 / scale
        inputs = jnp.zeros((*data.shape[:2], 0)) if data.inputs is None else data.inputs
        if params is not None and params.input_bounds is not None:
            low, high = params.input_bounds[:, None, None]
            inputs = jnp.where(inputs < low, low, jnp.where(inputs > high, high, inputs))
        history, likelihood = None, self.likelihood(data.bin_width)
        if self.has_history:
            own, coupled = (None if b is None else as_float(b) for b in self.bases(data.bin_width))
            sources = jnp.asarray(self.source_positions(data.num_neurons))
            unknown = (
                means if params is None or params.mean_counts is None else params.mean_counts * gain
            )
            first = jnp.zeros(len(data), int) if data.links is None else data.links.places
            places = (first[:, None] + jnp.arange(data.num_bins)[None]).ravel()
            history = History(own, coupled, sources, unknown, places, likelihood.real_valued)

        multiplies = self.link == "exp" and not likelihood.real_valued
        counts = data.counts if scale is None else data.counts * gain[None, None]
        (entries, observed), refractory = data.exposure_factors(), Refractory.of(history)
        arrays = rows(inputs), rows(counts), rows(entries), observed
        design = ChunkedDesign(*arrays, history, refractory if multiplies else None)
        units = None if scale is None else self._units(data, scale)
        of_weights = None if units is None else units[:, :-1]
        prior = place(self.prior, self.feature_groups(data), data.num_neurons, sizes, of_weights)
        num_coefficients = design.num_features + 1 + (likelihood.parameter is not None)
        sparsity = None if prior is None else prior.sparsity(num_coefficients)
        free = self._free(data, num_coefficients)
        return Regression(design, likelihood, spikes, exposed, means, prior, sparsity, free, units)

    def _feature_sources(self, data: Trials) -> Int[np.ndarray, "neuron feature"]:
        """Whose past each feature filters, or −1 for an input."""
        neurons, columns = np.arange(data.num_neurons)[:, None], [np.zeros((1, 0), int)]
        for name, start, stop, size in self.feature_groups(data):
            if name == "coupling":
                columns.append(self.source_positions(data.num_neurons).repeat(size)[None])
            else:
                columns.append(
                    (neurons if name == "history" else -np.ones((1, 1), int)).repeat(
                        stop - start, 1
                    )
                )
        return np.hstack([np.broadcast_to(c, (len(neurons), c.shape[1])) for c in columns])

    def _units(self, data: Trials, scale: Array) -> Float[Array, "neuron feature+1"]:
        sources = np.pad(self._feature_sources(data), ((0, 0), (0, 1)), constant_values=-1)
        return scale[:, None] / jnp.append(scale, 1)[sources]

    def _free(self, data: Trials, size: int) -> Bool[Array, "neuron coefficient"] | None:
        both = self.history is not None and self.coupling is not None
        if not (both or self.frozen):
            return None
        sources = self._feature_sources(data)
        free = np.ones((data.num_neurons, size), bool)
        if both:  # Own history replaces self-coupling.
            rows = slice(*self.feature_groups(data)[-2][1:3])
            free[:, rows] = sources[:, rows] != np.arange(data.num_neurons)[:, None]
        edge = sources.shape[1]
        for name in self.frozen:
            free[:, {"weights": slice(edge), "bias": edge}.get(name, -1)] = False
        return jnp.asarray(free)
