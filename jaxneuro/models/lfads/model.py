"""LFADS (Sussillo et al. 2016; Pandarinath et al. 2018), a sequential variational autoencoder.

state[−1] ~ Normal(initial_mean, 0.1 I),    inferred[t] ~ an autoregressive process
state[t] = GRU(state[t − 1], inferred[t], inputs[t])
counts[t] ~ family(exposure × bin_width × exp(readout(factor_weights @ state[t], covariates[t])))
"""

from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.checks import MAX_SIDE, MAX_STEPS, check_at_least, check_size
from jaxneuro.data.trials import Trials
from jaxneuro.latents.readout import Columns, as_columns, covariate_mask
from jaxneuro.likelihoods import Family, likelihood_of
from jaxneuro.models.axes import LinearReadoutModel
from jaxneuro.models.checks import check_fitted_size, warn_of_unused_inputs
from jaxneuro.models.lfads.inference import LFADSPosterior, posterior_of
from jaxneuro.models.lfads.losses import Corruption, held_out_log_likelihood, training_terms
from jaxneuro.models.lfads.network import Network, Sizes, new_network
from jaxneuro.models.lfads.params import LFADSLatents, LFADSParams, scales_of
from jaxneuro.models.lfads.recurrence import dot
from jaxneuro.models.lfads.windows import Batch, tiling_of, windows_of
from jaxneuro.models.protocol import as_seen_by, checked
from jaxneuro.numerics.sampling import draw
from jaxneuro.numerics.tracing import as_float, is_traced
from jaxneuro.solvers.protocol import Info, State
from jaxneuro.solvers.stochastic_gradient import StochasticGradient

_LONGEST_WHOLE_TRIAL = 150
_WINDOW_SECONDS, _WINDOW_BINS = 1.0, (50, 200)
_BINS_PER_BATCH = 2240
_ENTRIES_PER_BATCH = 250 * _BINS_PER_BATCH  # More neurons make each bin's gradient less noisy.
_SEARCH_RANGES = {
    "learning_rate": (2e-3, 2e-2),
    "initial_kl_weight": (0.1, 1.5),
    "input_kl_weight": (0.1, 1.5),
    "l2_weight": (1e-7, 1e-4),
    "weight_decay": (0.02, 1.0),
    "dropout": (0.02, 0.4),
    "coordinated_dropout": (0.1, 0.5),
}


def _size(default: int | None) -> Any:
    return eqx.field(static=True, default=default, kw_only=True)


def _number(default: float) -> Any:
    return eqx.field(converter=as_float, default=default, kw_only=True)


class LFADS(LinearReadoutModel):
    """Rates from a recurrent network, whose initial state and inputs are inferred from the spikes.

    Args:
        num_factors: The dimension of what the generator passes to the readout.
        family: "poisson", or "negative_binomial" for counts that vary more than that.
        covariates: The inputs that act directly on each neuron, and not on the generator: True
            for all, or their positions.
        num_inferred_inputs: 0 leaves out the controller, so that trials unfold by themselves.
        encoder_size, controller_size, generator_size: GRU units. The encoder has two such GRUs.
        window: Longer trials are cut into windows of this many bins. By default, trials of up to
            150 bins stay whole, and longer ones get windows of 1 s, within 50 to 200 bins.
        batch_size: By default, about 2,240 bins' worth, or fewer beyond 250 neurons, and from 16
            to 64 trials or windows.
        num_samples: The posterior samples that `infer` and `predict` average.
        optimizer: Any optax optimiser, in place of AdamW with `learning_rate`, `weight_decay` and a
            cosine schedule.
        num_steps: The length of the schedule, in gradient steps.
        ramp: The fraction of the schedule over which the penalties rise from zero.
        patience: After the ramp, stop if validation has not improved for this fraction of it.
        initial_kl_weight, input_kl_weight: 1 for both gives the ELBO itself.
        l2_weight: On the generator's and the controller's recurrent weights, in nats per spike.
        dropout: On the outputs of the encoder and the generator.
        coordinated_dropout: The share of entries that are hidden from the encoder, and scored.
        neuron_dropout: The mean share of each trial's neurons that are hidden and scored as well.
    """

    num_factors: int = eqx.field(static=True, default=64)
    family: Family = eqx.field(static=True, default="poisson", kw_only=True)
    covariates: Columns = eqx.field(static=True, converter=as_columns, default=False, kw_only=True)
    num_inferred_inputs: int = _size(4)
    encoder_size: int = _size(64)
    controller_size: int = _size(32)
    generator_size: int = _size(96)
    window: int | None = _size(None)
    batch_size: int | None = _size(None)
    num_samples: int = _size(16)
    optimizer: Any = _size(None)
    num_steps: int = _size(4000)
    learning_rate: Float[Array, ""] = _number(6e-3)
    weight_decay: Float[Array, ""] = _number(0.2)
    ramp: Float[Array, ""] = _number(0.15)
    patience: Float[Array, ""] = _number(0.3)
    initial_kl_weight: Float[Array, ""] = _number(0.25)
    input_kl_weight: Float[Array, ""] = _number(0.6)
    l2_weight: Float[Array, ""] = _number(4e-6)
    dropout: Float[Array, ""] = _number(0.1)
    coordinated_dropout: Float[Array, ""] = _number(0.3)
    neuron_dropout: Float[Array, ""] = _number(0.25)

    params_class: ClassVar = LFADSParams

    @property
    def solver(self) -> StochasticGradient:
        rates = self.learning_rate, self.weight_decay, self.ramp, self.patience
        return StochasticGradient(
            self.validation_score, self.optimizer, *rates, _SEARCH_RANGES, max_steps=self.num_steps
        )

    def __check_init__(self) -> None:
        if likelihood_of(self.family).real_valued:
            raise ValueError(f"LFADS models counts, so its family cannot be {self.family!r}.")
        sizes = "encoder_size", "controller_size", "generator_size"
        for name in ("num_factors", *sizes, "num_samples"):
            check_size(name, getattr(self, name), at_most=MAX_SIDE)
        check_size("num_steps", self.num_steps, at_most=MAX_STEPS)
        for name, unset in (("num_inferred_inputs", 0), ("window", None), ("batch_size", None)):
            if getattr(self, name) != unset:
                check_size(name, getattr(self, name))
        for name in ("learning_rate", "ramp", "patience"):
            check_at_least(name, getattr(self, name), 0, strictly=True)
        for name in ("initial_kl_weight", "input_kl_weight", "l2_weight", "weight_decay"):
            check_at_least(name, getattr(self, name), 0)
        for name, most in (
            ("dropout", 0.99),
            ("coordinated_dropout", 0.99),
            ("neuron_dropout", 0.5),
        ):
            check_at_least(name, chance := getattr(self, name), 0)
            if not is_traced(chance) and np.asarray(chance).max() > np.float32(most):
                raise ValueError(f"{name} must be at most {most}, but is {chance}.")
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise TypeError(
                f"optimizer must be such as optax.adam(1e-3), but is {self.optimizer!r}."
            )

    def check(self, data: Trials, params: Any = None) -> None:
        super().check(data, params)
        covariates = covariate_mask(self.covariates, data)
        likelihood_of(self.family).check(data)
        if params is None:
            return
        if self._is_batch(params):
            raise ValueError("params holds a batch of fits. Take one with jn.best.")
        given = 0 if data.inputs is None else data.inputs.shape[-1]
        if params.num_known not in (0, given):
            raise ValueError(
                f"data has {given} inputs, but params was fitted with {params.num_known}. "
                "Give the data the inputs of the fit, with data.with_inputs."
            )
        warn_of_unused_inputs(params.num_known, data)
        if params.covariates != tuple(np.flatnonzero(covariates).tolist()):
            raise ValueError(f"params was fitted with the covariates {list(params.covariates)}.")

    def check_params(self, params: Any) -> None:
        super().check_params(params)
        check_fitted_size("family", self.family, params.family)
        network = params.network
        sizes = {
            "num_factors": network.raw_factor_weights.shape[-1],
            "generator_size": network.raw_factor_weights.shape[-2],
            "encoder_size": network.forward_encoder.recurrent.shape[-2],
            "num_inferred_inputs": 0,
        }
        if network.controller is not None:
            sizes["num_inferred_inputs"] = network.controller.injection.shape[-2]
            sizes["controller_size"] = network.controller.cell.recurrent.shape[-2]
        for name, fitted in sizes.items():
            check_fitted_size(name, getattr(self, name), fitted)

    @checked
    def init(self, data: Trials, *, key: PRNGKeyArray) -> State:
        network_key, training_key = jax.random.split(key)
        scales, likelihood = scales_of(data), likelihood_of(self.family)
        covariates = tuple(np.flatnonzero(covariate_mask(self.covariates, data)).tolist())
        sizes = Sizes(
            data.num_neurons,
            len(scales.input_mean),
            self.encoder_size,
            self.controller_size,
            self.generator_size,
            self.num_factors,
            self.num_inferred_inputs,
            self._window(data),
        )
        network = new_network(sizes, network_key)
        if covariates:
            network = replace(
                network, covariate_weights=jnp.zeros((len(covariates), sizes.neurons))
            )
        if likelihood.parameter is not None:
            first = jnp.full(sizes.neurons, likelihood.first_log_dispersion + 1, float)
            network = replace(network, log_dispersion=first)
        of_data: dict[str, Any] = {"bin_width": data.bin_width, "input_origin": data.input_origin}
        params = LFADSParams(network, scales, sizes.window, self.family, covariates, **of_data)
        return self._state(params, data, training_key)

    @checked
    def step(self, state: State, data: Trials) -> tuple[State, Info]:
        """One gradient step. The objective is one batch's noisy estimate of the ELBO."""
        params, trainer, tiling = state.params, state.optimizer, state.cache
        order_key, noise_key = jax.random.split(jax.random.wrap_key_data(trainer.key_data))
        num_bins = min(_BINS_PER_BATCH, _ENTRIES_PER_BATCH // data.num_neurons)
        size = self.batch_size or min(max(num_bins // params.window, 16), 64)
        batch = tiling.training_batch(data, params.window, size, trainer.step, order_key)
        chances = Corruption(self.dropout, self.coordinated_dropout, self.neuron_dropout)
        noise_key = jax.random.fold_in(noise_key, trainer.step)
        ramp = jnp.minimum(trainer.step / (self.ramp * self.num_steps), 1)
        # Per spike, the loss is much the same size at any bin width and for any number of neurons.
        num_spikes = batch.in_trial.size * params.scales.mean_counts.sum()

        def loss(network: Network) -> tuple[Array, Array]:
            terms = training_terms(replace(params, network=network), batch, chances, noise_key)
            of_initial, of_inputs = terms.initial_divergence, terms.input_divergence
            penalty = self.initial_kl_weight * of_initial + self.input_kl_weight * of_inputs
            squares = sum((cell.recurrent**2).sum() for cell in network.decoding_cells)
            elbo = terms.likelihood + terms.baseline - of_initial - of_inputs
            l2 = self.l2_weight * squares / 2
            return (ramp * penalty - terms.likelihood) / num_spikes + ramp * l2, elbo

        network, average, stepped, elbo = self.solver.update(
            loss, params.network, state.posterior, trainer
        )
        remaining = jnp.where(trainer.step >= self.num_steps, 0, jnp.inf)
        info = Info(elbo * tiling.trains.sum() / size, remaining=remaining)
        return State(replace(params, network=network), average, stepped, tiling), info

    @checked
    def log_joint(
        self, params: LFADSParams, latents: LFADSLatents, data: Trials
    ) -> Float[Array, ""]:
        """The weights have no prior."""
        network, batch = params.network, _whole(data)
        in_trial = batch.in_trial[..., None]
        inferred = jnp.where(in_trial, latents.inferred_inputs.swapaxes(0, 1), 0)
        expected = _expected(params, latents.initial_state, inferred, batch)
        total = params.log_prob(batch, expected).sum()
        total += (network.initial_prior.log_density(latents.initial_state) * in_trial[0]).sum()
        if network.controller is not None:
            total += (network.controller.prior(inferred).log_density(inferred) * in_trial).sum()
        return total

    @checked
    def infer(
        self, params: LFADSParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> LFADSPosterior:
        return posterior_of(
            params, data, jax.random.key(0) if key is None else key, self.num_samples
        )

    @checked
    def predict(
        self, params: LFADSParams, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "trial time neuron"]:
        return self.infer(params, data, key=key).rates * data.bin_width

    @checked
    def sample(
        self, params: LFADSParams, *, key: PRNGKeyArray, like: Trials
    ) -> tuple[LFADSLatents, Trials]:
        """From the prior. The generator runs on through each whole trial."""
        network, (initial_key, input_key, count_key) = params.network, jax.random.split(key, 3)
        noise = draw(jax.random.normal, initial_key, (len(like), len(network.initial_mean)))
        start, shape = network.initial_prior.drawn(noise), (like.num_bins, len(like))
        inferred = draw(jax.random.normal, input_key, (*shape, network.num_inferred))
        if network.controller is not None:
            inferred = network.controller.draw_inputs(inferred)
        expected = _expected(params, start, inferred, _whole(like)).swapaxes(0, 1)
        latents = LFADSLatents(start, inferred.swapaxes(0, 1))
        counts = params.likelihood.sample(count_key, expected, like.exposure, params.log_dispersion)
        return latents, like.with_counts(counts)

    def resume(self, params: LFADSParams, data: Trials) -> State:
        return self._state(params, as_seen_by(params, data), jax.random.key(0))

    def finalize(self, state: State, data: Trials) -> LFADSParams:
        return replace(state.params, network=state.posterior)

    def validation_score(self, state: State, data: Trials) -> Float[Array, ""]:
        """The log-likelihood of hidden neurons, on the data that training leaves out."""
        batch = state.cache.validation_batch(data, state.params.window)
        return held_out_log_likelihood(self.finalize(state, data), batch)

    def diagnose(self, state: State, data: Trials) -> dict[str, Array]:
        return {"num_skipped": state.optimizer.num_skipped, "best_step": state.optimizer.best_step}

    def remarks(self, diagnostics: dict[str, Array]) -> list[str]:
        remarks = []
        if skipped := int(diagnostics["num_skipped"]):
            remarks.append(
                f"{skipped} updates were not finite and were skipped. Try a lower learning rate."
            )
        if diagnostics["best_step"] == 0:
            remarks.append(
                "Training never improved on validation data, so these are the starting weights. "
                "Try a lower learning rate. The neurons may also share nothing to learn."
            )
        return remarks

    def restart_bytes(self, data: Trials) -> int:
        units = 2 * self.encoder_size + self.controller_size + self.generator_size
        num_bins = (self.batch_size or 64) * self._window(data)
        return num_bins * (20 * units + 10 * data.num_neurons) * data.counts.dtype.itemsize

    def _is_batch(self, params: Any) -> bool:
        return len(params.scales.mean_counts.shape) > 1

    def _loadings(self, params: LFADSParams) -> tuple[Float[Array, "neuron factor"], None]:
        return params.network.readout.weights.T * params.scales.spread[:, None], None

    def _window(self, data: Trials) -> int:
        usual = int(np.clip(round(_WINDOW_SECONDS / data.bin_width), *_WINDOW_BINS))
        whole = data.num_bins <= _LONGEST_WHOLE_TRIAL
        return min(self.window or (data.num_bins if whole else usual), data.num_bins)

    def _state(self, params: LFADSParams, data: Trials, key: PRNGKeyArray) -> State:
        trainer = self.solver.new_trainer(params.network, data, key)
        return State(params, params.network, trainer, tiling_of(data, params.window))


def _whole(data: Trials) -> Batch:
    return windows_of(data, jnp.arange(len(data)), jnp.zeros(len(data), int), data.num_bins)


def _expected(params: LFADSParams, start: Array, inferred: Array, batch: Batch) -> Array:
    states = params.network.generate(start, params.driving(batch), inferred)
    return params.expected(dot(states, params.network.factor_weights), batch)
