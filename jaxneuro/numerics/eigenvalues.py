"""Eigenvalues of small real matrices, on TPUs too, for which JAX has no routine."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float

_MOST_STEPS_EACH = 30


def eigenvalues(matrices: Float[Array, "*batch size size"]) -> Complex[Array, "*batch size"]:
    return jax.lax.platform_dependent(matrices, tpu=by_qr_iteration, default=jnp.linalg.eigvals)


@partial(jnp.vectorize, signature="(n,n)->(n)")
def by_qr_iteration(matrix: Float[Array, "size size"]) -> Complex[Array, " size"]:
    """Shifted QR steps on the leading block, which shrinks whenever its last row decouples."""
    fixed, size = jax.lax.stop_gradient(matrix), len(matrix)
    identity, index = jnp.eye(size), jnp.arange(size)
    eps, scale = jnp.finfo(matrix.dtype).eps, jnp.maximum(abs(fixed).max(), 1e-20)

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        work, last, num_steps = carry
        (a, b), (c, d) = jax.lax.dynamic_slice(work, (last - 1, last - 1), (2, 2))
        roots = (a + d) / 2 + jnp.array([1, -1]) * jnp.sqrt((a - d) ** 2 / 4 + b * c)
        # Wilkinson's shift. Now and then it is nudged, since a real one finds no complex pair.
        nudge = jnp.where(num_steps % 5 == 0, abs(c) * (0.4 + 0.6j), 0)
        shift = (roots[abs(roots - d).argmin()] + nudge) * identity
        block = jnp.outer(index <= last, index <= last)
        q, r = jnp.linalg.qr(jnp.where(block, work - shift, identity))
        work = jnp.where(block, r @ q + shift, work)
        decoupled = abs(jnp.where(index < last, work[last], 0)).max() <= eps * scale
        return work, last - decoupled, num_steps + 1

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[1] > 0) & (carry[2] < _MOST_STEPS_EACH * size)

    work, last = fixed + 0j, jnp.array(size - 1)
    if size > 1:
        work, last, _ = jax.lax.while_loop(unfinished, step, (work, last, jnp.array(0)))
    values = jnp.where(last > 0, jnp.nan, jnp.diagonal(work))
    # Make the pairs exact conjugates. A real eigenvalue is its own partner.
    values = (values + values.conj()[abs(values[:, None] - values.conj()[None]).argmin(1)]) / 2

    # Beside an eigenvalue the resolvent is its projector, which gives the derivative.
    nearby = values + 100 * eps * scale
    resolvents = jnp.linalg.inv(fixed[None] - nearby[:, None, None] * identity[None])
    change = (resolvents * (matrix - fixed).T[None]).sum((1, 2))
    return values + change / jnp.trace(resolvents, axis1=1, axis2=2)
