"""What a model needs of a likelihood. All but three methods follow from those three."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.numerics.densities import positive, safe_sqrt

type Entries = Float[Array, "*#entry"]

LINKS = ("exp", "softplus")
LARGEST_LOG_MEAN = 40.0  # A wild trial step must give a terrible objective, not an overflow.
# Gauss-Hermite. It has E[exp(z)] to 1e-5 at a variance of 1, and to 0.1% at 2.5.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)


class Likelihood(eqx.Module):
    """The distribution of one neuron's value in one bin. Every method works entry by entry.

    A new family defines `log_prob`, `variance` and `sample`. In them, `mean` is that of a fully
    exposed bin, and `log_dispersion` is None unless the family names a `parameter`.

    Attributes:
        bin_width, link: The model sets these. The link takes the predictor to spikes per second.
    """

    bin_width: float = eqx.field(static=True, default=1.0, kw_only=True)
    link: str = eqx.field(static=True, default="exp", kw_only=True)

    parameter: ClassVar[str | None] = None
    """"dispersion" or "noise", if each neuron has such a positive parameter."""
    first_log_dispersion: ClassVar[float] = 0.0
    real_valued: ClassVar[bool] = False

    @abc.abstractmethod
    def log_prob(
        self, values: Entries, mean: Entries, exposure: Entries, log_dispersion: Any
    ) -> Entries:
        """With constants."""

    @abc.abstractmethod
    def variance(self, mean: Entries, log_dispersion: Any) -> Entries:
        """In a fully exposed bin. Without a dispersion, a typical one."""

    @abc.abstractmethod
    def sample(
        self, key: PRNGKeyArray, mean: Entries, exposure: Entries, log_dispersion: Any
    ) -> Entries:
        """One value for each entry of `exposure`."""

    def observed_log_prob(
        self, values: Entries, mean: Entries, exposure: Entries, log_dispersion: Any
    ) -> Entries:
        """0 where the exposure is, and with no NaN in its gradient, whatever `log_prob` does."""
        terms = self.log_prob(values, mean, jnp.where(exposure > 0, exposure, 1), log_dispersion)
        return jnp.where(exposure > 0, terms, 0)

    def check(self, data: Trials) -> None:
        """Raise if this family cannot give such values."""

    def log_dispersion(self, params: Any) -> Float[Array, "1 1 neuron"] | None:
        """From parameters that hold this family's `parameter`."""
        name = self.parameter
        return None if name is None else jnp.log(getattr(params, name))[None, None]

    def log_dispersion_prior(self, log_dispersion: Array) -> Array:
        """The log density that keeps a fitted dispersion finite and above zero."""
        return -(log_dispersion**2 / 100 + math.log(200 * math.pi)) / 2

    # From the linear predictor to the mean, and back.

    def log_intensity(self, predictor: Entries) -> Entries:
        """log(link(predictor) × bin width)."""
        if self.link == "softplus":
            cutoff = math.log(jnp.finfo(predictor.dtype).eps)  # Below it, softplus is exp.
            softplus = jax.nn.softplus(jnp.maximum(predictor, cutoff))
            predictor = jnp.where(predictor < cutoff, predictor, jnp.log(softplus))
        return _capped(predictor + math.log(self.bin_width))

    def mean(self, predictor: Entries) -> Entries:
        return positive(jnp.exp(self.log_intensity(predictor)))

    def predictor_for(self, mean: Entries) -> Entries:
        rate = mean / self.bin_width
        return jnp.log(rate) if self.link == "exp" else rate + jnp.log(-jnp.expm1(-rate))

    def rate(self, predictor: Entries) -> Entries:
        """Spikes per second or, of real values, their mean."""
        return self.mean(predictor) / (1 if self.real_valued else self.bin_width)

    # For regression.

    def information(self, mean: Entries, log_dispersion: Any) -> Entries:
        """The Fisher information about the predictor, in one bin with this mean."""
        slope = _derivative(self.mean)(self.predictor_for(mean))
        return slope**2 / positive(self.variance(mean, log_dispersion))

    def dispersion_information(self, mean: Entries, log_dispersion: Array) -> Entries:
        """The same about the log dispersion, roughly: as though the values were Gaussian."""
        mean, log_dispersion = jnp.broadcast_arrays(mean, log_dispersion)
        return _derivative(lambda log: jnp.log(self.variance(mean, log)))(log_dispersion) ** 2 / 2

    def constant(self, values: Entries, exposure: Entries, reference: Entries) -> Entries:
        """A part of `log_prob` that no parameter changes, so that a fit computes it once."""
        return jnp.zeros_like(values)

    def log_ratio(
        self,
        values: Entries,
        exposure: Entries,
        reference: Entries,
        predictor: Entries,
        log_dispersion: Any,
    ) -> Entries:
        """The rest of it. Measuring from a `reference` mean keeps the terms small."""
        return self.observed_log_prob(values, self.mean(predictor), exposure, log_dispersion)

    # For latents, which make the predictor z Gaussian, with some `location` and `variance`.

    def expected_mean(self, location: Entries, variance: Entries) -> Entries:
        """E[mean(z)]."""
        return expectation(self.mean, location, variance)

    def expected_variance(
        self, location: Entries, variance: Entries, log_dispersion: Any
    ) -> Entries:
        """The variance of a value: its own noise, and what the uncertainty in z adds."""
        center = self.expected_mean(location, variance)

        def total(predictor: Entries) -> Entries:
            mean = self.mean(predictor)
            return self.variance(mean, log_dispersion) + (mean - center) ** 2

        return expectation(total, location, variance)

    def expected_log_prob(
        self,
        values: Entries,
        exposure: Entries,
        location: Entries,
        variance: Entries,
        log_dispersion: Any,
    ) -> Entries:
        """E[log p(value | z)]."""
        reference = jax.lax.stop_gradient(self.mean(location))
        return self.constant(values, exposure, reference) + expectation(
            lambda z: self.log_ratio(values, exposure, reference, z, log_dispersion),
            location,
            variance,
        )

    def saturated(self, values: Entries) -> Entries:
        """A part of `expected_log_prob` that only the values decide. It is 0 where they are."""
        return jnp.zeros_like(values)

    def expected_fit(self, *arguments: Any) -> Entries:
        """The rest of it, which is all that a search needs."""
        return self.expected_log_prob(*arguments)

    def expected_derivatives(
        self,
        values: Entries,
        exposure: Entries,
        location: Entries,
        variance: Entries,
        log_dispersion: Any,
    ) -> tuple[Entries, Entries]:
        """E[∂ log p / ∂z] and E[−∂² log p / ∂z²], which make the sites."""
        one = jnp.ones(())
        first = _derivative(lambda z: self.log_ratio(values, exposure, one, z, log_dispersion))
        return expectation(lambda z: (first(z), -_derivative(first)(z)), location, variance)


def expectation(function: Callable[[Entries], Any], location: Entries, variance: Entries) -> Any:
    """Of a function of a Gaussian, by quadrature. One node at a time needs no more memory."""
    deviation = safe_sqrt(jnp.maximum(variance, 0))

    @jax.checkpoint
    def add(totals: Any, node: Array) -> tuple[Any, None]:
        terms = function(location + node[0] * deviation)
        return jax.tree.map(lambda total, term: total + node[1] * term, totals, terms), None

    nodes = jnp.asarray(np.column_stack([_NODES, _WEIGHTS / _WEIGHTS.sum()]), location.dtype)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, location + deviation))
    return jax.lax.scan(add, zeros, nodes)[0]


def _derivative(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Of a function that works entry by entry."""
    return lambda point: jax.jvp(function, (point,), (jnp.ones_like(point),))[1]


@jax.custom_jvp
def _capped(log_intensity: Array) -> Array:
    """The slope passes through the cap: that is cheaper, and still points back to sane values."""
    return jnp.minimum(log_intensity, LARGEST_LOG_MEAN)


_capped.defjvps(lambda tangent, *_: tangent)
