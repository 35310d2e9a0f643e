"""Latent factor analysis via dynamical systems."""
