"""Each neuron's log posterior, and its first two derivatives."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.likelihoods import Likelihood
from jaxneuro.numerics.linear import sum_of_outer_products
from jaxneuro.regression.design import Chunk, ChunkedDesign
from jaxneuro.regression.sparsity import Sparsity

type Coefficients = Float[Array, "neuron coefficient"]

# A neuron that never fired has no optimum. It stays at a tenth of a spike in the time observed.
_SILENT_SPIKES = 0.1
_SILENT_SECONDS = 0.01


class SmoothPrior(eqx.Module):
    @abc.abstractmethod
    def __call__(self, weights: Float[Array, " feature"], neuron: Int[Array, ""]) -> Array:
        """The log density of one neuron's weights."""

    @property
    def is_separable(self) -> bool:
        """Whether it is known to be a sum over the weights."""
        return False


class Regression(eqx.Module):
    """Independent concave problems, one for each neuron.

    Attributes:
        spikes, exposed: Each neuron's total count and exposure. A real value counts as one spike,
            unless its neuron never varies.
        mean_counts: In a fully exposed bin.
        free: False for coefficients that keep their starting values.
        units: Real values are fitted in units of their standard deviation. These take each weight,
            and the bias, back to the data's own.
    """

    design: ChunkedDesign
    likelihood: Likelihood = eqx.field(static=True)
    spikes: Float[Array, " neuron"]
    exposed: Float[Array, " neuron"]
    mean_counts: Float[Array, " neuron"]
    prior: SmoothPrior | None = None
    sparsity: Sparsity | None = None
    free: Bool[Array, "neuron coefficient"] | None = None
    units: Float[Array, "neuron feature+1"] | None = None

    @property
    def neurons(self) -> Int[Array, " neuron"]:
        return jnp.arange(self.design.num_neurons)

    @property
    def silent(self) -> Bool[Array, " neuron"]:
        return self.spikes == 0

    @property
    def has_dispersion(self) -> bool:
        return self.likelihood.parameter is not None

    def movable(self, neuron: Int[Array, ""]) -> Bool[Array, " coefficient"]:
        """One neuron's row of `free`."""
        size = self.design.num_features + 1 + self.has_dispersion
        return jnp.ones(size, bool) if self.free is None else self.free[neuron]

    def split(self, coefficients: Array) -> tuple[Array, Array, Array | None]:
        """Weights, bias and log dispersion, of one neuron or of many."""
        edge = self.design.num_features
        log_dispersion = coefficients[..., edge + 1] if self.has_dispersion else None
        return coefficients[..., :edge], coefficients[..., edge], log_dispersion

    def constant_rates(self) -> Coefficients:
        """No weights, and each neuron's mean rate."""
        columns = [
            jnp.zeros((self.design.num_neurons, self.design.num_features)),
            self.likelihood.predictor_for(self.mean_counts),
        ]
        first = jnp.full_like(self.spikes, self.likelihood.first_log_dispersion)
        return jnp.column_stack(columns + [first] * self.has_dispersion)

    def constants(self) -> Float[Array, " neuron"]:
        """What the values of `evaluate` leave out of each log posterior."""
        reference = jax.lax.stop_gradient(self.mean_counts)[None]

        def of_chunk(chunk: Chunk) -> Array:
            terms = self.likelihood.constant(chunk.counts, chunk.exposure, reference)
            logs = 0 if self.units is None else jnp.log(self.units[:, -1])
            return terms.sum(0) - (chunk.exposure > 0).sum(0) * logs

        return self.design.total(of_chunk)

    def log_likelihoods(self, coefficients: Coefficients) -> Float[Array, " neuron"]:
        """With constants."""

        def of_chunk(chunk: Chunk) -> Array:
            inputs = self.entry_inputs(chunk, coefficients)
            return self.log_ratios(chunk, self.neurons)(*inputs).sum(0)

        return self.design.total(of_chunk) + self.constants()

    def log_posterior(self, coefficients: Coefficients, smooth: Float[Array, " neuron"]) -> Array:
        """Sum the neurons' smooth values, and take off any sparsity penalty."""
        if self.sparsity is None:
            return smooth.sum()
        return smooth.sum() - jax.vmap(Sparsity.terms)(self.sparsity, coefficients).sum()

    def log_ratios(
        self, chunk: Chunk, neurons: Int[Array, " chosen"]
    ) -> Callable[[Array, Array | None], Float[Array, "bin chosen"]]:
        """Each entry's log-likelihood less its constant, given its predictor and log dispersion."""
        reference = jax.lax.stop_gradient(self.mean_counts)[None, neurons]
        return lambda *inputs: self.likelihood.log_ratio(
            chunk.counts, chunk.exposure, reference, *inputs
        )

    def entry_inputs(self, chunk: Chunk, coefficients: Coefficients) -> tuple[Array, Array | None]:
        """The arguments of `log_ratios`. Each entry has its own, and so its own derivatives."""
        predictor, log_dispersion = chunk.predictor(coefficients), self.split(coefficients)[2]
        if log_dispersion is None:
            return predictor, None
        return predictor, jnp.broadcast_to(log_dispersion, predictor.shape)

    def smooth_log_prior(self, coefficients: Float[Array, " coefficient"], neuron: Array) -> Array:
        weights, bias, log_dispersion = self.split(coefficients)
        of_weights = jnp.zeros_like(bias) if self.prior is None else self.prior(weights, neuron)
        if log_dispersion is None:
            return of_weights
        return of_weights + self.likelihood.log_dispersion_prior(log_dispersion)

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
            predictor, log_dispersion = self.entry_inputs(chunk, coefficients[None])
            derivatives = jax.grad(lambda inputs: -log_ratios(*inputs).sum())
            _, hessian_times = jax.linearize(derivatives, (predictor, log_dispersion))
            ones, zeros = jnp.ones_like(predictor), jnp.zeros_like(predictor)
            rows = jnp.hstack([transform(chunk.features(coefficients)), ones])
            weights, mixed = hessian_times((ones, None if log_dispersion is None else zeros))
            matrix = sum_of_outer_products(rows * weights, rows)
            if log_dispersion is None:
                return matrix
            edge = sum_of_outer_products(mixed, rows)
            corner = hessian_times((zeros, ones))[1].sum(keepdims=True)
            return jnp.block([[matrix, edge.T], [edge, corner]])

        return self.design.total(of_chunk, neuron[None], copies=True)


def mean_counts(spikes: Array, exposed: Array, bin_width: float) -> Float[Array, " neuron"]:
    """The mean count in a fully exposed bin. Always positive."""
    silent = spikes == 0
    extra_bins = jnp.where(silent, _SILENT_SECONDS / bin_width + 2 * _SILENT_SPIKES, 0)
    return jnp.where(silent, _SILENT_SPIKES, spikes) / (exposed + extra_bins)
