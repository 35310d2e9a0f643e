"""Poisson regression as one differentiable function, for models that need a readout."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxneuro.numerics.regression.design import Design
from jaxneuro.numerics.regression.directions import Neuron
from jaxneuro.numerics.regression.families import Family
from jaxneuro.numerics.regression.geometry import geometry_of
from jaxneuro.numerics.regression.objective import Coefficients, Regression, SmoothPrior
from jaxneuro.numerics.regression.solver import solve
from jaxneuro.numerics.tracing import full_precision


class _Ridge(SmoothPrior):
    precision: float = eqx.field(static=True)

    def __call__(self, weights: Float[Array, " feature"], neuron: Int[Array, ""]) -> Array:
        return -self.precision * (weights**2).sum() / 2


def ridge_poisson_regression(
    features: Float[Array, "bin feature"],
    counts: Float[Array, "bin neuron"],
    exposure: Float[Array, "bin #neuron"],
    observed: Float[Array, " neuron"],
    precision: float,
    bin_width: float,
) -> tuple[Float[Array, "neuron feature"], Float[Array, " neuron"]]:
    """Weights, and biases in log spikes per second."""
    design = Design(features, counts, exposure, observed)
    totals = (counts.sum(0), exposure.sum(0) * observed)
    problem = Regression(design, Family(bin_width=bin_width), *totals, _Ridge(precision))
    return problem.split(_optimum(problem))[:2]


@jax.custom_jvp
def _optimum(problem: Regression) -> Coefficients:
    start = problem.constant_rates()
    tolerance = 1e-2 * jnp.finfo(start.dtype).eps * problem.exposed.sum()
    return solve(problem, geometry_of(problem, start, None), start, tolerance).place.point


@_optimum.defjvp
@full_precision
def _optimum_tangent(primals: tuple[Regression], tangents: tuple[Regression]) -> tuple:
    """At the optimum, an exact Newton step has the optimum's own derivative."""
    point, fixed = _optimum(*primals), primals[0]
    geometry = geometry_of(fixed, point, None)

    def stepped(problem: Regression) -> Coefficients:
        def of_neuron(inputs: tuple[Array, Array, Array]) -> Array:
            neuron = Neuron(fixed, geometry, inputs[0])
            return neuron.uncentered(neuron.newton(inputs[1], neuron.centered(inputs[2])).step)

        steps = jax.lax.map(of_neuron, (problem.neurons, point, problem.evaluate(point)[1]))
        return jnp.where(problem.silent[:, None], problem.constant_rates(), steps)

    return point, jax.jvp(stepped, primals, tangents)[1]
