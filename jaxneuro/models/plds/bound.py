"""The objective of a PLDS fit, and its slope in local coordinates that are free of the basis."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxneuro.data.inputs import Origin
from jaxneuro.latents.linear_dynamics.smoother import Chain, Moments, smooth
from jaxneuro.models.plds.params import PLDSParams, Square
from jaxneuro.models.plds.prior import Prior
from jaxneuro.models.plds.sites import Emissions, Observations, Pass, Smoother
from jaxneuro.numerics import stacks
from jaxneuro.numerics.linear import symmetric


class Whitened(NamedTuple):
    """The model in the basis in which its noise is white. The latents are `root` @ these."""

    root: Square
    inverse_root: Square
    chain: Chain
    emissions: Emissions

    @property
    def smoother(self) -> Smoother:
        return Partial(_marginals, self.chain)


def whitened(params: PLDSParams, observations: Observations, at_mode: bool) -> Whitened:
    root, inverse, initial_root = _roots(params)
    drive = jnp.zeros((len(root), observations.counts.shape[1], 1))
    drive = drive.at[:, 0, 0].set(inverse @ params.initial_mean)
    if params.input_weights.size:
        drive += stacks.mixed(inverse @ params.input_weights, observations.inputs)
    chain = Chain(inverse @ params.dynamics @ root, (inverse @ initial_root)[..., None], drive)
    emissions = Emissions(observations, params.loadings @ root, params.offset, at_mode)
    return Whitened(root, inverse, chain, emissions)


def _marginals(chain: Chain, precision: Array, shift: Array) -> Moments:
    return smooth(chain, precision, shift)._replace(lagged=None)


def _roots(params: PLDSParams) -> tuple[Square, Square, Square]:
    root, initial_root = jnp.linalg.cholesky(
        jnp.stack([params.dynamics_noise, params.initial_covariance])
    )
    return (
        root,
        jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root)), lower=True),
        initial_root,
    )


class Change(NamedTuple):
    """A move away from some parameters, or a slope. All but `readout` are in units of the noise.

    Attributes:
        drive: A constant drive, then the input weights. The model has no constant drive, so the
            origin of the latents moves instead, which EM alone would take very long over.
        dynamics_noise, initial_covariance: Relative, and symmetric.
        readout: The loadings, then the offset.
    """

    dynamics: Square
    drive: Float[Array, "latent feature+1"]
    dynamics_noise: Square
    initial_mean: Float[Array, " latent"]
    initial_covariance: Square
    readout: Float[Array, "neuron latent+1"]


def no_change(params: PLDSParams) -> Change:
    num_neurons, size = params.loadings.shape
    square, drive = jnp.zeros((size, size)), jnp.zeros((size, 1 + params.input_weights.shape[1]))
    return Change(square, drive, square, square[0], square, jnp.zeros((num_neurons, size + 1)))


class Training(eqx.Module):
    """What stays the same throughout a fit.

    Attributes:
        in_trial: 0 at padding.
        loaded: False for a neuron that repeats an earlier one. Its loadings are held at zero,
            since a latent would otherwise be spent on predicting the copy.
    """

    observations: Observations
    in_trial: Float[Array, "1 time trial"]
    loaded: Bool[Array, " neuron"]
    prior: Prior
    frozen: dict[str, Any]
    input_mean: Float[Array, " feature"]
    input_origin: Origin = eqx.field(static=True)

    @property
    def moves_origin(self) -> bool:
        return not self.frozen.keys() & {"dynamics", "initial_mean", "offset"}

    def log_prior(self, params: PLDSParams) -> Float[Array, ""]:
        return self.prior.log_density(params, must_be_stable="dynamics" not in self.frozen)

    def constrained(self, params: PLDSParams) -> PLDSParams:
        params = replace(params, loadings=params.loadings * self.loaded[:, None])
        of_inputs: dict[str, Any] = {
            "input_mean": self.input_mean,
            "input_origin": self.input_origin,
        }
        return replace(params, **self.frozen | of_inputs)

    def free(self, params: PLDSParams) -> Change:
        """1 for each coordinate that may change, and 0 for the others."""
        ones = jax.tree.map(jnp.ones_like, no_change(params))
        free = {name: float(name not in self.frozen) for name in vars(params)}
        return Change(
            ones.dynamics * free["dynamics"],
            (ones.drive * free["input_weights"]).at[:, 0].set(self.moves_origin),
            ones.dynamics_noise * free["dynamics_noise"],
            ones.initial_mean * free["initial_mean"],
            ones.initial_covariance * free["initial_covariance"],
            (ones.readout * free["loadings"] * self.loaded[:, None]).at[:, -1].set(free["offset"]),
        )

    def moved(self, params: PLDSParams, change: Change) -> PLDSParams:
        root, inverse, initial_root = _roots(params)
        identity = jnp.eye(len(root))

        def grown(covariance: Square, root: Square, change: Square) -> Square:
            """The square makes it positive definite after any change."""
            change = symmetric(change)
            return covariance + symmetric(root @ (change + change @ change / 2) @ root.T)

        dynamics = params.dynamics + root @ change.dynamics @ inverse
        loadings, drive = params.loadings + change.readout[:, :-1], root @ change.drive
        origin = (
            jnp.linalg.solve(identity - dynamics, drive[:, 0])
            if self.moves_origin
            else 0 * identity[0]
        )
        return self.constrained(
            PLDSParams(
                dynamics,
                grown(params.dynamics_noise, root, change.dynamics_noise),
                loadings,
                params.offset + change.readout[:, -1] + loadings @ origin,
                params.initial_mean + initial_root @ change.initial_mean - origin,
                grown(params.initial_covariance, initial_root, change.initial_covariance),
                params.input_weights + drive[:, 1:],
                bin_width=params.bin_width,
            )
        )


class Evaluation(NamedTuple):
    """Parameters and a posterior, with the slope of the objective while that posterior is held.

    Attributes:
        expected: The expected counts.
        of_bound: The slope without the prior.
        weighted_covariance: For each neuron, the sum of expected count × the latents' covariance.
    """

    params: PLDSParams
    model: Whitened
    moments: Moments
    expected: Float[Array, "neuron time trial"]
    weighted_covariance: Float[Array, "neuron latent latent"]
    log_prior: Float[Array, ""]
    of_bound: Change
    slope: Change

    @property
    def regressors(self) -> Float[Array, "latent+1 time trial"]:
        """What the readout multiplies: the posterior mean, and 1."""
        return jnp.pad(self.moments.mean, ((0, 1), (0, 0), (0, 0)), constant_values=1)


def evaluate(params: PLDSParams, model: Whitened, result: Pass, training: Training) -> Evaluation:
    moments, observations = result.moments, training.observations
    expected = observations.expected(result.mean + result.variance / 2)
    weighted = stacks.unpacked(stacks.summed_outer(expected, moments.covariance), 1)
    residuals = observations.counts - expected
    of_loadings = stacks.summed_outer(residuals, moments.mean)
    of_loadings -= (weighted * model.emissions.loadings[:, None]).sum(-1)

    first, later = moments.noise[:, 0], moments.noise[:, 1:]
    of_inputs = stacks.summed_outer(later, observations.inputs[:, 1:])
    of_inputs += jnp.linalg.solve(
        model.chain.initial_root[..., 0].T, first @ observations.inputs[:, 0].T
    )
    of_bound = Change(
        stacks.summed_outer(later, moments.mean[:, :-1]) + moments.noise_by_state,
        jnp.column_stack([later.sum((1, 2)), of_inputs]),
        symmetric(stacks.summed_outer(later, later) - moments.resolved[1]) / 2,
        first.sum(1),
        symmetric(first @ first.T - moments.resolved[0]) / 2,
        jnp.column_stack([of_loadings @ model.root.T, residuals.sum((1, 2))]),
    )
    log_prior, of_prior = jax.value_and_grad(
        lambda change: training.log_prior(training.moved(params, change))
    )(no_change(params))
    slope = jax.tree.map(
        lambda a, b, free: (a + b) * free, of_bound, of_prior, training.free(params)
    )
    return Evaluation(params, model, moments, expected, weighted, log_prior, of_bound, slope)
