"""Choose the ridge of a coupled GLM by co-smoothing, on a fifth of the training data.

The best precision depends on the rates, the bin width and the number of sources. Only the scored
units are fitted, and every fit shares one set of features and one factorisation of them.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.cross_validation import fit_best, was_interrupted
from jaxneuro.evaluation.held_out import hold_out
from jaxneuro.evaluation.scores import bits_per_spike
from jaxneuro.evaluation.splits import split
from jaxneuro.models.glm.model import GLM
from jaxneuro.models.glm.priors import Ridge
from jaxneuro.numerics.programs import compiled
from jaxneuro.numerics.tracing import as_float
from jaxneuro.regression.geometry import Geometry

_PRECISIONS, _MIDDLE = np.logspace(6, 0, 13), 1e3
_MOST_ENTRIES = 2**28  # Of features. The best prior hardly depends on the amount of data.


class _Refit(GLM):
    """A GLM whose geometry is known."""

    geometry: Geometry = eqx.field(kw_only=True)

    def _geometry(self, *arguments: Any) -> Geometry:
        return self.geometry


def validated_ridge(model: GLM, data: Trials) -> Ridge:
    """Weaken the ridge until the score has passed its peak."""
    size = data.num_trials * data.num_bins * model.feature_groups(data)[-1].stop
    train, validation = (
        part[:: -(-size // _MOST_ENTRIES)] for part in split(data, test_fraction=0.2)
    )
    visible, scored = hold_out(validation)
    if not np.asarray(scored.counts).any():
        return Ridge(as_float(_PRECISIONS[0]))
    units = np.asarray(hold_out(data)[1].observed).any((0, 1))
    train, scored = (
        replace(targets.select_units(units), inputs=inputs, input_origin=())
        for targets, inputs in zip((train, scored), _features(model, train, visible), strict=True)
    )
    geometry = GLM(Ridge(_MIDDLE)).init(train).cache.geometry  # type: ignore[arg-type]

    fit, scores = None, []
    for precision in _PRECISIONS:
        stiffness = as_float(np.asarray(geometry.stiffness) * (precision / _MIDDLE))
        refit = _Refit(Ridge(precision), geometry=geometry._replace(stiffness=stiffness))  # type: ignore[arg-type]
        start = _constant_rates(refit, train) if fit is None else fit
        fit = fit_best(refit, train, key=jax.random.key(0), num_restarts=1, init=start, tol=1e-5)
        if was_interrupted(fit):
            raise KeyboardInterrupt
        scores.append(float(bits_per_spike(refit.predict(fit.params, scored), scored)))
        if scores[-1] < max(scores) - 1e-3:
            break
    return Ridge(as_float(_PRECISIONS[np.argmax(scores)]))


@compiled
def _features(model: GLM, train: Trials, visible: Trials) -> list[jax.Array]:
    """Unknown counts stand at their training means in both."""

    def of(data: Trials) -> jax.Array:
        design = model.regression(data, totals=model.totals(train)).design
        return jnp.reshape(design.stack(lambda chunk: chunk.shared), (*data.shape[:2], -1))

    return [of(train), of(visible.with_input_origin(train.input_origin))]


@compiled
def _constant_rates(model: GLM, data: Trials) -> Any:
    """As a fit would give them, so that the first fit shares the others' programs."""
    return model.finalize(model.init(data), data)
