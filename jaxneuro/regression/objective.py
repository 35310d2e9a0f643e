"""Each neuron's log posterior, and its first two derivatives."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.regression.design import Chunk, ChunkedDesign
from jaxneuro.regression.families import Family, dispersion_log_prior
from jaxneuro.regression.sparsity import Sparsity

type Coefficients = Float[Array, "neuron coefficient"]

# A neuron that never fired has no optimum. It stays at a tenth of a spike in the time observed.
_SILENT_SPIKES = 0.1
_SILENT_SECONDS = 0.01


class SmoothPrior(eqx.Module):
    @abc.abstractmethod
    def __call__(self, weights: Float[Array, " feature"], neuron: Int[Array, ""]) -> Array:
        """The log density of one neuron's weights."""


class Regression(eqx.Module):
    """Independent concave problems, one for each neuron.

    Attributes:
        spikes, exposed: Each neuron's total count and exposure.
        free: False for weights that are held at zero.
    """

    design: ChunkedDesign
    family: Family = eqx.field(static=True)
    spikes: Float[Array, " neuron"]
    exposed: Float[Array, " neuron"]
    prior: SmoothPrior | None = None
    sparsity: Sparsity | None = None
    free: Bool[Array, "neuron feature"] | None = None

    @property
    def neurons(self) -> Int[Array, " neuron"]:
        return jnp.arange(self.design.num_neurons)

    @property
    def silent(self) -> Bool[Array, " neuron"]:
        return self.spikes == 0

    @property
    def mean_counts(self) -> Float[Array, " neuron"]:
        return mean_counts(self.spikes, self.exposed, self.family.bin_width)

    def split(self, coefficients: Array) -> tuple[Array, Array, Array | None]:
        """Weights, bias and log dispersion, of one neuron or of many."""
        edge = self.design.num_features
        log_dispersion = coefficients[..., edge + 1] if self.family.has_dispersion else None
        return coefficients[..., :edge], coefficients[..., edge], log_dispersion

    def constant_rates(self) -> Coefficients:
        """No weights, and each neuron's mean rate."""
        columns = [
            jnp.zeros((self.design.num_neurons, self.design.num_features)),
            self.family.drive_for(self.mean_counts),
        ]
        return jnp.column_stack(columns + [jnp.ones_like(self.spikes)] * self.family.has_dispersion)

    def baseline(self) -> Float[Array, ""]:
        """What the values of `evaluate` leave out of the summed log posterior."""
        reference = jax.lax.stop_gradient(self.mean_counts)[None]
        return self.design.total(
            lambda chunk: self.family.baseline(chunk.counts, chunk.exposure, reference).sum()
        )

    def log_likelihood(self, coefficients: Coefficients) -> Float[Array, ""]:
        """Summed over the neurons, with constants."""

        def of_chunk(chunk: Chunk) -> Array:
            return self.log_ratios(chunk, self.neurons)(
                *self.entry_inputs(chunk, coefficients)
            ).sum()

        return self.design.total(of_chunk) + self.baseline()

    def log_posterior(self, coefficients: Coefficients, smooth: Float[Array, " neuron"]) -> Array:
        """Sum the neurons' smooth values, and take off any sparsity penalty."""
        if self.sparsity is None:
            return smooth.sum()
        return smooth.sum() - jax.vmap(Sparsity.terms)(self.sparsity, coefficients).sum()

    def log_ratios(
        self, chunk: Chunk, neurons: Int[Array, " chosen"]
    ) -> Callable[[Array, Array | None], Float[Array, "bin chosen"]]:
        """Each entry's log-likelihood less its baseline, given its drive and log dispersion."""
        reference = jax.lax.stop_gradient(self.mean_counts)[None, neurons]
        return lambda *inputs: self.family.log_ratio(
            chunk.counts, chunk.exposure, reference, *inputs
        )

    def entry_inputs(self, chunk: Chunk, coefficients: Coefficients) -> tuple[Array, Array | None]:
        """The arguments of `log_ratios`. Each entry has its own, and so its own derivatives."""
        drive, log_dispersion = chunk.drive(coefficients), self.split(coefficients)[2]
        if log_dispersion is None:
            return drive, None
        return drive, jnp.broadcast_to(log_dispersion, drive.shape)

    def smooth_log_prior(self, coefficients: Float[Array, " coefficient"], neuron: Array) -> Array:
        weights, bias, log_dispersion = self.split(coefficients)
        of_weights = jnp.zeros_like(bias) if self.prior is None else self.prior(weights, neuron)
        return of_weights + (0 if log_dispersion is None else dispersion_log_prior(log_dispersion))

    def evaluate(
        self, coefficients: Coefficients, neurons: Int[Array, " chosen"] | None = None
    ) -> tuple[Float[Array, " chosen"], Coefficients]:
        """The smooth part of the log posterior, and its gradient, in two matrix products."""
        chosen = self.neurons if neurons is None else neurons

        def of_chunk(chunk: Chunk) -> tuple[Array, Array]:
            inputs = self.entry_inputs(chunk, coefficients)
            values, pull_back = jax.vjp(self.log_ratios(chunk, chosen), *inputs)
            residuals, of_dispersion = pull_back(jnp.ones_like(values))
            extra = [] if of_dispersion is None else [of_dispersion.sum(0)]
            return values.sum(0), jnp.column_stack(
                [chunk.correlate(residuals, coefficients), *extra]
            )

        likelihood = self.design.total(of_chunk, neurons)
        prior = jax.vmap(jax.value_and_grad(self.smooth_log_prior))(coefficients, chosen)
        return jax.tree.map(jnp.add, likelihood, prior)

    def likelihood_curvature(
        self,
        coefficients: Float[Array, " coefficient"],
        neuron: Int[Array, ""],
        transform: Callable[[Float[Array, "bin feature"]], Float[Array, "bin feature"]],
    ) -> Float[Array, "coefficient coefficient"]:
        """One neuron's negative Hessian, for weights on transformed features.

        Forming it from whitened features is what keeps it accurate in float32.
        """

        def of_chunk(chunk: Chunk) -> Array:
            log_ratios = self.log_ratios(chunk, neuron[None])
            drive, log_dispersion = self.entry_inputs(chunk, coefficients[None])
            slopes = jax.grad(lambda inputs: -log_ratios(*inputs).sum())
            _, bend = jax.linearize(slopes, (drive, log_dispersion))
            ones, zeros = jnp.ones_like(drive), jnp.zeros_like(drive)
            rows = jnp.hstack([transform(chunk.features(coefficients)), ones])
            weights, mixed = bend((ones, None if log_dispersion is None else zeros))
            matrix = sum_of_outer_products(rows * weights, rows)
            if log_dispersion is None:
                return matrix
            edge = sum_of_outer_products(mixed, rows)
            corner = bend((zeros, ones))[1].sum(keepdims=True)
            return jnp.block([[matrix, edge.T], [edge, corner]])

        return self.design.total(of_chunk, neuron[None], copies=True)


def mean_counts(spikes: Array, exposed: Array, bin_width: float) -> Float[Array, " neuron"]:
    """The mean count in a fully exposed bin. Always positive."""
    silent = spikes == 0
    extra_bins = jnp.where(silent, _SILENT_SECONDS / bin_width + 2 * _SILENT_SPIKES, 0)
    return jnp.where(silent, _SILENT_SPIKES, spikes) / (exposed + extra_bins)
