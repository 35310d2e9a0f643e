"""How well expected counts fit: deviance explained, and time rescaling for discrete bins."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.checks import listed, refuse_entries
from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.scores import as_trials, checked_predictions, nonzero
from jaxneuro.numerics.densities import safe_divide, safe_log
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import as_float, is_traced

type Family = Literal["poisson", "bernoulli", "negative_binomial"]

AS_GOOD_AS_POISSON = 1e12
"""Stands in for an infinite dispersion."""


def deviance_explained(
    expected_counts: Any,
    counts_or_trials: Any,
    *,
    family: Family = "poisson",
    dispersion: Any = None,
    per_neuron: bool = False,
) -> Float[Array, "*neuron"]:
    """1 − deviance / the deviance of each neuron's mean count over the scored entries.

    Args:
        expected_counts: For a fully exposed bin, as `model.predict` gives them.
        counts_or_trials: `Trials`, or any counts that `jn.trials` takes. NaN is missing.
        family: The distribution of a count about its mean μ.
        dispersion: The negative binomial's r, in variance μ + μ²/r: one, or one for each neuron.
        per_neuron: Score each neuron by itself. One whose counts never vary gets NaN.
    """
    checked = _checked(expected_counts, counts_or_trials, family, dispersion)
    return _deviance_explained(*checked, family, per_neuron)


@compiled
def _deviance_explained(
    expected: Array, data: Trials, dispersion: Array, family: Family, per_neuron: bool
) -> Float[Array, "*neuron"]:
    scored, exposure, size = data.observed, data.exposure, dispersion[None, None]
    counts = jnp.where(scored, data.counts, 0)

    def log_ratio(outcome: Array, mean: Array) -> Array:
        return outcome * safe_log(outcome / nonzero(mean), 0)

    def half_deviance(expected: Array) -> Array:
        # Hidden predictions go before the logarithm: masking a NaN later leaves a NaN gradient.
        mean = jnp.where(scored, expected, 0) * exposure
        if family == "poisson":
            rest = mean - counts
        elif family == "bernoulli":
            rest = log_ratio(1 - counts, 1 - mean)
        else:
            rest = -(counts + size) * jnp.log1p((counts - mean) / (mean + size))
        return (log_ratio(counts, mean) + rest).sum((0, 1) if per_neuron else None)

    null = safe_divide(counts.sum((0, 1)), exposure.sum((0, 1)), 0)[None, None]
    return 1 - safe_divide(half_deviance(expected), half_deviance(null), jnp.nan)


@dataclass(frozen=True, eq=False)
class TimeRescaling:
    """Each neuron's Kolmogorov-Smirnov test. A neuron that was never observed gets NaN."""

    statistic: Float[np.ndarray, " neuron"]
    p_value: Float[np.ndarray, " neuron"]
    uniforms: list[Float[np.ndarray, " interval"]]
    """Each neuron's rescaled intervals, in order: independent and uniform if the model holds."""


def time_rescaling(
    expected_counts: Any,
    counts_or_trials: Any,
    *,
    key: PRNGKeyArray | None = None,
    family: Family = "poisson",
    dispersion: Any = None,
) -> TimeRescaling:
    """Test whether each neuron's spikes are a unit Poisson process in the model's own time.

    Bins do not say where in them a spike fell, so that is drawn from the model with `key`; leaving
    it out means a fixed one. Other arguments are as in `deviance_explained`. The expected counts
    may depend on past spikes, but not on the neuron's present or future ones.
    """
    from scipy import stats  # Slow to import.

    if is_traced(expected_counts, counts_or_trials, dispersion, key):
        raise TypeError("time_rescaling runs on the host. Call it outside jit, vmap and grad.")
    expected, data, sizes = _checked(expected_counts, counts_or_trials, family, dispersion)
    seed = jax.random.bits(jax.random.key(0) if key is None else key, (4,), "uint32")
    generator = np.random.default_rng(np.asarray(seed))
    columns = (
        np.asarray(array).reshape(-1, data.num_neurons).T
        for array in (data.counts, expected, data.exposure)
    )
    uniforms = []
    for counts, means, exposure, size in zip(*columns, np.asarray(sizes, float), strict=True):
        seen = exposure > 0
        counts, means = counts[seen].astype(int), means[seen].astype(float) * exposure[seen]
        intervals = _rescaled_intervals(counts, means, family, size, generator)
        uniforms.append(-np.expm1(-intervals))
    tests = [stats.kstest(row, "uniform")[:2] if row.size else (np.nan, np.nan) for row in uniforms]
    statistic, p_value = np.array(tests).T
    return TimeRescaling(statistic, p_value, uniforms)


def _rescaled_intervals(
    counts: np.ndarray, means: np.ndarray, family: Family, size: float, rng: np.random.Generator
) -> Float[np.ndarray, " interval"]:
    """The gaps between spikes on a clock that each bin advances by its integrated intensity.

    A Poisson process has no memory, so the clock runs on across trials and missing bins. Starting
    afresh in each trial would lose the long intervals, which short trials cannot hold.
    """
    if counts.size == 0:
        return np.empty(0)
    bins = np.repeat(np.arange(counts.size), counts)
    position = rng.random(bins.size)
    if family == "bernoulli":  # The bin is over at its first spike.
        means[bins] *= position
        spans, position = -np.log1p(-np.minimum(means, np.nextafter(1, 0))), np.ones(bins.size)
    elif family == "negative_binomial":  # Given its gamma gain, the count is Poisson.
        spans = means * rng.gamma(size + counts) / (size + means)
    else:
        spans = means
    clock = np.cumsum(spans)
    spikes = np.sort(clock[bins] - (1 - position) * spans[bins])
    # The last interval is cut short by the end of the data, so its remainder is drawn.
    return np.diff(spikes, prepend=0, append=clock[-1] + rng.exponential())


def _checked(
    expected: Any, counts: Any, family: Family, dispersion: Any
) -> tuple[Float[Array, "trial time neuron"], Trials, Float[Array, " neuron"]]:
    if family not in get_args(Family.__value__):
        raise ValueError(f"family is {family!r}. Give one of {listed(get_args(Family.__value__))}.")
    if (family == "negative_binomial") == (dispersion is None):
        raise ValueError('dispersion= and family="negative_binomial" go together. Give both.')
    data = as_trials(counts)
    if data.real_valued:
        raise ValueError("The data are real-valued, but this measure of fit needs spike counts.")
    expected = checked_predictions(expected, data)
    if family == "bernoulli" and not is_traced(expected, observed := data.observed, data):
        hint = "A Bernoulli bin holds at most one spike. Use narrower bins or another family."
        for name, values in {"counts": data.counts, "expected_counts": expected}.items():
            refuse_entries(name, np.asarray(values), np.asarray((values > 1) & observed), hint)
    sizes = as_float(np.inf if dispersion is None else dispersion)
    positive = is_traced(sizes) or (np.asarray(sizes) > 0).all()
    if sizes.shape not in ((), (data.num_neurons,)) or not positive:
        raise ValueError(
            f"dispersion is {dispersion}. Give one positive number, or {data.num_neurons} of them."
        )
    sizes = jnp.broadcast_to(jnp.minimum(sizes, AS_GOOD_AS_POISSON), (data.num_neurons,))
    return expected, data, sizes
