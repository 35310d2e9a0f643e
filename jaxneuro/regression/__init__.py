"""Regression of a whole population's counts on shared features.

Each neuron has one row of coefficients: its weights, its bias and, in a family that has one, the
log of its dispersion.
"""
