"""Training by noisy gradients, with the validation that chooses among the steps and ends them.

A state's `posterior` is a running average of the weights. That is what is judged and returned.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from jaxneuro.data.trials import Trials
from jaxneuro.numerics.moments import fingerprints
from jaxneuro.numerics.tracing import choose, in_any_lane, select
from jaxneuro.solvers.protocol import Info, Solver, State

_WARMUP_STEPS = 30
_LONGEST_GAP = 50
_AVERAGED_STEPS = 200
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


class StochasticGradient(Solver):
    """AdamW on a cosine schedule of `max_steps`. The model's `step` takes one `update`.

    Attributes:
        validation_score: Of a state, on data that training leaves out.
        optimizer: An optax optimiser to use instead.
        ramp, patience: Fractions of the schedule. After the ramp, training stops if validation has
            not improved for `patience`.
        search_ranges: The hyperparameters that `jn.fit_population` varies, and their bounds.
    """

    validation_score: Callable[[State, Trials], Float[Array, ""]]
    optimizer: Any
    learning_rate: Float[Array, ""]
    weight_decay: Float[Array, ""]
    ramp: Float[Array, ""]
    patience: Float[Array, ""]
    search_ranges: Mapping[str, tuple[float, float]]

    keeps_checkpoint: ClassVar[bool] = True

    def new_trainer(self, weights: PyTree, data: Trials, key: PRNGKeyArray) -> Trainer:
        zero, best = jnp.array(0, jnp.int32), jnp.array(-jnp.inf, float)
        moments = tuple(jax.tree.leaves(self._optimizer(zero).init(weights)))
        key_data = jax.random.key_data(key)
        return Trainer(moments, key_data, zero, zero, best, zero, zero, _fingerprint(data))

    def update(
        self, loss: Callable, weights: PyTree, average: PyTree, trainer: Trainer
    ) -> tuple[PyTree, PyTree, Trainer, Any]:
        """One clipped step down `loss`, unless it is not finite. Also what else `loss` returns."""
        import optax  # It is slow to import, and only this solver needs it.

        (value, extra), gradient = jax.value_and_grad(loss, has_aux=True)(weights)
        clipped, _ = optax.clip_by_global_norm(_LARGEST_GRADIENT).update(gradient, ())
        optimizer = self._optimizer(trainer.step)
        structure = jax.tree.structure(jax.eval_shape(optimizer.init, weights))
        before = jax.tree.unflatten(structure, trainer.moments)
        for_line_searches = {"value": value, "grad": clipped, "value_fn": lambda w: loss(w)[0]}
        updates, after = optimizer.update(clipped, before, weights, **for_line_searches)

        finite = jnp.isfinite(value + ravel_pytree((gradient, updates))[0].sum())
        proposed = optax.apply_updates(weights, updates), tuple(jax.tree.leaves(after))
        weights, moments = choose(finite, proposed, (weights, trainer.moments))
        # The steps jitter by several percent in rate, and their running average does not.
        share = jnp.maximum(10 / (trainer.step + 10), 1 / _AVERAGED_STEPS)
        skipped = trainer.num_skipped + ~finite
        trainer = replace(trainer, moments=moments, step=trainer.step + 1, num_skipped=skipped)
        return weights, optax.incremental_update(weights, average, share), trainer, extra

    def step(
        self, model: Any, state: State, memory: None, data: Trials, tolerance: Float[Array, ""]
    ) -> tuple[State, None, Info]:
        state, info = self._validated(state, data)
        # A run that has ended stays as it is, even if it is resumed.
        return choose(info.remaining == 0, state, model.step(state, data)[0]), None, info

    def fixed_point(self, model: Any, state: State, data: Trials) -> tuple[State, Info]:
        raise TypeError(
            f"{type(model).__name__} has no fixed point. "
            "To differentiate its fit, pass unroll=True."
        )

    def restore(self, checkpoint: State, fresh: State) -> State:
        """Other data starts a new schedule, since the old validation scores say nothing of it."""
        saved, new = (
            [leaf.shape for leaf in state.optimizer.moments] for state in (checkpoint, fresh)
        )
        if saved != new:
            raise ValueError(
                "init was trained with another optimizer. Give the model that one, or start a new "
                "run from these weights with init=fit.params."
            )
        same = (checkpoint.optimizer.fingerprint == fresh.optimizer.fingerprint).all()
        return select(same, replace(checkpoint, cache=fresh.cache), fresh)

    def _validated(self, state: State, data: Trials) -> tuple[State, Info]:
        """Judge these weights if they are due: every step at first, then less and less often."""
        trainer = state.optimizer
        last = trainer.step >= self.max_steps
        due = (trainer.step >= trainer.due) | last
        value = jax.lax.cond(
            in_any_lane(due), lambda: self.validation_score(state, data), lambda: trainer.best
        )
        improved = due & (value > trainer.best)
        best, best_step = select(improved, (value, trainer.step), (trainer.best, trainer.best_step))
        waited = trainer.step - jnp.maximum(best_step, self.ramp * self.max_steps)
        finished = last | due & (waited >= self.patience * self.max_steps)
        gap = jnp.clip(trainer.step // 10, 1, _LONGEST_GAP)
        following = jnp.where(due & ~finished, trainer.step + gap, trainer.due)
        trainer = replace(trainer, due=following, best=best, best_step=best_step)
        remaining = jnp.where(finished, 0, jnp.inf)
        info = Info(best, remaining=remaining, keep=improved, stalled=best_step == 0)
        return replace(state, optimizer=trainer), info

    def _optimizer(self, step: Int[Array, ""]) -> Any:
        import optax

        if self.optimizer is not None:
            return optax.with_extra_args_support(self.optimizer)
        rate = optax.cosine_decay_schedule(self.learning_rate, self.max_steps)(step)
        return optax.adamw(
            rate * optax.linear_schedule(0.0, 1.0, _WARMUP_STEPS)(step + 1),
            b2=0.99,
            eps_root=1e-12,  # Keeps training smooth in its hyperparameters at a zero gradient.
            weight_decay=self.weight_decay,
            mask=lambda weights: jax.tree.map(lambda leaf: leaf.ndim == 2, weights),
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
