"""The training step of an LFADS in plain PyTorch, as the baseline for timing."""

import torch
from torch import nn
from torch.nn import functional


class Network(nn.Module):
    def __init__(self, num_neurons, size, num_factors, num_inferred):
        super().__init__()
        self.encoder = nn.GRU(num_neurons, size, bidirectional=True)
        self.to_initial_state = nn.Linear(2 * size, 2 * size)
        self.controller = nn.GRUCell(2 * size + num_factors, size)
        self.to_input = nn.Linear(size, 2 * num_inferred)
        self.generator = nn.GRUCell(num_inferred, size)
        self.factor_weights = nn.Parameter(torch.randn(size, num_factors))
        self.readout = nn.Linear(num_factors, num_neurons)

    def forward(self, counts):
        """The loss for `(time, batch, neuron)` counts, with both kinds of dropout."""
        hidden = torch.rand_like(counts) < 0.3
        encoded, ends = self.encoder(counts * ~hidden / 0.7)
        initial = self.to_initial_state(functional.dropout(torch.cat([*ends], -1), 0.2))
        state = drawn(initial)
        control, weights = torch.zeros_like(state), functional.normalize(self.factor_weights, dim=0)
        states, posteriors, inputs = [], [], [torch.zeros(len(state), self.generator.input_size)]
        for summary in functional.dropout(encoded, 0.2):
            control = self.controller(torch.cat([summary, state @ weights], -1), control)
            posteriors.append(self.to_input(control))
            inputs.append(drawn(posteriors[-1]))
            state = self.generator(inputs[-1], state)
            states.append(state)
        log_rates = self.readout(functional.dropout(torch.stack(states), 0.2) @ weights)
        loss = (hidden * (log_rates.exp() - counts * log_rates)).sum() / 0.3
        loss += divergence(initial, 0, 0.1)
        loss += divergence(torch.stack(posteriors), 0.9 * torch.stack(inputs[:-1]), 0.02)
        return loss / counts[..., 0].numel()


def drawn(gaussian):
    mean, log_variance = gaussian.chunk(2, -1)
    return mean + (log_variance / 2).exp() * torch.randn_like(mean)


def divergence(gaussian, prior_mean, prior_variance):
    mean, log_variance = gaussian.chunk(2, -1)
    squares = ((mean - prior_mean) ** 2 + log_variance.exp()) / prior_variance
    return (squares - log_variance).sum() / 2


def trainer(counts, size, num_factors, num_inferred):
    """A function that takes one clipped Adam step on these counts."""
    counts = torch.as_tensor(counts, dtype=torch.float32).swapaxes(0, 1).contiguous()
    network = Network(counts.shape[-1], size, num_factors, num_inferred)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)

    def step():
        optimizer.zero_grad()
        network(counts).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()

    return step
