"""The LFADS network. Arrays are time-major, and each GRU's input is projected outside its scan."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxneuro.models.lfads.recurrence import Times, dot, recur, stored

INITIAL_VARIANCE = 0.1
_LEAST_VARIANCE = 1e-4
_SHUT = 1e4  # Added to the update gate, this makes a GRU keep its state exactly.


class Linear(eqx.Module):
    weights: Float[Array, "in out"]
    bias: Float[Array, " out"]

    def __call__(self, values: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        bias = jnp.expand_dims(self.bias, range(values.ndim - 1))
        if not len(self.weights):
            return jnp.broadcast_to(bias, (*values.shape[:-1], len(self.bias)))
        return dot(values, self.weights) + bias


class GRU(eqx.Module):
    """Columns hold the reset gate, the update gate and the candidate state, in that order."""

    project: Linear
    recurrent: Float[Array, "unit 3*unit"]

    def read(
        self,
        features: Float[Array, "time batch feature"],
        in_trial: Bool[Array, "time batch"],
        reverse: bool,
    ) -> tuple[Float[Array, "batch unit"], Float[Array, "time batch unit"]]:
        """The last state, and the state before each bin is read. Padding is passed over."""
        start = jnp.zeros((features.shape[1], len(self.recurrent)))
        inputs = (self.project(features), jnp.where(in_trial, 0.0, _SHUT)[..., None])
        return recur(_encode, reverse, {"recurrent": self.recurrent}, start, inputs)


def _updated(state: Array, driven: Array, recurred: Array, shut: Array | float = 0.0) -> Array:
    (reset, update, candidate), recurrent = jnp.split(driven, 3, -1), jnp.split(recurred, 3, -1)
    reset = (1 + _tanh((reset + recurrent[0]) / 2)) / 2
    update = (1 + _tanh((update + recurrent[1] + shut) / 2)) / 2
    return update * state + (1 - update) * _tanh(candidate + reset * stored(recurrent[2]))


@jax.custom_jvp
def _tanh(values: Array) -> Array:
    return jnp.tanh(values)


@_tanh.defjvp
def _tanh_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The derivative comes from the stored result, so the backward pass repeats no product."""
    result = stored(jnp.tanh(*primals))
    return result, (1 - result**2) * tangents[0]


def _encode(times: Times, state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
    return _updated(state, inputs[0], times("recurrent", state), inputs[1]), state


class DiagonalNormal(NamedTuple):
    mean: Array
    variance: Array

    @classmethod
    def of(cls, raw: Float[Array, "*batch 2*size"]) -> "DiagonalNormal":
        mean, excess = jnp.split(raw, 2, -1)
        return cls(mean, INITIAL_VARIANCE * jax.nn.softplus(excess) + _LEAST_VARIANCE)

    def drawn(self, noise: Array) -> Array:
        return self.mean + jnp.sqrt(self.variance) * noise

    def log_density(self, values: Array) -> Array:
        return (
            -((values - self.mean) ** 2 / self.variance + jnp.log(2 * math.pi * self.variance)) / 2
        )

    def divergence_from(self, prior: "DiagonalNormal") -> Array:
        ratio = self.variance / prior.variance
        return ((self.mean - prior.mean) ** 2 / prior.variance + ratio - 1 - jnp.log(ratio)) / 2


class Controller(eqx.Module):
    """Infers each bin's input to the generator, from the encoding and the last bin's factors.

    Each input's prior is a first-order autoregressive process with a learned timescale, in bins,
    and a learned stationary variance.
    """

    cell: GRU
    feedback: Float[Array, "factor 3*unit"]
    to_input: Linear
    injection: Float[Array, "inferred 3*generator"]
    log_timescale: Float[Array, " inferred"]
    log_variance: Float[Array, " inferred"]

    def prior(self, inferred: Float[Array, "time batch inferred"]) -> DiagonalNormal:
        """Of each bin's input, given the one before."""
        decay = jnp.exp(-self.log_timescale)[None, None]
        first = (jnp.arange(len(inferred)) == 0)[:, None, None]
        fresh = jnp.where(first, 1, -jnp.expm1(-2 * decay))
        earlier = jnp.where(first, 0, jnp.roll(inferred, 1, 0))
        return DiagonalNormal(
            jnp.exp(-decay) * earlier, jnp.exp(self.log_variance)[None, None] * fresh
        )

    def draw_inputs(self, noise: Float[Array, "time batch inferred"]) -> Array:
        def step_on(earlier: Array, fresh: Array) -> tuple[Array, Array]:
            return (kept * earlier + fresh,) * 2

        kept = jnp.exp(-jnp.exp(-self.log_timescale))[None]
        return jax.lax.scan(step_on, 0 * noise[0], jnp.sqrt(self.prior(noise).variance) * noise)[1]


class Encoding(NamedTuple):
    initial_state: DiagonalNormal
    control: Float[Array, "time batch 3*unit"] | None


class Rollout(NamedTuple):
    """The generator's states, the inputs inferred for it, and their posterior given the past."""

    states: Float[Array, "time batch generator"]
    inferred: Float[Array, "time batch inferred"]
    of_inferred: DiagonalNormal


class Network(eqx.Module):
    """Every weight that training changes."""

    forward_encoder: GRU
    backward_encoder: GRU
    to_initial_state: Linear
    initial_mean: Float[Array, " generator"]
    controller: Controller | None
    generator: GRU
    raw_factor_weights: Float[Array, "generator factor"]
    readout: Linear
    covariate_weights: Float[Array, "covariate neuron"] | None = None
    log_dispersion: Float[Array, " neuron"] | None = None

    @property
    def factor_weights(self) -> Float[Array, "generator factor"]:
        """Each factor's weights have unit length, so that none can swamp the others."""
        return self.raw_factor_weights / jnp.linalg.norm(self.raw_factor_weights, axis=0)[None]

    @property
    def initial_prior(self) -> DiagonalNormal:
        return DiagonalNormal(self.initial_mean[None], jnp.array(INITIAL_VARIANCE))

    @property
    def decoding_cells(self) -> list[GRU]:
        return [self.generator] + ([] if self.controller is None else [self.controller.cell])

    @property
    def num_inferred(self) -> int:
        return 0 if self.controller is None else len(self.controller.injection)

    def encode(
        self,
        features: Float[Array, "time batch feature"],
        in_trial: Bool[Array, "time batch"],
        kept: tuple[Array | float, Array | float] = (1.0, 1.0),
    ) -> Encoding:
        """`kept` are dropout's factors, for the summary of the trial and for that of each bin."""
        last, ahead = self.forward_encoder.read(features, in_trial, reverse=False)
        first, behind = self.backward_encoder.read(features, in_trial, reverse=True)
        initial_state = DiagonalNormal.of(
            self.to_initial_state(jnp.hstack([last, first]) * kept[0])
        )
        if self.controller is None:
            return Encoding(initial_state, None)
        # The forward encoder has read the bins before each one, and the backward one the rest.
        behind = jnp.concatenate([first[None], behind[:-1]])
        return Encoding(
            initial_state,
            self.controller.cell.project(jnp.concatenate([ahead, behind], -1) * kept[1]),
        )

    def generate(
        self, start: Array, known: Array, inferred: Array
    ) -> Float[Array, "time batch generator"]:
        """The generator alone, under given inputs."""
        driven = self.generator.project(known)
        if self.controller is not None:
            driven += dot(inferred, self.controller.injection)
        return recur(_generate, False, {"recurrent": self.generator.recurrent}, start, driven)[1]

    def decode(
        self, encoding: Encoding, known: Array, initial_noise: Array, input_noise: Array
    ) -> Rollout:
        """One draw from the posterior, or its central path if the noise is zero."""
        start, controller = encoding.initial_state.drawn(initial_noise), self.controller
        if controller is None:
            return Rollout(
                self.generate(start, known, input_noise),
                input_noise,
                DiagonalNormal(input_noise, input_noise + 1),
            )
        weights = {
            "controller": controller.cell.recurrent,
            "feedback": controller.feedback,
            "to_input": controller.to_input.weights,
            "injection": controller.injection,
            "generator": jnp.hstack([self.generator.recurrent, self.factor_weights]),
        }
        bias = jnp.broadcast_to(controller.to_input.bias, (len(known), 1, 2 * self.num_inferred))
        # Without known inputs, the generator's drive is one row of biases.
        driven = self.generator.project(known if known.shape[-1] else known[:, :1])
        carry = (jnp.zeros((len(start), len(controller.cell.recurrent))), start)
        return recur(
            _control, False, weights, carry, (encoding.control, driven, bias, input_noise)
        )[1]


def _generate(times: Times, state: Array, driven: Array) -> tuple[Array, Array]:
    return (_updated(state, driven, times("recurrent", state)),) * 2


def _control(times: Times, carry: tuple[Array, Array], inputs: tuple) -> tuple[tuple, Rollout]:
    (control, state), (encoded, driven, bias, noise) = carry, inputs
    recurred, factors = jnp.split(times("generator", state), [driven.shape[-1]], -1)
    control = _updated(control, encoded + times("feedback", factors), times("controller", control))
    posterior = DiagonalNormal.of(stored(times("to_input", control) + bias))
    inferred = posterior.drawn(noise)
    state = _updated(state, driven + times("injection", inferred), recurred)
    return (control, state), Rollout(state, inferred, posterior)


class Sizes(NamedTuple):
    neurons: int
    known: int
    encoder: int
    controller: int
    generator: int
    factors: int
    inferred: int
    window: int


def new_network(sizes: Sizes, key: PRNGKeyArray) -> Network:
    """Weights of variance 1 / fan-in, memories of every length, and a silent readout."""
    # One draw, in float32, compiles quickly and gives one network in any precision.
    shapes = jax.eval_shape(lambda: _built(sizes, lambda *shape: jnp.zeros(shape)))
    draws = jax.random.normal(
        key, (sum(leaf.size for leaf in jax.tree.leaves(shapes)),), jnp.float32
    )
    used = 0

    def weights(rows: int, columns: int) -> Array:
        nonlocal used
        used += rows * columns
        block = draws[used - rows * columns : used].reshape(rows, columns)
        return block.astype(float) / math.sqrt(max(rows, 1))

    return _built(sizes, weights)


def _built(sizes: Sizes, weights: Callable[[int, int], Array]) -> Network:
    def gru(num_inputs: int, size: int) -> GRU:
        # An update gate's bias is the log of its unit's memory, and these span the window.
        bias = jnp.pad(jnp.linspace(0, math.log(sizes.window), size), size)
        return GRU(Linear(weights(num_inputs, 3 * size), bias), weights(size, 3 * size))

    def to_gaussian(num_inputs: int, size: int) -> Linear:
        return Linear(0.3 * weights(num_inputs, 2 * size), jnp.repeat(jnp.array([0.0, -2]), size))

    controller = None
    if sizes.inferred:
        controller = Controller(
            gru(2 * sizes.encoder, sizes.controller),
            weights(sizes.factors, 3 * sizes.controller),
            to_gaussian(sizes.controller, sizes.inferred),
            weights(sizes.inferred, 3 * sizes.generator),
            jnp.full(sizes.inferred, math.log(10), float),
            jnp.full(sizes.inferred, math.log(0.1), float),
        )
    return Network(
        gru(sizes.neurons + sizes.known, sizes.encoder),
        gru(sizes.neurons + sizes.known, sizes.encoder),
        to_gaussian(2 * sizes.encoder, sizes.generator),
        jnp.zeros(sizes.generator),
        controller,
        gru(sizes.known, sizes.generator),
        weights(sizes.generator, sizes.factors),
        Linear(jnp.zeros((sizes.factors, sizes.neurons)), jnp.zeros(sizes.neurons)),
    )
