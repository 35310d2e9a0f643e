"""Priors over latents, with their inference, and the readout from latents to neurons."""
