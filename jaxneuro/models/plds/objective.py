"""The PLDS's ELBO, under weak priors that keep its covariances definite and its dynamics stable.

Each is stated in the basis in which the stationary covariance of the latents is the identity. That
fixes their scale, so that shrinking the loadings cannot be undone by growing the latents.
"""

from collections.abc import Callable
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from jaxneuro.latents.linear_dynamics.information import DynamicsData, dynamics_scoring
from jaxneuro.latents.linear_dynamics.prior import DynamicsChange, Whitened, expected_gradient
from jaxneuro.latents.linear_dynamics.smoother import Moments
from jaxneuro.latents.linear_dynamics.stationary import Square, stationary_covariance
from jaxneuro.models.continuous.elbo import ELBO, Change, Expansion, with_ones
from jaxneuro.models.plds.params import PLDSParams
from jaxneuro.numerics import stacks
from jaxneuro.numerics.densities import positive
from jaxneuro.numerics.linear import restricted


class PLDSObjective(ELBO):
    """`drives` is False for the inputs that go to the readout instead of the latents."""

    pseudo_counts: Float[Array, ""]
    input_precision: Float[Array, " feature"]
    drives: tuple[bool, ...] = eqx.field(static=True)

    @property
    def moves_origin(self) -> bool:
        return not self.frozen.keys() & {"dynamics", "initial_mean", "offset"}

    @property
    def dynamics_data(self) -> DynamicsData:
        in_trial = self.in_trial.T[None].astype(self.inputs.dtype)
        return DynamicsData(
            self.inputs.T,
            in_trial,
            self.pseudo_counts,
            self.input_precision,
            self.regressors.duration,
        )

    def log_prior(self, point: PLDSParams) -> Float[Array, ""]:
        """Without constants: no choice of basis changes it, which makes it improper."""
        stationary, stable = stationary_covariance(point.dynamics, point.dynamics_noise)
        covariances = jnp.stack([stationary, point.dynamics_noise, point.initial_covariance])
        roots = jnp.linalg.cholesky(covariances)
        settled, noise, initial = jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum(1)
        columns = jnp.hstack([roots[2], point.initial_mean[:, None], point.input_weights])
        squares = (jax.scipy.linalg.solve_triangular(roots[0], columns, lower=True) ** 2).sum(0)
        trace, of_initial_mean, of_inputs = jnp.split(
            squares, [len(stationary), len(stationary) + 1]
        )
        total = self.pseudo_counts * (noise - settled)  # ½ κ log det Q
        total += self.pseudo_counts * (
            initial - settled - trace.sum() / 2
        )  # ½ κ (log det V − tr V)
        total -= (of_initial_mean.sum() + self.input_precision @ of_inputs) / 2
        total += self.log_readout_prior(point, stationary)
        return jnp.where(stable | ("dynamics" in self.frozen), total, -jnp.inf)

    def constrained(self, point: PLDSParams) -> PLDSParams:
        if not all(self.drives):
            point = replace(point, input_weights=point.input_weights * np.array([self.drives]))
        return super().constrained(point)

    def free_in_prior(self, point: PLDSParams) -> DynamicsChange:
        free = {name: float(name not in self.frozen) for name in point.prior._fields}
        by_column = [self.moves_origin, *(each * free["input_weights"] for each in self.drives)]
        factors = free | {"drive": jnp.array([by_column], float)}
        zeros = point.prior.no_change()._asdict()
        return DynamicsChange(**{name: zero + factors[name] for name, zero in zeros.items()})

    def moved_prior(self, point: PLDSParams, change: DynamicsChange) -> PLDSParams:
        prior, origin = point.prior.moved(change, self.moves_origin)
        return replace(point, **prior._asdict(), offset=point.offset + point.loadings @ origin)

    def prior_gradient(self, smoother: Whitened, moments: Moments) -> DynamicsChange:
        return expected_gradient(smoother.chain, moments, self.inputs.T)

    def longest_length(self, change: Change) -> Float[Array, ""]:
        """No covariance changes by more than its own size."""
        changes = jnp.stack([change.prior.dynamics_noise, change.prior.initial_covariance])
        return 1 / jnp.maximum(((changes @ changes) ** 2).sum((1, 2)).max() ** 0.25, 1)

    def fisher_scoring(self, at: Expansion) -> Callable[[Change], Change]:
        loadings, totals = at.params.loadings @ at.smoother.root, at.totals
        precision = loadings.T @ (loadings * totals[:, None]) / self.in_trial.sum()
        gradient, free = at.gradient.prior, self.free_in_prior(at.params)
        stationary = whitened_covariance(at)
        on_prior = dynamics_scoring(
            at.smoother.chain.dynamics,
            stationary,
            at.statistics.moments,
            precision,
            gradient,
            free,
            self.dynamics_data,
        )
        on_readout, on_effects = (
            self.readout_scoring(at, _pooled_products(at), stationary),
            self.effect_scoring(at),
        )
        # Offsets that move along the loadings mimic a shift of the latents, so the data resist that
        # little. The origin takes such steps. Where it is held, they are added to the offsets' own.
        shared = jnp.zeros_like(precision)
        if not self.moves_origin and "offset" not in self.frozen:
            shared = self.spectral_density(at.params)(jnp.zeros(1))[0] / self.in_trial.sum()

        def apply(gradient: Change) -> Change:
            step = on_effects(on_readout(gradient))
            together = at.params.loadings @ (shared @ (gradient.offset @ at.params.loadings))
            return step._replace(prior=on_prior(gradient.prior), offset=step.offset + together)

        return apply

    def readout_scoring(
        self, at: Expansion, products: Float[Array, "latent+1 latent+1 neuron"], stationary: Square
    ) -> Callable[[Change], Change]:
        """A Newton step for each neuron's loadings and offset, given its Σ λ [x, 1] [x, 1]ᵀ."""
        free = self.free(at.params)
        curvature = products + block_diag(self.loading_precision * stationary, 0.0)[..., None]
        curvature = curvature.at[-1, -1].add(self.offset_caution(at))
        curvature = restricted(curvature, jnp.vstack([free.loadings.T, free.offset]))
        inverse, _ = stacks.inverse_and_log_determinant(curvature)
        whitening = block_diag(at.smoother.inverse_root, 1.0)

        def apply(gradient: Change) -> Change:
            rows = whitening @ jnp.vstack([gradient.loadings.T, gradient.offset])
            step = stacks.applied(inverse, rows).T @ whitening
            return gradient._replace(loadings=step[:, :-1], offset=step[:, -1])

        return apply


def whitened_covariance(at: Expansion) -> Square:
    """The stationary one, in the smoother's basis."""
    dynamics = at.smoother.chain.dynamics
    return stationary_covariance(dynamics, jnp.eye(len(dynamics)))[0]


def _pooled_products(at: Expansion) -> Float[Array, "latent+1 latent+1 neuron"]:
    """Of the posterior means. Each neuron has its own weighted mean, and all share one spread."""
    regressors, weights = with_ones(at.statistics.moments.mean), at.statistics.weights
    sums = at.statistics.sums.T
    centered = regressors - (sums.sum(1) / sums[-1].sum())[:, None, None]
    spread = stacks.summed_outer(centered * weights, centered) / sums[-1].sum()
    totals = positive(sums[-1])[None, None]
    return sums[:, None] * sums[None] / totals + spread[..., None] * totals
