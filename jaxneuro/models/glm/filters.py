"""Read the weights on past spikes back as filters over lags in seconds."""

import jax.numpy as jnp
import numpy as np

from jaxneuro.features.bases import Basis
from jaxneuro.features.curves import Curve, curve_of, params_of
from jaxneuro.models.glm.params import GLMParams
from jaxneuro.models.glm.posterior import GLMPosterior
from jaxneuro.models.glm.structure import GLMStructure, spike_lags


def spike_filter(
    model: GLMStructure, name: str, fitted: GLMParams | GLMPosterior, num_errors: float
) -> Curve:
    params = params_of(fitted)
    own, coupled = model.bases(params.bin_width)
    basis = {"history": own, "coupling": coupled}.get(name)
    if basis is None:
        raise ValueError(
            f'The model has no filter {name!r}. Ask for "history" or "coupling", if it was built '
            "with that setting. Read the filters of inputs with design.filter."
        )
    lags, filters = np.arange(1, len(basis) + 1), getattr(model, name)
    if isinstance(filters, Basis):
        lags = spike_lags(filters, params.bin_width)
    basis, num_sources, after = basis[lags[0] - 1 :], 1, 0
    if name == "coupling":
        num_sources = len(model.source_positions(params.num_neurons))
        after = 0 if own is None else own.shape[1]
    rows = jnp.kron(jnp.eye(num_sources)[None], jnp.asarray(basis)[:, None])
    before = len(params.weights) - after - rows.shape[-1]
    if before < 0:
        raise ValueError(f"The weights have too few rows for {name!r}. Give a fit of this model.")
    contrasts = jnp.pad(rows, ((0, 0), (0, 0), (before, after + 1)))[:, :, None]
    return curve_of(params.bin_width * lags, contrasts, fitted, None, None, num_errors)
