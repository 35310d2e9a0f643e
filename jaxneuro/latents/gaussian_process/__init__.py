"""Exact inference for independent smooth Gaussian processes. Timescales are in bins."""
