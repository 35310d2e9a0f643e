"""Generalised linear models: what drives each neuron."""
