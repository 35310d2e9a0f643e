"""The posterior of a linear-Gaussian chain that is multiplied by one Gaussian site in each bin.

    x[0] = drive[0] + initial_root @ w[0]
    x[t] = dynamics @ x[t − 1] + drive[t] + w[t],    w ~ Normal(0, I)
    site(x[t]) = exp(shift[t] · x[t] − ½ x[t] · precision[t] x[t])

A backward pass gathers what the future says of each x[t], and a forward pass spreads the moments.
Both only add positive terms and invert I + (a precision), so tiny noise does no harm in float32.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.latents.linear_dynamics import blocks
from jaxneuro.latents.linear_dynamics.blocks import Marginal, Site
from jaxneuro.numerics import stacks
from jaxneuro.numerics.stacks import Matrices, Vectors, applied, product, transposed

type Series = Float[Array, "latent time trial"]
type Triangles = Float[Array, "triangle time trial"]


class Chain(NamedTuple):
    """The prior, in the basis in which the noise of a transition is white.

    `continues` is True for a trial that is only the next part of the one before.
    """

    dynamics: Float[Array, "latent latent"]
    initial_root: Float[Array, "latent latent #trial"]
    drive: Float[Array, "latent time #trial"]
    continues: Bool[Array, " trial"] | None = None


class Moments(NamedTuple):
    """The posterior. Whatever a compiled caller does not use is never computed.

    Attributes:
        lagged: Cov(x[t + 1], x[t]). The last looks one bin ahead.
        noise: E[w].
        divergence: From the prior, in nats.
        noise_by_state: Cov(w[t], x[t − 1]), summed over trials and t > 0.
        resolved: I − Cov(w[t]), summed over trials, for t = 0 and for t > 0.
    """

    mean: Series
    covariance: Triangles
    lagged: Float[Array, "latent latent time trial"] | None
    noise: Series
    divergence: Float[Array, " trial"]
    noise_by_state: Float[Array, "latent latent"]
    resolved: Float[Array, "2 latent latent"]


class _Conditional(NamedTuple):
    """Given the last state x, w ~ Normal(weighted_innovation − gain @ dynamics @ x, covariance).

    The gain is I − covariance. Its diagonal is kept apart, since subtracting would lose it.
    """

    covariance: Matrices
    gain_diagonal: Vectors
    weighted_innovation: Vectors
    log_determinant: Float[Array, " trial"]

    @property
    def gain(self) -> Matrices:
        on_diagonal = stacks.identity_like(self.covariance) == 1
        return jnp.where(on_diagonal, self.gain_diagonal[None], -self.covariance)


def smooth(chain: Chain, precision: Triangles, shift: Series) -> Moments:
    """Linear in the bins. Long trials are cut into blocks, which run side by side.

    A precision with one trial is that of all trials, whose covariances are then found only once.
    """
    (size, num_bins, num_trials), continues = shift.shape, chain.continues
    sharing = num_trials // precision.shape[-1]
    whole_trials = sharing > 1 or continues is not None
    cut = blocks.Cut(num_bins, 1) if whole_trials else blocks.Cut.of(num_bins, num_trials)
    drive = jnp.broadcast_to(chain.drive, shift.shape)
    onward = cut.split(shifted(drive, -1, continues))
    sites = (cut.split(precision), cut.split(shift))
    # Whether each block follows on from the last.
    joined = continues if continues is not None else jnp.arange(cut.num_blocks) > 0

    future = Site(jnp.zeros((size, size, sites[0].shape[-1])), jnp.zeros(onward.shape[1:]))
    if len(joined) > 1:
        own, steps = _backward(chain.dynamics, future, sites, onward)
        future, crossings = blocks.futures(joined, own, _across(chain.dynamics, steps, onward))
    whole, steps = _backward(chain.dynamics, future, sites, onward)

    whole = jax.tree.map(lambda lanes: lanes[..., :num_trials], whole)
    start, first = update(drive[:, 0], chain.initial_root, whole)
    if len(joined) > 1:
        start = blocks.starts(joined, start, crossings)
    series, by_state, resolved = _forward(chain.dynamics, start, steps, onward)
    mean, covariance, lagged, noise, divergence = map(cut.join, series)

    begins = jnp.ones(1) if continues is None else ~continues
    of_first = stacks.total(first.weighted_innovation**2 - first.gain_diagonal)
    divergence = divergence.sum(0) + begins * (of_first + first.log_determinant) / 2
    noise = shifted(noise, 1, continues).at[:, 0].add(begins[None] * first.weighted_innovation)
    return Moments(
        mean,
        covariance,
        lagged,
        noise,
        divergence if continues is None else divergence.sum(keepdims=True),
        sharing * by_state,
        sharing * jnp.stack([(first.gain * begins[None, None]).sum(-1), resolved]),
    )


def shifted(series: Series, by: int, continues: Bool[Array, " trial"] | None) -> Series:
    """One bin later or, by −1, earlier. Zeros come in from beyond a trial's ends."""
    edge = jnp.zeros_like(series[:, :1])
    if continues is not None and by > 0:
        edge = jnp.roll(series[:, -1:], 1, 2) * continues[None, None]
    elif continues is not None:
        edge = jnp.roll(series[:, :1] * continues[None, None], -1, 2)
    return jnp.concatenate([edge, series[:, :-1]] if by > 0 else [series[:, 1:], edge], 1)


def update(mean: Vectors, root: Matrices, site: Site) -> tuple[Marginal, _Conditional]:
    """The posterior of x = mean + root @ w under one site, and that of w."""
    noise = _condition(
        Site(
            product(transposed(root), product(site.precision, root)),
            applied(transposed(root), site.shift - applied(site.precision, mean)),
        )
    )
    covariance = product(root, product(noise.covariance, transposed(root)))
    return Marginal(mean + applied(root, noise.weighted_innovation), covariance), noise


def _condition(site: Site) -> _Conditional:
    """White noise, given a site on it."""
    precision = site.precision + stacks.identity_like(site.precision)
    covariance, log_determinant = stacks.inverse_and_log_determinant(precision)
    variances = stacks.diagonal(covariance)
    gains = jnp.where(variances < 0.5, 1 - variances, stacks.total(covariance * site.precision))
    return _Conditional(covariance, gains, applied(covariance, site.shift), log_determinant)


def _backward(
    dynamics: Array, future: Site, sites: tuple[Array, Array], onward: Array
) -> tuple[Site, _Conditional]:
    """All that is known of the first bin, and the transition out of each bin."""

    def step_back(future: Site, inputs: tuple) -> tuple[Site, _Conditional]:
        (precision, shift), drive = inputs
        step = _condition(future)
        step = step._replace(
            weighted_innovation=step.weighted_innovation - applied(step.gain, drive)
        )
        from_future = stacks.mixed(dynamics.T, stacks.mixed_columns(dynamics.T, step.gain))
        precision = stacks.unpacked(precision) + from_future
        return Site(precision, shift + dynamics.T @ step.weighted_innovation), step

    return jax.lax.scan(step_back, future, (sites, onward), reverse=True)


def _forward(
    dynamics: Array, start: Marginal, steps: _Conditional, onward: Array
) -> tuple[tuple[Array, ...], Array, Array]:
    def step_on(carry: tuple, inputs: tuple[_Conditional, Vectors]) -> tuple:
        ((mean, covariance), by_state, resolved), (step, drive) = carry, inputs
        predicted, gain = dynamics @ mean, step.gain
        noise = step.weighted_innovation - applied(gain, predicted)
        crossed = stacks.mixed(dynamics, covariance)
        spread = stacks.mixed_columns(dynamics, crossed)
        explained = product(spread, gain)
        following = product(step.covariance, spread - explained) + step.covariance
        # The noise's own moments would be lost in differences of the states' when it is tiny.
        by_state -= stacks.summed_product(gain, crossed)
        resolved += gain.sum(-1) - stacks.summed_product(gain, explained)
        trace = stacks.total(step.gain_diagonal - stacks.total(explained * gain))
        divergence = (stacks.total(noise**2) + step.log_determinant - trace) / 2
        lagged = product(step.covariance, crossed)
        outputs = (mean, stacks.packed(covariance), lagged, noise, divergence)
        return (Marginal(predicted + drive + noise, following), by_state, resolved), outputs

    zeros = jnp.zeros_like(dynamics)
    (_, by_state, resolved), series = jax.lax.scan(step_on, (start, zeros, zeros), (steps, onward))
    return series, by_state, resolved


def _across(dynamics: Array, steps: _Conditional, onward: Array) -> blocks.Transition:
    """From the first bin of each block to the first of the next, given the sites within."""

    def step_back(later: blocks.Transition, inputs: tuple[_Conditional, Vectors]) -> tuple:
        step, drive = inputs
        kept = product(later.matrix, step.covariance)
        return blocks.Transition(
            stacks.mixed_columns(dynamics.T, kept),
            later.offset + applied(later.matrix, drive + step.weighted_innovation),
            later.noise + product(kept, transposed(later.matrix)),
        ), None

    zeros = jnp.zeros(steps.covariance.shape[1:])
    still = blocks.Transition(zeros + stacks.identity_like(zeros), zeros[0], zeros)
    return jax.lax.scan(step_back, still, (steps, onward), reverse=True)[0]
