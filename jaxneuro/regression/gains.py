"""What a neuron's changing gain, from trial to trial and in slow drift, does to its estimates.

A sandwich sees neither: a rare condition's own few residuals are fitted away, and so is any drift
that a slow feature can mimic. Here both are modelled as random log gains, whose sizes are read from
the residuals of all trials. In axes that whiten the Laplace posterior, a gain δ on a stretch of
bins moves the estimate by δ g, where g sums the stretch's features weighted by their information.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxneuro.numerics.densities import positive, safe_divide

type Square = Float[Array, "axis axis"]

_MOST_COSINES = 48
# The drifts considered: memories as shares of the recording, and standard deviations of log gain.
_MEMORIES, _DEVIATIONS = (0.02, 0.1, 1.0), (0.03, 0.07, 0.14, 0.25, 0.4, 0.8)
_CHANCE_OF_NO_DRIFT = 0.2
_PRIOR_NEURONS, _PRIOR_STRETCHES = 4, 2
_POOLING_STEPS = 30


class Stretches(NamedTuple):
    """Sums over trials or blocks: g, the information about the gain, and its score."""

    loadings: Float[Array, "stretch axis"]
    information: Float[Array, " stretch"]
    residuals: Float[Array, " stretch"]

    @property
    def typical(self) -> Float[Array, ""]:
        return positive(self.information.sum() / jnp.maximum((self.information > 0).sum(), 1))

    @property
    def unfitted(self) -> Float[Array, " stretch"]:
        """The variance of each residual if the model is right."""
        return jnp.maximum(self.information - (self.loadings**2).sum(1), 0)

    def centered(self) -> Float[Array, "stretch axis"]:
        """The mean gain is part of the bias."""
        shares = safe_divide(self.information, self.information.sum(), 0.0)
        return self.loadings - jnp.outer(shares, self.loadings.sum(0))


def _trial_gains(trials: Stretches) -> tuple[Square, Square, Float[Array, ""]]:
    """The covariance from within trials, that from between them, and the latter's dof."""
    information, unfitted, loadings = trials.information, trials.unfitted, trials.centered()
    weights = 1 / (information + trials.typical)
    excess = weights @ (trials.residuals**2 - unfitted)
    dof = safe_divide((weights @ unfitted) ** 2, weights**2 @ (information * unfitted), 0.0)
    variance = jnp.where(dof > 0.5, excess / positive(weights @ (information * unfitted)), 0)
    plain = safe_divide(jnp.ones(()), information, 0.0)
    within = jnp.eye(loadings.shape[1]) - loadings.T @ (plain[:, None] * loadings)
    return within, loadings.T @ (jnp.maximum(plain + variance, 0)[:, None] * loadings), dof


class Drift(NamedTuple):
    """Drift is a sum of cosines over the recording. Each hypothesis gives their variances.

    Attributes:
        loadings: How far each cosine moves the estimate.
        slow: The same for the two slowest, at one standard error of each.
        noise: The variance of the blocks' other noise, over the model's. It scales the drift too.
    """

    loadings: Float[Array, "*neuron cosine axis"]
    slow: Float[Array, "*neuron 2 axis"]
    log_likelihoods: Float[Array, "*neuron hypothesis"]
    noise: Float[Array, "*neuron hypothesis"]


def drift_of(blocks: Stretches, times: Float[Array, " stretch"]) -> Drift:
    """By restricted likelihood. `times` are the blocks' middles, from 0 to 1."""
    orders = 1 + jnp.arange(min(len(times), _MOST_COSINES))
    cosines = jnp.cos(jnp.pi * jnp.outer(times, orders))
    cosines *= (orders < (blocks.information > 0).sum())[None]
    # A stray spike where hardly any were expected must not pass for boundless noise.
    variances = blocks.information + 0.05 * blocks.typical
    shares = blocks.information / variances
    fitted = cosines.T @ (blocks.loadings * shares[:, None])
    curvature = cosines.T @ (cosines * (shares * blocks.information)[:, None]) - fitted @ fitted.T
    curvature += 1e-4 * blocks.information.sum() * jnp.eye(len(orders))  # Against rounding.
    scores = cosines.T @ (shares * blocks.residuals)
    squares = (blocks.residuals**2 / variances).sum()
    dof = (blocks.unfitted / variances).sum() + _PRIOR_STRETCHES

    def under(deviations: Array) -> tuple[Array, Array]:
        root = jnp.linalg.cholesky(
            jnp.eye(len(orders)) + jnp.outer(deviations, deviations) * curvature
        )
        explained = jax.scipy.linalg.solve_triangular(root, deviations * scores, lower=True)
        left = jnp.maximum(squares - explained @ explained, 0) + _PRIOR_STRETCHES
        return -jnp.log(jnp.diagonal(root)).sum() - dof / 2 * jnp.log(left), left / dof

    loadings = cosines.T @ blocks.centered()
    slow = loadings[:2] * jax.lax.rsqrt(positive(blocks.information @ cosines[:, :2] ** 2))[:, None]
    return Drift(loadings, slow, *jax.vmap(under)(jnp.sqrt(_spectra(len(orders)))))


class Gains(NamedTuple):
    """The estimate's covariance under random gains is `within` + `between`.

    Attributes:
        between: The part that is estimated, with `dof` degrees of freedom.
        slow: As in `Drift`.
        swamped: The probability that drift outweighs all other noise along the slowest cosine.
    """

    within: Float[Array, "*neuron axis axis"]
    between: Float[Array, "*neuron axis axis"]
    dof: Float[Array, "*neuron"]
    slow: Float[Array, "*neuron 2 axis"]
    swamped: Float[Array, "*neuron"]


def pooled_gains(trials: Stretches, drift: Drift) -> Gains:
    """From a population's sums.

    One neuron's residuals say little of drift, so how common each kind is comes from all, by EM.
    """
    spectra = _spectra(drift.loadings.shape[1])
    others = (1 - _CHANCE_OF_NO_DRIFT) / (len(spectra) - 1)
    prior = jnp.full(len(spectra), others).at[0].set(_CHANCE_OF_NO_DRIFT)
    usable = jnp.isfinite(drift.log_likelihoods).all(1, keepdims=True)
    log_likelihoods = jnp.where(usable, drift.log_likelihoods, 0)

    def posteriors(weights: Array) -> Array:
        return jax.nn.softmax(log_likelihoods + jnp.log(weights)[None], 1)

    def update(_: int, weights: Array) -> Array:
        return posteriors(weights).sum(0) + _PRIOR_NEURONS * prior

    weights = jax.lax.fori_loop(0, _POOLING_STEPS, update, prior)
    # Each neuron's own evidence counts once.
    of_others = update(0, weights)[None] - posteriors(weights)
    chances = jax.nn.softmax(log_likelihoods + jnp.log(positive(of_others)), 1)
    variances = (chances * drift.noise) @ spectra
    within, between, dof = jax.vmap(_trial_gains)(trials)
    between += drift.loadings.mT @ (variances[..., None] * drift.loadings)
    swamped = (chances * (jnp.outer(trials.information.sum(1) / 2, spectra[:, 0]) > 1)).sum(1)
    return Gains(within, between, dof, drift.slow, swamped)


def _spectra(num_cosines: int) -> Float[Array, "hypothesis cosine"]:
    """No drift, and then each size of Ornstein-Uhlenbeck process and of smooth trend."""
    orders = 1.0 + np.arange(_MOST_COSINES)
    shapes = np.vstack([1 / (1 + (np.pi * np.outer(_MEMORIES, orders)) ** 2), orders**-4])
    spectra = np.multiply.outer(np.square(_DEVIATIONS), 2 * shapes / shapes.sum(1, keepdims=True))
    spectra = np.vstack([np.zeros(_MOST_COSINES), spectra.reshape(-1, _MOST_COSINES)])
    return jnp.asarray(spectra[:, :num_cosines], float)
