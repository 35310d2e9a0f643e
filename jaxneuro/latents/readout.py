"""From latents, and from what is known of each bin, to each neuron's linear predictor.

predictor[t] = loadings @ latents[t] + offset + known effects[t]
known effects[t] = covariate_weights @ (inputs[t] − input_mean) + time_locked_mean[t]
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxneuro.data.checks import positions_of
from jaxneuro.data.folding import Links
from jaxneuro.data.trials import Trials
from jaxneuro.features.sizes import sizes_of_inputs
from jaxneuro.numerics.densities import positive, safe_divide
from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.numerics.tracing import as_float, as_float_or_none

type Columns = bool | tuple
type Inputs = Float[Array, "trial time feature"]
type Weights = Float[Array, "neuron regressor"]

# Prior standard deviations of the predictor: from a covariate's large departure, and over time.
_COVARIATE_DEVIATION, _TIME_LOCKED_DEVIATION = 2.0, 0.5
_MOST_COSINES = 500


def as_columns(columns: Any) -> Columns:
    """`covariates=` in a form that can be static."""
    if columns is None or isinstance(columns, bool | np.bool_):
        return bool(columns)
    columns = np.ravel(columns)  # A mask would equal the positions 0 and 1.
    return tuple((np.flatnonzero(columns) if columns.dtype == bool else columns).tolist()) or False


def covariate_mask(columns: Columns, data: Trials) -> Bool[np.ndarray, " feature"]:
    """Which of the inputs go to the readout."""
    size = 0 if data.inputs is None else data.inputs.shape[-1]
    if columns and not size:
        raise ValueError("The model has covariates, but data has no inputs. Use data.with_inputs.")
    if isinstance(columns, bool):
        return np.full(size, columns)
    return np.isin(np.arange(size), positions_of("covariates", columns, size, "input"))


def centered_inputs(data: Trials, mean: Float[Array, " feature"] | None) -> Inputs:
    """With no features where `mean` has none, and 0 at padding."""
    if data.inputs is None or mean is None or not mean.size:
        return data.counts[..., :0]
    return jnp.where(data.in_trial[..., None], data.inputs - mean[None, None], 0)


class KnownEffects(eqx.Module):
    """What a neuron owes to covariates and to the time in the trial, and so not to any latent.

    Attributes:
        covariate_weights: 0 for an input that is no covariate.
        time_locked_mean: By bin of the trial. Later bins take the last row.
        input_mean: The inputs at which they have no effect. A fit takes the training mean.
    """

    covariate_weights: Float[Array, "neuron feature"] | None = eqx.field(
        converter=as_float_or_none, default=None, kw_only=True
    )
    time_locked_mean: Float[Array, "time neuron"] | None = eqx.field(
        converter=as_float_or_none, default=None, kw_only=True
    )
    input_mean: Float[Array, " feature"] | None = eqx.field(
        converter=as_float_or_none, default=None, kw_only=True
    )

    @property
    def has_known_effects(self) -> bool:
        return self.covariate_weights is not None or self.time_locked_mean is not None

    def known_effects(
        self, inputs: Inputs, bins: Any = None
    ) -> Float[Array, "#trial #time neuron"]:
        """`inputs` are centred. `bins` are their places in the trial, by default from its start."""
        total = jnp.zeros((1, 1, 1))
        if self.covariate_weights is not None:
            total += inputs @ self.covariate_weights.T
        if self.time_locked_mean is not None:
            bins = jnp.arange(inputs.shape[1])[None] if bins is None else bins
            total += jnp.take(self.time_locked_mean, bins, 0, mode="clip")
        return total


class Readout(KnownEffects):
    """Parameters that read neurons out of continuous latents."""

    loadings: eqx.AbstractVar[Float[Array, "neuron latent"]]
    offset: eqx.AbstractVar[Float[Array, " neuron"]]

    def baseline(self, inputs: Inputs, bins: Any = None) -> Float[Array, "#trial #time neuron"]:
        """The linear predictor where the latents are zero."""
        return self.offset[None, None] + self.known_effects(inputs, bins)

    def predictor(
        self, latents: Float[Array, "trial time latent"], inputs: Inputs, bins: Any = None
    ) -> Float[Array, "trial time neuron"]:
        return latents @ self.loadings.T + self.baseline(inputs, bins)


def time_basis(num_bins: int, timescale: float) -> Float[np.ndarray, "time cosine"]:
    """Cosines that, with standard normal weights, sum to a smooth Gaussian process of zero mean.

    Its covariance is about exp(−lag² / 2 timescale²), in bins.
    """
    timescale = max(timescale, 1.0)
    num_cosines = min(math.ceil(3.5 * num_bins / (math.pi * timescale)), num_bins - 1)
    if num_cosines > _MOST_COSINES:
        raise ValueError(
            f"A time-locked mean over {num_bins:,} bins would need {num_cosines:,} functions, "
            f"above the limit of {_MOST_COSINES}. Cut shorter trials, or give time_locked a "
            "longer timescale in seconds."
        )
    frequencies = math.pi * np.arange(1, num_cosines + 1) / num_bins
    power = math.sqrt(2 * math.pi) * timescale * np.exp(-((frequencies * timescale) ** 2) / 2)
    cosines = np.cos(np.outer(np.arange(num_bins) + 0.5, frequencies))
    return _TIME_LOCKED_DEVIATION * cosines * np.sqrt(2 * power / num_bins)


class Regressors(eqx.Module):
    """Known effects as a regression, scaled so that each weight's prior is a standard normal.

    Attributes:
        features: The covariates, then the cosines of the time-locked mean. 0 at padding.
        gains: From each input to its feature. 0 for one that is constant, or no covariate.
        free: 0 for weights that are frozen.
    """

    features: Float[Array, "trial time regressor"]
    gains: Float[Array, " feature"] | None
    basis: Float[Array, "time cosine"] | None
    free: Float[Array, " regressor"]
    in_trial: Bool[Array, "trial time"]
    links: Links | None

    @classmethod
    def of(
        cls,
        data: Trials,
        inputs: Inputs,
        covariates: Columns,
        timescale: float | None,
        frozen: Collection[str],
    ) -> "Regressors":
        """`timescale` is that of the time-locked mean, in bins."""
        columns, free, gains, basis = [inputs[..., :0]], [], None, None
        if covariates:
            sizes = sizes_of_inputs(data) * covariate_mask(covariates, data)
            gains = safe_divide(jnp.array(_COVARIATE_DEVIATION), sizes, 0.0)
            columns.append(inputs * gains[None, None])
            free += ["covariate_weights" not in frozen] * len(gains)
        if timescale is not None:
            basis = as_float(time_basis(data.num_bins, timescale))
            columns.append(basis[None] * data.in_trial[..., None])
            free += ["time_locked_mean" not in frozen] * basis.shape[1]
        features = jnp.concatenate(columns, -1)
        return cls(features, gains, basis, as_float(free), data.in_trial, data.links)

    def __len__(self) -> int:
        return len(self.free)

    @property
    def duration(self) -> Float[Array, ""]:
        """The mean number of bins in a trial."""
        begins = self.in_trial.any(1) & (True if self.links is None else ~self.links.continues)
        return self.in_trial.sum() / begins.sum()

    def weights(self, effects: KnownEffects, num_neurons: int) -> Weights:
        """Those that come closest to these effects. An effect that they lack has zeros."""
        columns = [jnp.zeros((num_neurons, 0))]
        if self.gains is not None:
            weights = effects.covariate_weights
            weights = jnp.zeros((num_neurons, 1)) if weights is None else weights
            columns.append(safe_divide(weights, self.gains[None], 0.0))
        if self.basis is not None:
            mean = effects.time_locked_mean
            mean = jnp.zeros((1, num_neurons)) if mean is None else mean
            mean = jnp.take(mean, jnp.arange(len(self.basis)), 0, mode="clip")
            columns.append(mean.T @ (self.basis / (self.basis**2).sum(0)[None]))
        return jnp.hstack(columns)

    def with_weights[Effects: KnownEffects](self, effects: Effects, weights: Weights) -> Effects:
        edge = 0 if self.gains is None else len(self.gains)
        return replace(
            effects,
            covariate_weights=None if self.gains is None else weights[:, :edge] * self.gains[None],
            time_locked_mean=None if self.basis is None else self.basis @ weights[:, edge:].T,
        )

    def log_prior(self, weights: Weights) -> Float[Array, ""]:
        num_idle = 0 if self.gains is None else (self.gains == 0).sum()
        constant = len(weights) * (len(self) - num_idle) * math.log(2 * math.pi)
        return -((weights**2).sum() + constant) / 2

    def scoring(
        self,
        information: Float[Array, " neuron"],
        loadings: Float[Array, "neuron latent"],
        spectral_density: Callable[[Array], Float[Array, "frequency latent latent"]] | None,
    ) -> Callable[[Weights], Weights]:
        """About the inverse Fisher information, given each neuron's mean information in a bin.

        Latents mimic much of a slow regressor's effect along their loadings, which leaves the
        weights far less constrained there. Each regressor is taken to have just one frequency.
        """
        if not len(self):
            return lambda gradient: gradient
        features = self.features * self.free[None, None]
        powers, rotation = jnp.linalg.eigh(sum_of_outer_products(features, features))
        features, powers = features @ rotation, jnp.maximum(powers, 1e-6 * powers[-1] + 1e-6)
        changes = (jnp.diff(features, axis=1) * self.in_trial[:, 1:, None]) ** 2
        frequencies = 2 * jnp.arcsin(jnp.sqrt(jnp.minimum(changes.sum((0, 1)) / powers / 4, 1)))
        variances = 1 / (1 + jnp.outer(powers, positive(information)))
        if spectral_density is None:
            return lambda gradient: gradient @ rotation * variances.T @ rotation.T

        # Woodbury's identity, with the share of each weight that the data decide.
        shared, densities = (
            (1 - variances)[..., None] * loadings[None],
            spectral_density(frequencies),
        )
        system = powers[:, None, None] * jnp.eye(loadings.shape[1])[None]
        coupling = jnp.linalg.solve(system + densities @ (shared.mT @ loadings), densities)

        def apply(gradient: Weights) -> Weights:
            rows = (gradient @ rotation).T
            along = shared @ (coupling @ (shared.mT @ rows[..., None]))
            return (variances * rows + along[..., 0]).T @ rotation.T * self.free[None]

        return apply
