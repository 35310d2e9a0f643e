"""Co-smoothing: predict activity that inference never saw."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxneuro.data.blocks import keep_entries
from jaxneuro.data.checks import positions_of
from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.scores import bits_per_spike, check_scorable, mean_r_squared
from jaxneuro.models.protocol import Model
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import is_traced

HELD_OUT_EVERY = 4


def co_smoothing(
    model: Model, params: Any, data: Trials, held_out: Any, *, key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """Bits per spike of the held-out neurons, predicted from the other neurons alone.

    Args:
        model: Any model.
        params: Fitted to all neurons, on other trials than these.
        data: The test trials, with all neurons. Its inputs reach the model as they are.
        held_out: Column positions or a boolean mask. A new choice does not recompile.
        key: For models whose predictions are random.
    """
    model.check(data, params)
    visible, scored = hold_out(data, _hidden_units(held_out, data.num_neurons))
    check_scorable(scored, name="The held-out neurons")
    return held_out_score(model, params, visible, scored, key=key)


def held_out_score(
    model: Model, params: Any, visible: Trials, scored: Trials, *, key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """Bits per spike on one part of the data, of predictions made from the other."""
    return bits_per_spike(_predict(model, params, visible, key), scored)


def predictive_score(model: Model, params: Any, data: Trials) -> Float[Array, ""]:
    """Bits per spike of all the neurons, none of which is predicted from the count being scored.

    An encoding model looks only at inputs and earlier bins. From any other, each quarter of the
    neurons is hidden in turn or, of a lone neuron, each quarter of the bins. Real values get
    the neurons' mean R² instead.
    """
    score = mean_r_squared if data.real_valued else bits_per_spike
    if model.is_encoding:
        return score(_predict(model, params, data, None), data)
    lone = data.num_neurons == 1
    places = np.arange(data.num_bins)[None, :, None] if lone else np.arange(data.num_neurons)
    expected = jnp.zeros_like(data.counts)
    for quarter in range(min(HELD_OUT_EVERY, places.size)):
        hidden = places % HELD_OUT_EVERY == quarter
        visible = keep_entries(data, ~hidden) if lone else data.hide_units(hidden)
        predicted = _predict(model, params, visible, None)
        expected = jnp.where(np.array(hidden, ndmin=3), predicted, expected)
    return score(expected, data)


def hold_out(data: Trials, held_out: Any = None) -> tuple[Trials, Trials]:
    """The part of the data that inference may see, and the part to score.

    By default every fourth neuron is scored, or the last of two or three. A lone neuron has no
    others to be predicted from, so every fourth bin of it is scored instead.
    """
    if held_out is None and data.num_neurons == 1:
        bins = _every_fourth(data.num_bins)[None, :, None]
        return keep_entries(data, ~bins), keep_entries(data, bins)
    if held_out is None:
        held_out = _every_fourth(data.num_neurons)
    hidden = _hidden_units(held_out, data.num_neurons)
    return data.hide_units(hidden), data.hide_units(~hidden)


@compiled
def _predict(
    model: Model, params: Any, data: Trials, key: PRNGKeyArray | None
) -> Float[Array, "trial time neuron"]:
    return model.predict(params, data, key=key)


def _every_fourth(size: int) -> Bool[np.ndarray, " size"]:
    return np.arange(size) % HELD_OUT_EVERY == min(size, HELD_OUT_EVERY) - 1


def _hidden_units(held_out: Any, num_neurons: int) -> Any:
    """A mask over neurons. A bad traced choice cannot raise, so it hides none and scores NaN."""
    if not is_traced(held_out):
        hidden = np.isin(np.arange(num_neurons), positions_of("held_out", held_out, num_neurons))
        if hidden.all():
            raise ValueError(
                f"held_out selects all {num_neurons} neurons, which leaves none to predict them "
                "from. Keep at least one in."
            )
        return hidden
    chosen = jnp.atleast_1d(jnp.asarray(held_out))
    if chosen.dtype != bool:
        mask = jnp.isin(jnp.arange(num_neurons), chosen)
        chosen = mask & (mask.sum() == chosen.size)
    if chosen.shape != (num_neurons,):
        raise ValueError(
            f"held_out is a mask of shape {chosen.shape}, but there are {num_neurons} neurons."
        )
    return chosen & ~chosen.all()
