"""What spikes say about the latents: with hindsight, causally, and ahead."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxneuro.latents.linear_dynamics.blocks import Marginal
from jaxneuro.latents.linear_dynamics.prior import Whitened
from jaxneuro.latents.linear_dynamics.smoother import Chain, smooth
from jaxneuro.latents.sites import Emissions, Observations, Pass, Sites, converged
from jaxneuro.models.plds.params import PLDSParams
from jaxneuro.numerics import stacks
from jaxneuro.numerics.densities import safe_sqrt
from jaxneuro.numerics.linear import symmetric
from jaxneuro.numerics.sampling import draw


class PLDSPosterior(eqx.Module):
    """A Gaussian over the latents in each bin. Padding reads as a forecast.

    Attributes:
        expected_counts: In a fully exposed bin. Of real values, their mean.
        count_variance: A count's own noise, plus what the uncertainty of the latents adds.
        lag_one_covariance: Cov(x[t + 1], x[t]), from `infer` only.
        samples: Whole paths, from `infer` with a key.
    """

    mean: Float[Array, "trial time latent"]
    covariance: Float[Array, "trial time latent latent"]
    expected_counts: Float[Array, "trial time neuron"]
    count_variance: Float[Array, "trial time neuron"]
    lag_one_covariance: Float[Array, "trial time-1 latent latent"] | None = None
    samples: Float[Array, "sample trial time latent"] | None = None


def smoothed(
    prior: Whitened, emissions: Emissions, key: PRNGKeyArray | None, num_samples: int
) -> PLDSPosterior:
    result, sites = converged(Partial(smooth, prior.chain), emissions, None)
    moments, root, samples = result.moments, prior.root, None
    if key is not None:
        keys = jax.random.split(key, num_samples)
        samples = (
            jax.vmap(lambda key: _draw(prior.chain, emissions, result, sites, key).T)(keys) @ root.T
        )
    lagged = root @ moments.lagged[:, :, :-1].transpose(3, 2, 0, 1) @ root.T
    posterior = _posterior(root, emissions, Marginal(moments.mean, moments.covariance))
    return replace(posterior, lag_one_covariance=lagged, samples=samples)


def _draw(
    chain: Chain, emissions: Emissions, result: Pass, sites: Sites, key: PRNGKeyArray
) -> Float[Array, "latent time trial"]:
    """The posterior mean, once the prior and every site are jittered by their own noise."""
    (prior_key, site_key), (_, num_bins, num_trials) = jax.random.split(key), sites.shift.shape
    noise = draw(jax.random.normal, prior_key, (len(chain.dynamics), num_bins, num_trials))
    noise = noise.at[:, 0].set(chain.initial_root[..., 0] @ noise[:, 0])
    deviations = safe_sqrt(jnp.maximum(result.precision, 0))
    jitter = deviations * draw(jax.random.normal, site_key, deviations.shape)
    shift = sites.shift + stacks.mixed(emissions.loadings.T, jitter)
    return smooth(chain._replace(drive=chain.drive + noise), sites.precision, shift).mean


def filtered(prior: Whitened, emissions: Emissions) -> PLDSPosterior:
    """Each bin is inferred alone, with the last bin's posterior carried forward as its prior."""
    chain, (values, fraction, seen) = prior.chain, emissions.observations
    size, (num_neurons, num_bins, num_trials) = len(chain.dynamics), values.shape

    def absorb(predicted: tuple[Array, Array], one_bin: tuple) -> tuple:
        (mean, root), (values, fraction, baseline, drive) = predicted, one_bin
        observations = Observations(values[:, None], fraction[:, None], seen)
        alone = replace(emissions, observations=observations, baseline=baseline[:, None])
        smoother = prior._replace(chain=Chain(chain.dynamics, root, (mean + drive)[:, None]))
        moments = converged(smoother, alone, None)[0].moments
        mean, covariance = moments.mean[:, 0], moments.covariance[:, 0]
        spread = chain.dynamics @ stacks.unpacked(covariance.T, 1) @ chain.dynamics.T
        root = jnp.moveaxis(jnp.linalg.cholesky(spread + jnp.eye(size)[None]), 0, -1)
        return (chain.dynamics @ mean, root), (mean, covariance)

    baseline = emissions.baseline
    baseline = jnp.broadcast_to(baseline, (num_neurons, num_bins, baseline.shape[-1]))
    start = (jnp.zeros((size, num_trials)), jnp.repeat(chain.initial_root, num_trials, -1))
    by_bin = tuple(series.swapaxes(0, 1) for series in (values, fraction, baseline, chain.drive))
    moments = (series.swapaxes(0, 1) for series in jax.lax.scan(absorb, start, by_bin)[1])
    return _posterior(prior.root, emissions, Marginal(*moments))


def forecast(
    params: PLDSParams,
    prior: Whitened,
    emissions: Emissions,
    lengths: Int[Array, " trial"],
    inputs: Float[Array, "trial ahead feature"],
) -> PLDSPosterior:
    """From the last bin of each trial. An empty trial starts from the initial distribution."""
    moments = converged(prior, emissions, None)[0].moments
    last = jnp.maximum(lengths - 1, 0)[None, None]
    ends = (jnp.take_along_axis(series, last, 1) for series in (moments.mean, moments.covariance))
    mean, covariance = (each[:, 0] for each in _unwhitened(prior.root, Marginal(*ends)))

    def evolved(mean: Array, covariance: Array) -> tuple[Array, Array]:
        spread = params.dynamics @ covariance @ params.dynamics.T
        return mean @ params.dynamics.T, spread + params.dynamics_noise[None]

    def step_on(ahead: tuple[Array, Array], inputs: Array) -> tuple:
        mean, covariance = ahead[0] + inputs @ params.input_weights.T, symmetric(ahead[1])
        return evolved(mean, covariance), (mean.T, stacks.packed(covariance.T))

    mean, covariance = evolved(mean, covariance)
    mean = jnp.where(lengths[:, None] > 0, mean, params.initial_mean[None])
    covariance = jnp.where(lengths[:, None, None] > 0, covariance, params.initial_covariance[None])
    _, series = jax.lax.scan(step_on, (mean, covariance), inputs.swapaxes(0, 1))
    baseline = params.baseline(inputs, lengths[:, None] + jnp.arange(inputs.shape[1])[None])
    ahead = replace(emissions, loadings=params.loadings, baseline=baseline.T)
    moments = Marginal(*(each.swapaxes(0, 1) for each in series))
    return _posterior(jnp.eye(len(prior.root)), ahead, moments)


def _unwhitened(root: Array, moments: Marginal) -> tuple[Array, Array]:
    """In the basis of the parameters, with trials first."""
    covariance = stacks.unpacked(moments.covariance.T, 2)
    return moments.mean.T @ root.T, symmetric(root @ covariance @ root.T)


def _posterior(root: Array, emissions: Emissions, moments: Marginal) -> PLDSPosterior:
    likelihood, predictor = emissions.likelihood, emissions.predictor(moments)
    variance = likelihood.expected_variance(*predictor, emissions.log_dispersion)
    return PLDSPosterior(
        *_unwhitened(root, moments), likelihood.expected_mean(*predictor).T, variance.T
    )
