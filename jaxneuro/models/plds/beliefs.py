"""What spikes say about the latents: with hindsight, causally, and ahead."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxneuro.latents.linear_dynamics.smoother import Chain, smooth
from jaxneuro.models.plds.bound import Whitened
from jaxneuro.models.plds.params import PLDSParams
from jaxneuro.models.plds.sites import Observations, Pass, Sites, converged, starting_sites
from jaxneuro.numerics import stacks
from jaxneuro.numerics.densities import positive, safe_sqrt
from jaxneuro.numerics.linear import symmetric
from jaxneuro.numerics.sampling import draw


class PLDSPosterior(eqx.Module):
    """Gaussian beliefs about the latents in each bin. Padding reads as a forecast.

    Attributes:
        expected_counts: In a fully exposed bin.
        count_variance: Poisson noise, plus what the uncertainty of the latents adds.
        lag_one_covariance: Cov(x[t + 1], x[t]), from `infer` only.
        samples: Whole paths, from `infer` with a key.
    """

    mean: Float[Array, "trial time latent"]
    covariance: Float[Array, "trial time latent latent"]
    expected_counts: Float[Array, "trial time neuron"]
    count_variance: Float[Array, "trial time neuron"]
    lag_one_covariance: Float[Array, "trial time-1 latent latent"] | None = None
    samples: Float[Array, "sample trial time latent"] | None = None


def settled(model: Whitened) -> tuple[Pass, Sites]:
    emissions = model.emissions
    return converged(
        model.smoother, emissions, starting_sites(emissions.observations, emissions.offset)
    )


def expected_counts(mean: Array, variance: Array, bin_width: float) -> Array:
    """From the moments of the log rates."""
    return positive(bin_width * jnp.exp(mean + variance / 2))


def smoothed(
    params: PLDSParams, model: Whitened, key: PRNGKeyArray | None, num_samples: int
) -> PLDSPosterior:
    emissions, root = model.emissions, model.root
    sites = starting_sites(emissions.observations, emissions.offset)
    result, sites = converged(Partial(smooth, model.chain), emissions, sites)
    moments = result.moments
    assert moments.lagged is not None
    samples = None
    if key is not None:
        draws = jax.vmap(lambda key: _draw(model, sites, key))(jax.random.split(key, num_samples))
        samples = draws.swapaxes(1, 3) @ root.T
    lagged = root @ moments.lagged[:, :, :-1].transpose(3, 2, 0, 1) @ root.T
    return _beliefs(params, *_unwhitened(root, moments.mean, moments.covariance), lagged, samples)


def _draw(model: Whitened, sites: Sites, key: PRNGKeyArray) -> Float[Array, "latent time trial"]:
    """The posterior mean, once the prior and every site are jittered by their own noise."""
    chain, (prior_key, site_key) = model.chain, jax.random.split(key)
    _, num_bins, num_trials = sites.shift.shape
    noise = draw(jax.random.normal, prior_key, (len(chain.dynamics), num_bins, num_trials))
    noise = noise.at[:, 0].set(chain.initial_root[..., 0] @ noise[:, 0])
    jitter = safe_sqrt(sites.precision) * draw(jax.random.normal, site_key, sites.shift.shape)
    smoother = Partial(smooth, chain._replace(drive=chain.drive + noise))
    return model.emissions.run(smoother, sites._replace(shift=sites.shift + jitter)).moments.mean


def filtered(params: PLDSParams, model: Whitened) -> PLDSPosterior:
    """Each bin is inferred alone, with the last bin's belief carried forward as its prior."""
    chain, emissions = model.chain, model.emissions
    counts, duration, seen, inputs = emissions.observations
    size, num_trials = len(chain.dynamics), counts.shape[-1]

    def absorb(prior: tuple[Array, Array], one_bin: tuple) -> tuple:
        (mean, root), (counts, duration, drive) = prior, one_bin
        observations = Observations(counts[:, None], duration[:, None], seen, inputs[:, :1])
        alone = model._replace(
            chain=Chain(chain.dynamics, root, (mean + drive)[:, None]),
            emissions=replace(emissions, observations=observations),
        )
        moments = settled(alone)[0].moments
        mean, covariance = moments.mean[:, 0], moments.covariance[:, 0]
        spread = chain.dynamics @ stacks.unpacked(covariance.T, 1) @ chain.dynamics.T
        root = jnp.moveaxis(jnp.linalg.cholesky(spread + jnp.eye(size)[None]), 0, -1)
        return (chain.dynamics @ mean, root), (mean, covariance)

    start = (jnp.zeros((size, num_trials)), jnp.repeat(chain.initial_root, num_trials, -1))
    by_bin = tuple(series.swapaxes(0, 1) for series in (counts, duration, chain.drive))
    moments = [series.swapaxes(0, 1) for series in jax.lax.scan(absorb, start, by_bin)[1]]
    return _beliefs(params, *_unwhitened(model.root, *moments))


def forecast(
    params: PLDSParams,
    model: Whitened,
    lengths: Int[Array, " trial"],
    inputs: Float[Array, "trial ahead feature"],
) -> PLDSPosterior:
    """From the last bin of each trial. An empty trial starts from the initial distribution."""
    moments, last = settled(model)[0].moments, jnp.maximum(lengths - 1, 0)[None, None]
    ends = (jnp.take_along_axis(series, last, 1) for series in (moments.mean, moments.covariance))
    mean, covariance = (each[:, 0] for each in _unwhitened(model.root, *ends))

    def evolved(mean: Array, covariance: Array) -> tuple[Array, Array]:
        spread = params.dynamics @ covariance @ params.dynamics.T
        return mean @ params.dynamics.T, spread + params.dynamics_noise[None]

    def step_on(belief: tuple[Array, Array], inputs: Array) -> tuple:
        belief = (belief[0] + inputs @ params.input_weights.T, symmetric(belief[1]))
        return evolved(*belief), belief

    mean, covariance = evolved(mean, covariance)
    mean = jnp.where(lengths[:, None] > 0, mean, params.initial_mean[None])
    covariance = jnp.where(lengths[:, None, None] > 0, covariance, params.initial_covariance[None])
    _, beliefs = jax.lax.scan(step_on, (mean, covariance), inputs.swapaxes(0, 1))
    return _beliefs(params, *(each.swapaxes(0, 1) for each in beliefs))


def _unwhitened(root: Array, mean: Array, covariance: Array) -> tuple[Array, Array]:
    """In the basis of the parameters, with trials first."""
    covariance = stacks.unpacked(covariance.T, 2)
    return mean.T @ root.T, symmetric(root @ covariance @ root.T)


def _beliefs(
    params: PLDSParams, mean: Array, covariance: Array, *others: Array | None
) -> PLDSPosterior:
    loadings = params.loadings
    variance = jnp.tensordot(covariance, loadings[:, :, None] * loadings[:, None], ((2, 3), (1, 2)))
    expected = expected_counts(
        mean @ loadings.T + params.offset[None, None], variance, params.bin_width
    )
    return PLDSPosterior(
        mean, covariance, expected, expected + expected**2 * jnp.expm1(variance), *others
    )
