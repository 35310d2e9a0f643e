"""Gaussian-process factor analysis."""
