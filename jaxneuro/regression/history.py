"""Features made of past spikes: strictly causal, and reset at the start of each trial."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_BLOCK = 32


class History(eqx.Module):
    """Filters over the preceding bins. Row 0 of a basis weighs the bin just before.

    A count that is missing, or that precedes its trial, stands at that neuron's mean.

    Attributes:
        own_basis: Filters each neuron's own spikes, for that neuron alone.
        coupling_basis: Filters the spikes of each of `sources`, for every neuron.
        places: Of each bin in its trial. Bins are numbered through all trials.
    """

    own_basis: Float[Array, "own_lag own_function"] | None
    coupling_basis: Float[Array, "lag function"] | None
    sources: Int[Array, " source"]
    mean_counts: Float[Array, " neuron"]
    places: Int[Array, " bin"]
    real_valued: bool = eqx.field(static=True, default=False)

    @property
    def bases(self) -> list[Array]:
        return [basis for basis in (self.own_basis, self.coupling_basis) if basis is not None]

    @property
    def num_own(self) -> int:
        return 0 if self.own_basis is None else self.own_basis.shape[1]

    @property
    def num_coupled(self) -> int:
        basis = self.coupling_basis
        return 0 if basis is None else len(self.sources) * basis.shape[1]

    @property
    def workspace(self) -> int:
        """The numbers that filtering holds for each bin, beyond its result."""
        return sum((len(basis) + _BLOCK) * basis.shape[1] for basis in self.bases)

    def filtered(
        self,
        basis: Float[Array, "lag function"],
        counts: Float[Array, "bin neuron"],
        exposure: Float[Array, "bin #neuron"],
        observed: Float[Array, " neuron"],
        first: Array | int,
        size: int,
        columns: Int[Array, " column"],
    ) -> Float[Array, "size function column"]:
        """`size` bins of features from bin `first`, as Toeplitz products over short blocks."""
        num_lags = len(basis)
        starts = first + _BLOCK * jnp.arange(-(-size // _BLOCK))
        rows = starts[:, None] + jnp.arange(-num_lags, _BLOCK)[None]
        means = self.mean_counts[columns]
        exposed = jnp.take(exposure, rows, 0, mode="clip")
        exposed = exposed if exposure.shape[1] == 1 else exposed[..., columns]
        spikes = jnp.take(counts, rows, 0, mode="clip")[..., columns]
        if self.real_valued:  # A level, unlike a count, is whole however little was exposed.
            spikes *= exposed
        deviations = spikes - exposed * (observed[columns] * means)[None, None]

        offsets = jnp.arange(_BLOCK)
        lags = offsets[:, None] + num_lags - jnp.arange(num_lags + _BLOCK)[None]
        reach = jnp.take(self.places, starts[:, None] + offsets[None], mode="clip").clip(
            max=num_lags
        )
        inside = (lags[None] >= 1) & (lags[None] <= reach[..., None])
        kernels = basis[jnp.clip(lags - 1, 0, num_lags - 1)].swapaxes(1, 2)
        toeplitz = jnp.where(inside[:, :, None], kernels[None], 0)
        products = toeplitz.reshape(len(starts), -1, num_lags + _BLOCK) @ deviations
        features = products.reshape(-1, basis.shape[1], len(columns))[:size]
        return features + jnp.outer(basis.sum(0), means)[None]
