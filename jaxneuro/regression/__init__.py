"""Regression of a whole population's counts on shared features.

Each neuron has one row of coefficients: its weights, its bias and, in the negative binomial
family, the log of its dispersion.
"""
