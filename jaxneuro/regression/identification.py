"""Tell the directions in which a quadratic form is weak from those in which it is flat."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxneuro.numerics.densities import positive

type Square = Float[Array, "coefficient coefficient"]
_ROUNDINGS = 20  # Features that differ by fewer roundings than this are the same feature.


class Frame(NamedTuple):
    """A basis fitted to a quadratic form.

    Attributes:
        basis: Identified columns whiten the form. The rest are flat, and orthonormal in `scale`.
        scale: A natural unit for each coefficient.
    """

    basis: Square
    identified: Bool[Array, " coefficient"]
    scale: Float[Array, " coefficient"]

    def in_units(self, units: Float[Array, " coefficient"]) -> "Frame":
        """For coefficients that are these times larger."""
        return Frame(self.basis * units[:, None], self.identified, self.scale * units)

    def completed(self, form: Square) -> Square:
        """A form that is given in this basis, with the identity in place of its flat part."""
        return jnp.where(jnp.outer(self.identified, self.identified), form, jnp.eye(len(form)))

    def log_volume(self, form: Square) -> Float[Array, ""]:
        """log ∫ exp(−½ form) across the flat directions, which is by pseudo-determinant."""
        flat = ~self.identified
        overlaps = jnp.where(jnp.outer(flat, flat), self.basis.T @ self.basis, jnp.eye(len(flat)))
        of_basis = jnp.linalg.slogdet(self.basis)[1] - jnp.linalg.slogdet(overlaps)[1] / 2
        of_form = jnp.log(jnp.diagonal(jnp.linalg.cholesky(self.completed(form)))).sum()
        return self.identified.sum() * math.log(2 * math.pi) / 2 + of_basis - of_form


def frame_of(form_in: Callable[[Square], Square], sizes: Float[Array, " coefficient"]) -> Frame:
    """`form_in` computes the form afresh in a basis. `sizes` is its diagonal before centring.

    A matrix of products squares the condition number, so a second one is formed in a basis that
    nearly whitens the first.
    """
    eps = jnp.finfo(sizes.dtype).eps
    rough = jax.lax.stop_gradient(form_in(jnp.eye(len(sizes))))
    # A constant feature centres to rounding noise, which must not be scaled up into a signal.
    diagonal = abs(jnp.diagonal(rough)) + 1e-4 * sizes
    scale = jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), 1)
    values, vectors = jnp.linalg.eigh(rough * jnp.outer(scale, scale))
    trial = scale[:, None] * vectors * jax.lax.rsqrt(jnp.maximum(values, jnp.sqrt(eps)))[None]

    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(form_in(trial)))
    basis = trial @ vectors
    identified = values > 5 * _ROUNDINGS * eps + (_ROUNDINGS * eps) ** 2 * sizes @ basis**2
    lengths = jnp.where(identified, positive(values), ((basis / scale[:, None]) ** 2).sum(0))
    return Frame(basis * jax.lax.rsqrt(lengths)[None], identified, scale)


def curvature_in(
    basis: Square, log_density: Callable[[Array], Array], point: Float[Array, " coefficient"]
) -> Square:
    """The negative Hessian. Changing the basis afterwards would round away its weak directions."""
    return -jax.hessian(lambda step: log_density(point + basis @ step))(jnp.zeros_like(point))
