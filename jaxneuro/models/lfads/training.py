"""Gradient steps for LFADS, and the validation that chooses among them.

A state's `posterior` is a running average of the weights. That is what is judged and returned.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxneuro.data.trials import Trials
from jaxneuro.models.lfads.losses import Corruption, training_terms
from jaxneuro.models.lfads.network import Network
from jaxneuro.models.protocol import Info, State
from jaxneuro.numerics.moments import fingerprints
from jaxneuro.numerics.tracing import in_any_lane, select

if TYPE_CHECKING:
    from jaxneuro.models.lfads.model import LFADS

_WARMUP_STEPS = 30
_LONGEST_GAP = 50
_AVERAGED_STEPS = 200
_BINS_PER_BATCH = 2240
_LARGEST_GRADIENT = 0.1


class Trainer(eqx.Module):
    """All that continues a run exactly, beside the current weights.

    Attributes:
        moments: The leaves of the optimiser's state, whose tree need not be saved with them.
        key_data: Each step's randomness comes from this key and the step's number.
        due: The step at which to validate next.
        best, best_step: The highest validation objective so far, and when it came.
        fingerprint: Of the data, to which `best` belongs.
    """

    moments: tuple[Array, ...]
    key_data: UInt32[Array, "..."]
    step: Int[Array, ""]
    due: Int[Array, ""]
    best: Float[Array, ""]
    best_step: Int[Array, ""]
    num_skipped: Int[Array, ""]
    fingerprint: UInt32[Array, " neuron"]


def new_trainer(model: "LFADS", network: Network, data: Trials, key: PRNGKeyArray) -> Trainer:
    zero, moments = jnp.array(0, jnp.int32), jax.tree.leaves(_optimizer(model).init(network))
    best = jnp.array(-jnp.inf, float)
    return Trainer(
        tuple(moments),
        jax.random.key_data(key),
        zero,
        zero,
        best,
        zero,
        zero,
        _fingerprint(data),
    )


def _fingerprint(data: Trials) -> UInt32[Array, " neuron"]:
    total = fingerprints(data.counts) + 3 * fingerprints(1 - data.exposure)
    # The same counts in other trials, or with other overlaps, are validated on other bins.
    layout = data.in_trial * (1 + jnp.arange(data.num_bins))[None]
    if data.overlap_starts is not None:
        layout += data.overlap_starts[:, None]
    total += 7 * fingerprints(layout[..., None])
    if data.inputs is not None and data.inputs.size:
        total += 5 * fingerprints(data.inputs.reshape(1, -1, 1))
    return total


def gradient_step(model: "LFADS", state: State, data: Trials) -> tuple[State, Float[Array, ""]]:
    """The next state, and one batch's estimate of this one's ELBO on all the training trials."""
    params, trainer, tiling = state.params, state.optimizer, state.cache
    order_key, noise_key = jax.random.split(jax.random.wrap_key_data(trainer.key_data))
    size = model.batch_size or min(max(_BINS_PER_BATCH // params.window, 16), 64)
    batch = tiling.training_batch(data, params.window, size, trainer.step, order_key)
    chances = Corruption(model.dropout, model.coordinated_dropout, model.neuron_dropout)
    noise_key = jax.random.fold_in(noise_key, trainer.step)
    ramp = jnp.minimum(trainer.step / (model.ramp * model.num_steps), 1)

    # Per spike, the loss is much the same size at any bin width and for any number of neurons.
    num_spikes = batch.in_trial.size * params.scales.mean_counts.sum()

    def loss(network: Network) -> tuple[Array, Array]:
        terms = training_terms(replace(params, network=network), batch, chances, noise_key)
        of_initial, of_inputs = terms.initial_divergence, terms.input_divergence
        penalty = model.initial_kl_weight * of_initial + model.input_kl_weight * of_inputs
        l2 = model.l2_weight * sum((cell.recurrent**2).sum() for cell in network.decoding_cells) / 2
        elbo = terms.likelihood + terms.baseline - of_initial - of_inputs
        return (ramp * penalty - terms.likelihood) / num_spikes + ramp * l2, elbo

    (value, elbo), gradient = jax.value_and_grad(loss, has_aux=True)(params.network)
    network, trainer = _updated(model, params.network, trainer, value, gradient, loss)
    # The steps jitter by several percent in rate, and their running average does not.
    weight = jnp.maximum(10 / (trainer.step + 9), 1 / _AVERAGED_STEPS)
    average = jax.tree.map(lambda old, new: old + weight * (new - old), state.posterior, network)
    following = State(replace(params, network=network), average, trainer, tiling)
    return following, elbo * tiling.trains.sum() / size


def _updated(
    model: "LFADS", network: Network, trainer: Trainer, value: Array, gradient: Network, loss: Any
) -> tuple[Network, Trainer]:
    """One clipped step of the optimiser, unless it is not finite."""
    norm = jnp.sqrt(sum((leaf**2).sum() for leaf in jax.tree.leaves(gradient)))
    gradient = jax.tree.map(lambda leaf: leaf / jnp.maximum(norm / _LARGEST_GRADIENT, 1), gradient)
    optimizer = _optimizer(model)
    structure = jax.tree.structure(jax.eval_shape(optimizer.init, network))
    before = jax.tree.unflatten(structure, trainer.moments)
    for_line_searches = {"value": value, "grad": gradient, "value_fn": lambda n: loss(n)[0]}
    updates, after = optimizer.update(gradient, before, network, **for_line_searches)
    if model.optimizer is None:
        warmup = jnp.minimum((trainer.step + 1) / _WARMUP_STEPS, 1)
        decay = jnp.cos(jnp.pi / 2 * jnp.minimum(trainer.step / model.num_steps, 1)) ** 2
        rate = model.learning_rate * warmup * decay

        def decayed(update: Array, weights: Array) -> Array:
            return -rate * (update + model.weight_decay * weights * (weights.ndim == 2))

        updates = jax.tree.map(decayed, updates, network)
    proposed = eqx.apply_updates(network, updates), tuple(jax.tree.leaves(after))
    finite = jnp.isfinite(value + norm + sum(leaf.sum() for leaf in jax.tree.leaves(updates)))
    network, moments = select(finite, proposed, (network, trainer.moments))
    skipped = trainer.num_skipped + ~finite
    return network, replace(trainer, moments=moments, step=trainer.step + 1, num_skipped=skipped)


def validated(model: "LFADS", state: State, data: Trials) -> tuple[State, Info]:
    """Judge these weights if they are due: every step at first, then less and less often."""
    trainer = state.optimizer
    last = trainer.step >= model.num_steps
    due = (trainer.step >= trainer.due) | last
    score = partial(model.validation_score, state, data)
    value = jax.lax.cond(in_any_lane(due), score, lambda: trainer.best)
    improved = due & (value > trainer.best)
    best, best_step = select(improved, (value, trainer.step), (trainer.best, trainer.best_step))
    waited = trainer.step - jnp.maximum(best_step, model.ramp * model.num_steps)
    finished = last | due & (waited >= model.patience * model.num_steps)
    gap = jnp.clip(trainer.step // 10, 1, _LONGEST_GAP)
    following = jnp.where(due & ~finished, trainer.step + gap, trainer.due)
    trainer = replace(trainer, due=following, best=best, best_step=best_step)
    remaining = jnp.where(finished, 0, jnp.inf)
    info = Info(best, remaining=remaining, keep=improved, stalled=best_step == 0)
    return replace(state, optimizer=trainer), info


def _optimizer(model: "LFADS") -> Any:
    import optax  # It is slow to import, and only LFADS needs it.

    # The root's epsilon keeps training smooth in its hyperparameters where a slope is near zero.
    default = optax.scale_by_adam(b2=0.99, eps_root=1e-12)
    return optax.with_extra_args_support(default if model.optimizer is None else model.optimizer)
