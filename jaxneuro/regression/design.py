"""Counts beside their features, read in chunks so that the whole design need never exist."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxneuro.numerics.stacks import total
from jaxneuro.regression.history import History
from jaxneuro.regression.suppression import Refractory, Suppression

_CHUNK_ENTRIES = 2**21  # What a CPU's cache holds.
_ACCELERATOR_FACTOR = 32
_FEW_NEURONS = 4
_STORED_ENTRIES = 2**28  # A gigabyte in float32.


class Chunk(NamedTuple):
    """Some bins, for some neurons. A bin that is not observed has zero counts and exposure."""

    shared: Float[Array, "bin shared"]
    own: Float[Array, "bin own neuron"] | None
    counts: Float[Array, "bin neuron"]
    exposure: Float[Array, "bin #neuron"]
    in_use: Bool[Array, "bin 1"]
    """Whether the bin is observed for any neuron."""
    suppression: Suppression | None
    transposed: Float[Array, "shared+1 bin"] | None

    def predictor(
        self, coefficients: Float[Array, "neuron coefficient"]
    ) -> Float[Array, "bin neuron"]:
        """Features times weights, plus bias."""
        edge = self.shared.shape[1]
        end = edge if self.own is None else edge + self.own.shape[1]
        predictor = self.shared @ coefficients[:, :edge].T + coefficients[None, :, end]
        if self.own is not None:
            predictor += total((self.own * coefficients[:, edge:end].T[None]).swapaxes(0, 1))
        if self.suppression is not None:
            predictor += self.suppression.predictor(coefficients[:, edge:end])
        return predictor

    def correlate(
        self, values: Float[Array, "bin neuron"], coefficients: Float[Array, "neuron coefficient"]
    ) -> Float[Array, "neuron feature+1"]:
        """The transpose of the slopes of `predictor`."""
        own = [] if self.own is None else [_sum_over_bins(self.own * values[:, None]).T]
        if self.suppression is not None:
            own[0] += jax.vjp(self.suppression.predictor, self._own_weights(coefficients))[1](
                values
            )[0]
        if self.transposed is None:
            return jnp.column_stack([values.T @ self.shared, *own, _sum_over_bins(values)])
        # The barriers keep XLA from rearranging this product, or fusing other work into it.
        sums = jax.lax.optimization_barrier(self.transposed @ jax.lax.optimization_barrier(values))
        return jnp.column_stack([sums[:-1].T, *own, sums[-1]])

    def own_derivatives(self, coefficients: Array) -> Float[Array, "bin own neuron"] | None:
        """Of the linear predictor, in the weights of own history."""
        if self.own is None or self.suppression is None:
            return self.own
        return self.own + self.suppression.derivatives(self._own_weights(coefficients))

    def features(self, coefficients: Float[Array, " coefficient"]) -> Float[Array, "bin feature"]:
        """The predictor's derivatives in all the weights, for a chunk that holds one neuron."""
        own = self.own_derivatives(coefficients[None])
        return self.shared if own is None else jnp.hstack([self.shared, own[..., 0]])

    def _own_weights(self, coefficients: Array) -> Float[Array, "neuron own"]:
        assert self.own is not None
        return coefficients[:, self.shared.shape[1] :][:, : self.own.shape[1]]


class ChunkedDesign(eqx.Module):
    """Features in the order: `shared`, coupling (by source, then function), own history.

    The exposure of an entry is `exposure` times its neuron's `observed`. `transposed` is a copy
    of `shared`, over a row of ones, with which XLA forms a gradient two or three times as fast.
    """

    shared: Float[Array, "bin shared"]
    counts: Float[Array, "bin neuron"]
    exposure: Float[Array, "bin #neuron"]
    observed: Float[Array, " neuron"]
    history: History | None = None
    refractory: Refractory | None = None
    own: Float[Array, "bin own neuron"] | None = None
    transposed: Float[Array, "shared+1 bin"] | None = None

    @property
    def num_neurons(self) -> int:
        return self.counts.shape[1]

    @property
    def num_shared(self) -> int:
        return self.shared.shape[1] + (0 if self.history is None else self.history.num_coupled)

    @property
    def num_own(self) -> int:
        if self.history is not None:
            return self.history.num_own
        return 0 if self.own is None else self.own.shape[1]

    @property
    def num_features(self) -> int:
        return self.num_shared + self.num_own

    def stored(self) -> "ChunkedDesign":
        """The same design with its history features computed once, if they are small enough."""
        width = self.num_shared + self.num_own * self.num_neurons
        if self.history is None or len(self.counts) * width > _STORED_ENTRIES:
            return self
        shared, own = self.stack(lambda chunk: (chunk.shared, chunk.own))
        return replace(self, shared=shared, own=own, history=None)

    def transpose(self) -> Float[Array, "shared+1 bin"] | None:
        """What to keep as `transposed`, if it is small enough and would pay."""
        large = self.history is not None or self.shared.size > _STORED_ENTRIES
        if large or self.num_neurons <= _FEW_NEURONS or jax.default_backend() != "cpu":
            return None
        return jnp.pad(
            jax.lax.optimization_barrier(self.shared.T), ((0, 1), (0, 0)), constant_values=1
        )

    def total(
        self,
        summand: Callable[[Chunk], Any],
        neurons: Int[Array, " chosen"] | None = None,
        combine: Callable[[Any, Any], Any] | None = None,
        copies: bool = False,
    ) -> Any:
        """Sum a function over the chunks. `copies` says that it copies the shared features."""
        size, num_chunks = self._chunking(neurons, copies)
        if num_chunks == 1:
            return summand(self._chunk(0, size, neurons))

        @jax.checkpoint
        def of_chunk(index: Array) -> Any:
            first = jnp.minimum(index * size, len(self.counts) - size)
            chunk = self._chunk(first, size, neurons)
            # The last chunk overlaps the one before it, so as to have the same size.
            fresh = (first + jnp.arange(size) >= index * size)[:, None]
            counts, exposure = chunk.counts * fresh, chunk.exposure * fresh
            in_use = chunk.in_use & fresh
            return summand(chunk._replace(counts=counts, exposure=exposure, in_use=in_use))

        def accumulate(total: Any, index: Array) -> tuple[Any, None]:
            term = of_chunk(index)
            combined = combine(total, term) if combine else jax.tree.map(jnp.add, total, term)
            return jax.tree.map(lambda a, b: jnp.where(index == 0, a, b), term, combined), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_chunk, 0))
        return jax.lax.scan(accumulate, zeros, jnp.arange(num_chunks))[0]

    def stack(self, by_bin: Callable[[Chunk], Any], neurons: Array | None = None) -> Any:
        """A function's rows for every bin."""
        size, num_chunks = self._chunking(neurons, False)
        if num_chunks == 1:
            return by_bin(self._chunk(0, size, neurons))
        of_chunk = jax.checkpoint(lambda first: by_bin(self._chunk(first, size, neurons)))

        def fill(whole: Any, first: Array) -> tuple[Any, None]:
            def place(rows: Array, new: Array) -> Array:
                return jax.lax.dynamic_update_slice_in_dim(rows, new, first, 0)

            return jax.tree.map(place, whole, of_chunk(first)), None

        shapes = jax.eval_shape(of_chunk, 0)
        empty = jax.tree.map(lambda a: jnp.zeros((len(self.counts), *a.shape[1:]), a.dtype), shapes)
        firsts = jnp.minimum(size * jnp.arange(num_chunks), len(self.counts) - size)
        return jax.lax.scan(fill, empty, firsts)[0]

    def _chunking(self, neurons: Array | None, copies: bool) -> tuple[int, int]:
        num_bins = len(self.counts)
        width = (self.num_neurons if neurons is None else len(neurons)) * (1 + self.num_own)
        if self.history is not None:
            width += self.history.workspace + self.num_neurons
        entries = _CHUNK_ENTRIES * (1 if jax.default_backend() == "cpu" else _ACCELERATOR_FACTOR)
        # Slicing copies the features, which does not pay while the rest is narrow or small.
        if (
            self.history is None
            and not copies
            and (width <= _FEW_NEURONS or 2 * num_bins * width <= entries)
        ):
            return num_bins, 1
        num_chunks = -(-num_bins // max(entries // (width + self.num_shared), 2048))
        return -(-num_bins // num_chunks), num_chunks

    def _chunk(self, first: Array | int, size: int, neurons: Array | None) -> Chunk:
        def rows(values: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(values, first, size)

        def chosen(values: Array) -> Array:
            return values if neurons is None or values.shape[-1] == 1 else values[..., neurons]

        shared, history = rows(self.shared), self.history
        own = None if self.own is None else chosen(rows(self.own))
        spikes = (self.counts, self.exposure, self.observed, first, size)
        if history is not None and history.coupling_basis is not None:
            coupled = history.filtered(history.coupling_basis, *spikes, history.sources)
            shared = jnp.hstack([shared, coupled.swapaxes(1, 2).reshape(size, -1)])
        if history is not None and history.own_basis is not None:
            own = history.filtered(history.own_basis, *spikes, chosen(jnp.arange(self.num_neurons)))
        exposure = chosen(rows(self.exposure)) * chosen(self.observed)[None]
        in_use = (rows(self.exposure) > 0).any(1, keepdims=True)
        suppression = None
        if (refractory := self.refractory) is not None:
            by_neuron = refractory.mean_counts, self.observed
            known = refractory.known(self.exposure, first, size)
            suppression = Suppression(refractory.basis, *map(chosen, (*by_neuron, known)))
        if (transposed := self.transposed) is not None:
            transposed = jax.lax.dynamic_slice_in_dim(transposed, first, size, 1)
        counts = chosen(rows(self.counts))
        return Chunk(shared, own, counts, exposure, in_use, suppression, transposed)


def _sum_over_bins(terms: Float[Array, "bin *rest"]) -> Float[Array, "*rest"]:
    """As a product, which is several times faster than XLA's reduction, but rounds more."""
    return jnp.tensordot(jax.lax.optimization_barrier(jnp.ones(len(terms))), terms, 1)
