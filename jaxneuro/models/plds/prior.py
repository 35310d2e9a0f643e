"""Weak priors that keep the covariances positive definite and the dynamics stable.

Each is stated in the basis in which the stationary covariance of the latents is the identity. That
fixes their scale, so that shrinking the loadings cannot be undone by growing the latents.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxneuro.latents.linear_dynamics.stationary import stationary_covariance
from jaxneuro.models.gamma_poisson import DEFAULT_CONCENTRATION, DEFAULT_RATE
from jaxneuro.models.plds.params import PLDSParams


class Prior(NamedTuple):
    """The hyperparameters, scaled for the number of latents and the size of the inputs."""

    pseudo_counts: Float[Array, ""]
    loading_precision: Float[Array, ""]
    input_precision: Float[Array, " feature"]

    def log_density(self, params: PLDSParams, *, must_be_stable: bool) -> Float[Array, ""]:
        """Without constants: no choice of basis changes it, which makes it improper."""
        stationary, stable = stationary_covariance(params.dynamics, params.dynamics_noise)
        covariances = jnp.stack([stationary, params.dynamics_noise, params.initial_covariance])
        roots = jnp.linalg.cholesky(covariances)
        log_volumes = jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum(1)
        log_ratio = log_volumes[1] + log_volumes[2] - 2 * log_volumes[0]
        columns = jnp.hstack([roots[2], params.initial_mean[:, None], params.input_weights])
        squares = (jax.scipy.linalg.solve_triangular(roots[0], columns, lower=True) ** 2).sum(0)
        weights = jnp.hstack(
            [jnp.full(len(stationary), self.pseudo_counts), 1, self.input_precision]
        )
        of_loadings = self.loading_precision * ((params.loadings @ roots[0]) ** 2).sum()
        offset = params.offset
        of_offset = ((DEFAULT_CONCENTRATION - 1) * offset - DEFAULT_RATE * jnp.exp(offset)).sum()
        total = self.pseudo_counts * log_ratio - (weights @ squares + of_loadings) / 2 + of_offset
        return jnp.where(stable | (not must_be_stable), total, -jnp.inf)
