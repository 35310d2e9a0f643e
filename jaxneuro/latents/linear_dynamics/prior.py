"""Latents that follow linear dynamics.

x[0] ~ Normal(initial_mean + input_weights @ inputs[0], initial_covariance)
x[t] ~ Normal(dynamics @ x[t − 1] + input_weights @ inputs[t], dynamics_noise)

The inputs come centred.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxneuro.data.folding import Links
from jaxneuro.latents.linear_dynamics.smoother import Chain, Moments, shifted, smooth
from jaxneuro.latents.linear_dynamics.stationary import Square, stationary_covariance
from jaxneuro.latents.readout import Inputs
from jaxneuro.numerics import stacks
from jaxneuro.numerics.linear import column_signs, symmetric
from jaxneuro.numerics.sampling import draw

type Latents = Float[Array, "trial time latent"]


class Whitened(NamedTuple):
    """The prior in the basis in which its noise is white. The latents are `root` @ these."""

    root: Square
    inverse_root: Square
    chain: Chain

    def __call__(self, precision: Array, shift: Array) -> Moments:
        """Condition on sites."""
        return smooth(self.chain, precision, shift)._replace(lagged=None)


class DynamicsChange(NamedTuple):
    """A move away from some dynamics, or a gradient, in units of their noise. It has no basis.

    Attributes:
        drive: A constant drive, then the input weights. The model has no constant drive, so the
            origin of the latents moves instead, which EM alone would take very long over.
        dynamics_noise, initial_covariance: Relative, and symmetric.
    """

    dynamics: Square
    drive: Float[Array, "latent feature+1"]
    dynamics_noise: Square
    initial_mean: Float[Array, " latent"]
    initial_covariance: Square


class LinearDynamics(NamedTuple):
    """All are per bin."""

    dynamics: Square
    dynamics_noise: Square
    initial_mean: Float[Array, " latent"]
    initial_covariance: Square
    input_weights: Float[Array, "latent feature"]

    @property
    def covariance(self) -> Square:
        """Where the latents settle. If they never do, that of the noise."""
        return stationary_covariance(self.dynamics, self.dynamics_noise)[0]

    def log_prob(
        self, latents: Latents, inputs: Inputs, in_trial: Bool[Array, "trial time"]
    ) -> Array:
        undriven = latents - self._drive(inputs)
        first = undriven[:, :1] - self.initial_mean[None, None]
        later = undriven[:, 1:] - latents[:, :-1] @ self.dynamics.T
        terms = _log_normal(first, self.initial_covariance), _log_normal(later, self.dynamics_noise)
        return jnp.where(in_trial, jnp.hstack(terms), 0).sum()

    def sample(self, key: PRNGKeyArray, inputs: Inputs) -> Latents:
        (root, _, initial_root), (num_trials, num_bins, _) = self._roots(), inputs.shape
        noise = draw(jax.random.normal, key, (num_bins, num_trials, len(root)))
        first = self.initial_mean[None] + noise[0] @ initial_root.T
        pushes = (noise @ root.T).at[0].set(first) + self._drive(inputs).swapaxes(0, 1)

        def step_on(state: Array, push: Array) -> tuple[Array, Array]:
            return (state @ self.dynamics.T + push,) * 2

        return jax.lax.scan(step_on, 0 * first, pushes)[1].swapaxes(0, 1)

    def smoother(
        self, inputs: Inputs, in_trial: Bool[Array, "trial time"], links: Links | None = None
    ) -> Whitened:
        """Padding needs no care, since bins with no site change nothing before them."""
        root, inverse, initial_root = self._roots()
        drive = jnp.zeros((len(root), inputs.shape[1], 1))
        drive = drive.at[:, 0, 0].set(inverse @ self.initial_mean)
        if (continues := None if links is None else links.continues) is not None:
            drive *= ~continues[None, None]
        if self.input_weights.size:
            drive += stacks.mixed(inverse @ self.input_weights, inputs.T)
        matrices = inverse @ self.dynamics @ root, (inverse @ initial_root)[..., None]
        return Whitened(root, inverse, Chain(*matrices, drive, continues))

    def spectral_density(
        self, frequencies: Array, duration: Array
    ) -> Float[Array, "*f latent latent"]:
        """With each peak widened to what trials of this many bins can resolve."""
        delay = jnp.exp(-1j * frequencies - 1 / duration)[:, None, None]
        response = jnp.linalg.inv(jnp.eye(len(self.dynamics))[None] - delay * self.dynamics[None])
        return (response @ self.dynamics_noise @ response.conj().mT).real

    def canonical_basis(self, loadings: Float[Array, "neuron latent"]) -> Square:
        """In it the latents settle at identity covariance, and the loadings are orthogonal."""
        root = jnp.linalg.cholesky(self.covariance)
        loadings = loadings @ root
        axes = jnp.linalg.eigh(loadings.T @ loadings)[1][:, ::-1]
        return root @ axes * column_signs(loadings @ axes)[None]

    def in_basis(self, basis: Square) -> "LinearDynamics":
        """The old latents are `basis` @ the new."""
        inverse = jnp.linalg.inv(basis)
        return LinearDynamics(
            inverse @ self.dynamics @ basis,
            symmetric(inverse @ self.dynamics_noise @ inverse.T),
            inverse @ self.initial_mean,
            symmetric(inverse @ self.initial_covariance @ inverse.T),
            inverse @ self.input_weights,
        )

    def no_change(self) -> DynamicsChange:
        size, num_inputs = self.input_weights.shape
        square = jnp.zeros((size, size))
        return DynamicsChange(square, jnp.zeros((size, 1 + num_inputs)), square, square[0], square)

    def moved(self, change: DynamicsChange, moves_origin: bool) -> tuple["LinearDynamics", Array]:
        """Also the latents' new origin, which the readout's offset must take up."""
        root, inverse, initial_root = self._roots()
        identity = jnp.eye(len(root))

        def grown(covariance: Square, root: Square, change: Square) -> Square:
            """The square makes it positive definite after any change."""
            change = symmetric(change)
            return covariance + symmetric(root @ (change + change @ change / 2) @ root.T)

        dynamics, drive = self.dynamics + root @ change.dynamics @ inverse, root @ change.drive
        origin = 0 * identity[0]
        if moves_origin:
            origin = jnp.linalg.solve(identity - dynamics, drive[:, 0])
        return LinearDynamics(
            dynamics,
            grown(self.dynamics_noise, root, change.dynamics_noise),
            self.initial_mean + initial_root @ change.initial_mean - origin,
            grown(self.initial_covariance, initial_root, change.initial_covariance),
            self.input_weights + drive[:, 1:],
        ), origin

    def _drive(self, inputs: Inputs) -> Latents:
        return inputs[..., : self.input_weights.shape[1]] @ self.input_weights.T

    def _roots(self) -> tuple[Square, Square, Square]:
        """Of the noise, that one's inverse, and of the initial covariance."""
        root, initial = jnp.linalg.cholesky(
            jnp.stack([self.dynamics_noise, self.initial_covariance])
        )
        return (
            root,
            jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root)), lower=True),
            initial,
        )


def expected_gradient(
    chain: Chain, moments: Moments, inputs: Float[Array, "feature time trial"]
) -> DynamicsChange:
    """Of E[log p(latents)] under a posterior. Each term is white noise times its regressor."""
    begins = 1 if chain.continues is None else ~chain.continues[None]
    first = moments.noise[:, 0] * begins
    later = moments.noise.at[:, 0].add(-first)
    by_input = stacks.summed_outer(later, inputs)
    by_input += jax.scipy.linalg.solve_triangular(
        chain.initial_root[..., 0].T, first @ inputs[:, 0].T
    )
    return DynamicsChange(
        stacks.summed_outer(later, shifted(moments.mean, 1, chain.continues))
        + moments.noise_by_state,
        jnp.column_stack([later.sum((1, 2)), by_input]),
        symmetric(stacks.summed_outer(later, later) - moments.resolved[1]) / 2,
        first.sum(1),
        symmetric(first @ first.T - moments.resolved[0]) / 2,
    )


def _log_normal(noise: Latents, covariance: Square) -> Float[Array, "trial time"]:
    root = jnp.linalg.cholesky(covariance)
    squares = ((noise @ jnp.linalg.inv(root).T) ** 2).sum(-1)
    return -(squares + len(root) * np.log(2 * np.pi)) / 2 - jnp.log(jnp.diagonal(root)).sum()
