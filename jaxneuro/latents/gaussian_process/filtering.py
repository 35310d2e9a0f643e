"""The Kalman filter on the kernel's state, in time linear in the length of a trial.

Covariances do not depend on the shifts. Where the precision is the same in every bin, one
recursion therefore serves all trials of all lengths, and all segments of a long one.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxneuro.data.folding import Links
from jaxneuro.latents.gaussian_process.kernel import WHITE, state_change
from jaxneuro.numerics.linear import inverse_and_log_determinant
from jaxneuro.numerics.sampling import draw

type Latents = Float[Array, "trial time latent"]
type Square = Float[Array, "state state"]
_SMOOTH = math.sqrt(1 - WHITE)
_STORED_ENTRIES = 2**24  # Covariance entries to keep for a backward pass, before recomputing.


class Evidence(NamedTuple):
    """What was observed of the latents. Shifts, and precisions by bin, are zero at padding."""

    shifts: Latents
    precision: Float[Array, "latent latent"] | Float[Array, "trial time latent latent"]
    in_trial: Bool[Array, "trial time"]
    links: Links | None = None


class _Estimate(NamedTuple):
    """Several means that share a covariance."""

    means: Float[Array, "row state"]
    covariance: Square


class _Record(NamedTuple):
    """What one bin leaves behind. The log normaliser's gradient in `predicted` comes second."""

    predicted: Float[Array, "row latent"]
    weighted_innovations: Float[Array, "row latent"]
    filtered: Float[Array, "row latent"]
    log_determinant: Float[Array, ""]
    following: _Estimate

    def log_normalizers(self, shifts: Float[Array, "time row latent"]) -> Float[Array, "time row"]:
        fit = (shifts * self.filtered + self.predicted * self.weighted_innovations).sum(-1)
        return (fit - self.log_determinant[..., None]) / 2


def all_trials(change: Square, evidence: Evidence) -> Float[Array, ""]:
    """The log normaliser, with the trials side by side."""
    shifts = evidence.shifts.swapaxes(0, 1)
    _, record = _filter(change, _stationary(change, shifts.shape[1]), shifts, evidence.precision)
    ahead = _one_ahead(evidence).swapaxes(0, 1) * record.predicted
    return jnp.where(evidence.in_trial.T, record.log_normalizers(shifts), 0).sum() + ahead.sum()


def log_prior(timescales: Array, latents: Latents, in_trial: Bool[Array, "trial time"]) -> Array:
    """The log density of the latents: a filter in which the white part is the only noise."""
    change, size = state_change(timescales), len(timescales)
    noise = _process_noise(change)

    def advance(
        estimate: _Estimate, values: Float[Array, "trial latent"]
    ) -> tuple[_Estimate, Array]:
        cross = _SMOOTH * estimate.covariance[:size]
        variances = _SMOOTH * jnp.diagonal(cross) + WHITE
        errors, gain = values - _SMOOTH * estimate.means[:, :size], cross / variances[:, None]
        updated = _Estimate(estimate.means + errors @ gain, estimate.covariance - cross.T @ gain)
        terms = jnp.log(2 * math.pi * variances)[None] + errors**2 / variances[None]
        return _carried_on(updated, change, noise), -terms.sum(-1) / 2

    _, terms = jax.lax.scan(advance, _stationary(change, len(latents)), latents.swapaxes(0, 1))
    return jnp.where(in_trial.T, terms, 0).sum()


def sample_latents(timescales: Array, key: PRNGKeyArray, num_trials: int, num_bins: int) -> Latents:
    change, num_latents = state_change(timescales), len(timescales)
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(_process_noise(change)))
    # Eigenvectors differ in sign from machine to machine, and the symmetric root does not.
    root = vectors * jnp.sqrt(jnp.maximum(values, 0))[None] @ vectors.T
    start_key, smooth_key, white_key = jax.random.split(key, 3)

    def advance(states: Array, noise: Array) -> tuple[Array, Array]:
        return states + (states @ change.T + noise), states[:, :num_latents]

    start = draw(jax.random.normal, start_key, (num_trials, len(change)))
    noise = draw(jax.random.normal, smooth_key, (num_bins, *start.shape)) @ root.T
    smooth = jax.lax.scan(advance, start, noise)[1].swapaxes(0, 1)
    return _SMOOTH * smooth + math.sqrt(WHITE) * draw(jax.random.normal, white_key, smooth.shape)


def _one_ahead(evidence: Evidence) -> Latents:
    """The shifts of the bin after each trial. They are zero, but their slope is its forecast."""
    in_trial = evidence.in_trial
    return jnp.where((jnp.roll(in_trial, 1, 1) & ~in_trial)[..., None], evidence.shifts, 0)


def _stationary(change: Square, num_rows: int) -> _Estimate:
    return _Estimate(jnp.zeros((num_rows, len(change))), jnp.eye(len(change)))


def _process_noise(change: Square) -> Square:
    return -(change + change.T + change @ change.T)


def _carried_on(estimate: _Estimate, change: Square, noise: Square) -> _Estimate:
    """One bin later. The covariance is built in halves, so that it stays exactly symmetric."""
    moved = change @ estimate.covariance
    half = (estimate.covariance + noise + moved @ change.T) / 2 + moved
    return _Estimate(estimate.means + estimate.means @ change.T, half + half.T)


def _filter(
    change: Square, start: _Estimate, shifts: Float[Array, "time row latent"], precision: Array
) -> tuple[_Estimate, _Record]:
    """The Kalman filter. `precision` is one matrix, or one for each bin."""
    size, noise = shifts.shape[-1], _process_noise(change)

    def advance(
        estimate: _Estimate, inputs: tuple[Array, Array | None]
    ) -> tuple[_Estimate, _Record]:
        shift, own = inputs
        seen = precision if own is None else own
        cross = _SMOOTH * estimate.covariance[:size]
        variance = _SMOOTH * cross[:, :size] + WHITE * jnp.eye(size)
        discount, log_determinant = inverse_and_log_determinant(jnp.eye(size) + seen @ variance)

        predicted = _SMOOTH * estimate.means[:, :size]
        weighted_innovations = (shift - predicted @ seen) @ discount.T
        means = estimate.means + weighted_innovations @ cross
        covariance = estimate.covariance - cross.T @ (discount @ seen @ cross)
        following = _carried_on(_Estimate(means, covariance), change, noise)
        return following, _Record(
            predicted,
            weighted_innovations,
            predicted + weighted_innovations @ variance,
            log_determinant,
            following,
        )

    return jax.lax.scan(advance, start, (shifts, precision if precision.ndim == 3 else None))


def by_segments(timescales: Array, evidence: Evidence, length: int) -> Float[Array, ""]:
    """Filter all segments side by side, as if each began at a known state of zero.

    Extra rows that begin at the unit vectors show how everything depends on that state. Each
    segment then acts as one observation of its first state, and a short filter joins them. Rows
    with `links` are segments already.
    """
    change, links = state_change(timescales), evidence.links
    num_trials, size = len(evidence.in_trial) if links is None else 1, len(change)
    shifts, ahead, in_trial = (
        jax.lax.collapse(_cut(values, length), 0, 2).swapaxes(0, 1)
        for values in (evidence.shifts, _one_ahead(evidence), evidence.in_trial)
    )
    known = _Estimate(jnp.eye(size + in_trial.shape[1], size), jnp.zeros((size, size)))
    ends, record = _filter(
        change, known, jnp.pad(shifts, ((0, 0), (size, 0), (0, 0))), evidence.precision
    )

    responses, lengths = record.predicted[:, :size], in_trial.sum(0)
    precisions = jnp.cumsum(-responses @ record.weighted_innovations[:, :size].swapaxes(1, 2), 0)
    precisions = jnp.pad(precisions, ((1, 0), (0, 0), (0, 0)))
    record = _Record(*(rows[:, size:] for rows in record[:3]), *record[3:])  # type: ignore[call-arg, arg-type]
    first_shifts = jnp.einsum(
        "tsl,trl->rs", responses, record.weighted_innovations * in_trial[..., None] + ahead
    )
    within = jnp.where(in_trial, record.log_normalizers(shifts), 0).sum()
    within += (ahead * record.predicted).sum()

    # A segment that begins at the state x leaves the next at Normal(x @ transfer + end, noise).
    shared, own = (ends.means[:size], ends.covariance), (ends.means[size:],)
    if links is not None:
        shared, own = (), _across_links(timescales, record.following, lengths, links)  # type: ignore[assignment]

    def join(estimate: tuple[Array, Square], segment: tuple) -> tuple:
        (mean, covariance), (shift, seen, end, transfer, noise) = estimate, (*segment, *shared)
        discount, log_determinant = inverse_and_log_determinant(jnp.eye(size) + seen @ covariance)
        weighted_innovation = discount @ (shift - seen @ mean)
        filtered = mean + covariance @ weighted_innovation
        carried = transfer.T @ covariance @ discount @ transfer
        following = (filtered @ transfer + end, (carried + carried.T) / 2 + noise)
        return following, (shift @ filtered + mean @ weighted_innovation - log_determinant) / 2

    def of_trial(segments: tuple) -> Array:
        return jax.lax.scan(join, (jnp.zeros(size), jnp.eye(size)), segments)[1].sum()

    segments = (first_shifts, precisions[lengths], *own)
    by_trial = jax.tree.map(lambda rows: rows.reshape(num_trials, -1, *rows.shape[1:]), segments)
    return within + jax.vmap(of_trial)(by_trial).sum()


def _across_links(
    timescales: Array, following: _Estimate, lengths: Array, links: Links
) -> tuple[Array, Array, Array]:
    """Each row's end, transfer and noise: through its bins, and over any gap to the next row."""
    size, last = following.covariance.shape[-1], jnp.maximum(lengths - 1, 0)
    gaps = jnp.roll(links.places, -1) - links.places - lengths
    changes = jax.vmap(state_change)(timescales[None] / jnp.maximum(gaps, 1)[:, None])
    changes = jnp.where((gaps > 0)[:, None, None], changes, 0)
    # A new trial forgets the last one.
    changes = jnp.where(jnp.roll(links.continues, -1)[:, None, None], changes, -jnp.eye(size)[None])
    ends = following.means[last, size + jnp.arange(len(last))]
    means = jnp.concatenate([ends[:, None], following.means[last, :size]], 1)
    means, noise = jax.vmap(lambda each, change: _carried_on(each, change, _process_noise(change)))(
        _Estimate(means, following.covariance[last]), changes
    )
    return means[:, 0], means[:, 1:], noise


def bin_by_bin(change: Square, evidence: Evidence) -> Float[Array, ""]:
    """Each trial needs its own covariances. They are recomputed in pieces, to bound memory."""
    num_bins = evidence.in_trial.shape[1]
    length = num_bins if num_bins <= 256 else math.isqrt(num_bins)

    def of_piece(estimate: _Estimate, piece: tuple[Array, Array]) -> tuple[_Estimate, Array]:
        estimate, record = _filter(change, estimate, *piece)
        return estimate, record.log_normalizers(piece[0]).sum()

    def of_trial(pieces: tuple[Array, Array]) -> Array:
        return jax.lax.scan(jax.checkpoint(of_piece), _stationary(change, 1), pieces)[1].sum()

    if evidence.in_trial.size * change.size <= _STORED_ENTRIES:
        trials = (evidence.shifts[:, :, None], evidence.precision)
        return jax.vmap(of_piece, (None, 0))(_stationary(change, 1), trials)[1].sum()
    pieces = (_cut(evidence.shifts[:, :, None], length), _cut(evidence.precision, length))
    batch_size = min(len(pieces[0]), max(1, _STORED_ENTRIES // (length * change.size)))
    # Empty trials fill the last batch, so that it needs no program of its own.
    filler = [(0, -len(pieces[0]) % batch_size)] + [(0, 0)] * 4
    batches = jax.tree.map(lambda values: jnp.pad(values, filler), pieces)
    return jax.lax.map(of_trial, batches, batch_size=batch_size).sum()


def _cut(
    values: Float[Array, "trial time *rest"], length: int
) -> Float[Array, "trial piece length *rest"]:
    padding = [(0, 0), (0, -values.shape[1] % length)] + [(0, 0)] * (values.ndim - 2)
    return jnp.pad(values, padding).reshape(len(values), -1, length, *values.shape[2:])
